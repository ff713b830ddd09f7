import asyncio
import json
import subprocess
import sys
import types
from pathlib import Path

import filelock
import orbax.checkpoint as ocp
import pandas as pd
import pytest

import offrl
from offrl import OffrlError, OffrlWarning
from offrl.algos import registry
from offrl.runtime.source_hash import source_hash
from tests.helpers import Patience, assert_same, failing, patience_log, train
from tests.runtime import toy

DATA = patience_log()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_workdir_holds_the_whole_run(tmp_path):
    run = train(toy, DATA, seeds=2, env=Patience, workdir=tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["returns"], result["data_hash"], result["checkpoint"]) == (run.returns, DATA.hash, "last")
    assert {"jax", "gymnasium"} <= result["versions"].keys()
    assert list((tmp_path / "tensorboard").glob("events.out.tfevents.*"))
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "metrics.csv"), run.history)
    assert_same(offrl.load_policy(tmp_path / "policies" / "1", toy).params, run.policies[1].params)

    loaded = offrl.load_run(tmp_path, toy)
    assert (loaded.members, loaded.scores, loaded.rows) == (run.members, run.scores, run.rows)
    again = train(toy, DATA, seeds=2, env=Patience, workdir=tmp_path)
    assert (again.returns, again.rows) == (run.returns, run.rows)
    assert train(toy, DATA, seeds=2, workdir=tmp_path).returns == run.returns
    assert json.loads((tmp_path / "result.json").read_text()) == result


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": patience_log(expert=True)}, "differs in the data"),
        ({"config": {"rate": 0.2}}, r"config.rate \(0.1 there, 0.2 here\)"),
        ({"seed": 1}, "the seeds"),
        ({"steps": 24}, r"steps \(8 there, 24 here\)"),
        ({"algo": "bc"}, "the algorithm"),
    ],
)
def test_another_run_is_refused_and_nothing_changes(tmp_path, change, message):
    arguments = {"algo": toy, "data": DATA, "steps": 8, "workdir": tmp_path}
    train(**arguments)
    before = contents(tmp_path)
    with pytest.raises(OffrlError, match=message):
        train(**arguments | change)
    assert contents(tmp_path) == before


def test_an_edited_loss_is_refused_but_an_edited_comment_is_not(tmp_path):
    source, file = Path(toy.__file__).read_text(), tmp_path / "mine.py"
    for text in (source, f"# A comment.\n{source}"):
        file.write_text(text)
        train(file, DATA, 8, workdir=tmp_path / "run")
    file.write_text(source.replace("rewards.mean() - params", "rewards.max() - params"))
    with pytest.raises(OffrlError, match="the algorithm's code"):
        train(file, DATA, 8, workdir=tmp_path / "run")


def test_an_edit_to_a_shared_loss_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("offrl.runtime.training.Population", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train("iql", DATA, workdir=tmp_path)
    monkeypatch.setattr("offrl.algos.losses.expectile_loss", lambda errors, expectile: abs(errors))
    with pytest.raises(OffrlError, match="the algorithm's code"):
        train("iql", DATA, workdir=tmp_path)


@pytest.mark.parametrize(
    ("definition", "before", "after"),
    [
        ("import optax; HELPER = optax.adam(1e-3)", "1e-3", "1e-5"),
        ("import flax.linen as nn; HELPER = nn.Sequential([nn.Dense(4), nn.relu])", "relu", "tanh"),
        ("class Base:\n  @property\n  def gain(self): return 2\nclass Own(Base): pass\nHELPER = Own()", "2", "3"),
        ("import jax; HELPER = jax.random.key(0)", "0", "1"),
    ],
)
def test_the_source_hash_follows_what_a_loss_names(definition, before, after):
    def hashed(text):
        names = dict(vars(toy), __name__="__main__")
        exec(f"{text}\ndef update(*arguments): return HELPER", names)
        return source_hash(registry.resolve(types.SimpleNamespace(**names), "continuous"))

    assert hashed(definition) == hashed(definition) != hashed(definition.replace(before, after))


def test_source_hashes_are_the_same_in_a_new_process():
    script = """if True:
        from offrl.algos import registry
        from offrl.runtime.source_hash import source_hash
        hashes = [source_hash(registry.resolve(*key)) for key in registry.TABLE]"""
    train("iql", DATA, 8)
    exec(script, names := {})
    printed = subprocess.run(
        [sys.executable, "-c", f"{script}\nprint(*hashes)"], check=True, capture_output=True, text=True
    )
    assert printed.stdout.split() == names["hashes"]


def test_saving_works_inside_a_notebooks_event_loop(tmp_path):
    async def cell():
        return train(toy, DATA, workdir=tmp_path), offrl.load_run(tmp_path, toy)

    trained, loaded = asyncio.run(cell())
    assert_same(trained.states, loaded.states)


def test_a_refused_run_leaves_its_workdir_free(tmp_path):
    with pytest.raises(OffrlError, match="max_states"):
        offrl.train("spibb", patience_log(True), config={"max_states": 1}, workdir=tmp_path)
    solved = offrl.train("spibb", patience_log(True), workdir=tmp_path)
    assert_same(offrl.load_run(tmp_path).states, solved.states)


def test_other_peoples_files_and_a_busy_workdir_are_refused(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(OffrlError, match="Another run is writing"):
        train(toy, DATA, workdir=tmp_path)
    for name in ("metrics.csv", "config.json"):
        (tmp_path / name).write_text("{}")
        with pytest.raises(OffrlError, match=name):
            train(toy, DATA, workdir=tmp_path)
        assert (tmp_path / name).read_text() == "{}"


def test_a_crashed_environment_loses_no_training(tmp_path):
    with pytest.raises(ConnectionError):
        train(toy, DATA, 40, env=failing(Patience, 2, ConnectionError), checkpoint_every=40, workdir=tmp_path)
    unfinished = offrl.load_run(tmp_path, toy)
    assert (unfinished.step, unfinished.interrupted, unfinished.returns) == (16, True, None)
    assert_same(train(toy, DATA, 40, workdir=tmp_path).states, train(toy, DATA, 40).states)


def test_a_full_disk_is_named_and_the_run_resumes(tmp_path, monkeypatch):
    save = ocp.CheckpointManager.save

    def until_full(manager, step, **options):
        if step > 8:
            raise ValueError("RESOURCE_EXHAUSTED: Error writing")
        return save(manager, step, **options)

    with monkeypatch.context() as patch:
        patch.setattr(ocp.CheckpointManager, "save", until_full)
        with pytest.raises(OffrlError, match="free some disk space"):
            train("bc", DATA, workdir=tmp_path)
    assert offrl.load_run(tmp_path).step == 8
    assert_same(train("bc", DATA, workdir=tmp_path).states, train("bc", DATA).states)


def test_a_damaged_or_half_written_checkpoint_falls_back_to_the_one_before(tmp_path):
    whole = train(toy, DATA, 24, workdir=tmp_path)
    (tmp_path / "checkpoints" / "32.orbax-checkpoint-tmp").mkdir()
    for path, content in contents(tmp_path / "checkpoints" / "24" / "arrays").items():
        path.write_bytes(content[: len(content) // 2])
    with pytest.warns(OffrlWarning, match="Checkpoint 24 is damaged"):
        assert_same(train(toy, DATA, 24, workdir=tmp_path).states, whole.states)
    assert pd.read_csv(tmp_path / "metrics.csv")["step"].tolist() == [8, 16, 24]
    assert offrl.load_run(tmp_path, toy).step == 24
