import asyncio
import dataclasses
import json
import types

import filelock
import gymnasium
import orbax.checkpoint as ocp
import pandas as pd
import pytest

import offrl
from offrl import OffrlError, OffrlWarning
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


def test_a_finished_run_keeps_its_one_score_and_its_policies(tmp_path):
    data, other = offrl.load("demo/pendulum"), 'Pendulum-v1 {"g": 1.0}'
    run = train("bc", data, 8, workdir=tmp_path)
    run.policies[0].with_mode("sample").save(tmp_path / "policies" / "0")
    before = contents(tmp_path)
    for change, message in [({"env": other}, "another environment"), ({"episodes": 2}, "other episodes")]:
        with pytest.raises(OffrlError, match=message):
            train("bc", data, 8, workdir=tmp_path, **change)
    assert train("bc", data, 8, workdir=tmp_path, env=lambda: gymnasium.make("Pendulum-v1")).returns == run.returns
    assert contents(tmp_path) == before


def test_an_unscored_run_takes_the_first_environment_that_it_is_given(tmp_path):
    data = dataclasses.replace(offrl.load("demo/pendulum"), env=None)
    assert train("bc", data, 8, workdir=tmp_path).returns is None
    scored = train("bc", data, 8, workdir=tmp_path, env='Pendulum-v1 {"max_episode_steps": 1}')
    assert -17 < scored.returns[0] == offrl.load_run(tmp_path).returns[0] < 0  # the cost of one step
    with pytest.raises(OffrlError, match="another environment"):
        train("bc", data, 8, workdir=tmp_path, env="Pendulum-v1")


def test_a_metric_never_replaces_a_column_of_the_history():
    def update(*arguments):
        state, metrics = toy.update(*arguments)
        return state, metrics | {"step": -1, "update_step": -2, "seed": -3, "return": -4}

    row = train(types.SimpleNamespace(**vars(toy) | {"update": update}), DATA, 8, seed=5).rows[0]
    names = ("step", "seed", "return", "update_update_step", "update_step", "update_seed", "update_return")
    assert [row[name] for name in names] == [8, 5, None, -1, -2, -3, -4]


def test_reference_scores_apply_only_to_the_task_that_they_are_for():
    spec = {"id": "Pendulum-v1", "kwargs": {"g": 5.0, "render_mode": "human"}, "max_episode_steps": 20}
    data = dataclasses.replace(offrl.load("demo/pendulum"), reference_scores=(-100, 0), env_spec=spec)
    env = 'Pendulum-v1 {"g": 5.0, "max_episode_steps": 20}'
    run = train("bc", data, 8, env=env)
    assert run.scores[0].normalized == pytest.approx(run.returns[0] + 100)
    for other in ('Pendulum-v1 {"g": 5.0}', 'Pendulum-v1 {"max_episode_steps": 20}'):
        run = train("bc", data, 8, env=other)
        assert run.scores[0].normalized is None
        assert any(env in note for note in run.notes)
