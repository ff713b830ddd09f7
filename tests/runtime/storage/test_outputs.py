"""Every writer replaces its own earlier output, and nothing else."""

import types
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure

import offrl
from offrl import OffrlError
from offrl.experiments import launch
from tests.helpers import LABELS, patience_log, train
from tests.runtime.storage.test_workdir import contents

ROWS = pd.DataFrame({"x": range(20), "a": LABELS * 10, "r": 1.0})
TABLE = offrl.load(ROWS, {"observations": "x", "action": "a", "reward": "r"})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train("bc", TABLE, 8, workdir=(folder := tmp_path_factory.mktemp("run")))
    return folder


def policy(run):
    return offrl.load_policy(run / "policies" / "0")


# How to write to a path, what that writes (as an ending of the path), and whether it may be written again.
WRITERS = {
    "onnx": (lambda run, path: offrl.export(policy(run), path), [""], True),
    "stablehlo": (lambda run, path: offrl.export(policy(run), path, "stablehlo"), ["", ".json"], True),
    "policy": (lambda run, path: policy(run).save(path), ["", "/policy.json"], True),
    "report": (lambda run, path: offrl.report(run, path), [""], True),
    "act": (lambda run, path: offrl.act(policy(run), ROWS, path), [""], False),
    "collect": (lambda run, path: offrl.collect("random", "CartPole-v1", 1, output=path), ["", "/notes"], False),
    "train": (
        lambda run, path: train("bc", TABLE, 8, workdir=path),
        ["", "/config.json", "/result.json", "/metrics.csv", "/labels/0.jsonl", "/policies/0/policy.json", "/.lock"],
        True,
    ),
    "select": (
        lambda run, path: offrl.select(patience_log(True), workdir=path, progress=False),
        ["", "/selection.json", "/report.html", "/rules/policy.json", "/policy/policy.json"],
        None,
    ),
    "sweep": (lambda run, path: offrl.sweep("bc", "demo/cartpole", path, steps=8), ["", "/report.html"], None),
}


@pytest.mark.parametrize("content", ["x,y\n1,2\n", '{"format": 1, "arrays": "mine"}', "<!doctype html>\n<html>"])
@pytest.mark.parametrize(("name", "ending"), [(name, each) for name, row in WRITERS.items() for each in row[1]])
def test_a_users_file_is_never_replaced(name, ending, content, run, tmp_path):
    mine = Path(f"{tmp_path}/out.csv{ending}")
    mine.parent.mkdir(parents=True, exist_ok=True)
    mine.write_text(content)
    with pytest.raises(OffrlError, match="choose another"):
        WRITERS[name][0](run, tmp_path / "out.csv")
    assert {path: kept for path, kept in contents(tmp_path).items() if kept} == {mine: content.encode()}


@pytest.mark.parametrize("name", [name for name, row in WRITERS.items() if row[2] is not None])
def test_an_earlier_output_is_replaced_only_by_its_own_kind(name, run, tmp_path):
    (write, _, again), path = WRITERS[name], tmp_path / "new" / "out.csv"
    write(run, path)
    before = contents(tmp_path)
    others = [other for other in ("onnx", "stablehlo", "report", "act", "collect") if other != name or not again]
    for other in others:
        with pytest.raises(OffrlError, match="choose another"):
            WRITERS[other][0](run, path)
    assert contents(tmp_path) == before
    if again:
        write(run, path)
        assert contents(tmp_path).keys() == before.keys()


@pytest.mark.parametrize("name", [name for name in WRITERS if name not in ("train", "select", "sweep")])
@pytest.mark.parametrize("url", ["s3://bucket/out.csv", Path("gs://bucket/out.csv")])
def test_a_url_is_refused(name, url, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OffrlError, match="is a URL"):
        WRITERS[name][0](run, url)
    assert not list(tmp_path.iterdir())


def test_an_export_spares_the_policy_that_it_is_of(run, tmp_path):
    policy(run).save(tmp_path)
    with pytest.raises(OffrlError, match=r"policy\.json already exists"):
        offrl.export(policy(run), tmp_path / "policy", "stablehlo")
    assert offrl.load_policy(tmp_path).act({"x": 1}) == policy(run).act({"x": 1})


def test_saving_again_removes_only_the_earlier_arrays(run, tmp_path):
    (mine := tmp_path / "params-0123456789abcdef.npz").write_text("mine")
    for each in (policy(run), train("bc", TABLE, 8, seed=1).policies[0]):
        each.save(tmp_path)
    assert (mine.read_text(), len(list(tmp_path.glob("*.npz")))) == ("mine", 2)


def test_a_launcher_replaces_its_outputs_until_they_are_edited(tmp_path):
    for content in (b"first", Figure(), b"last"):
        launch.save(content, tmp_path / "table.csv")
    (tmp_path / "table.csv").write_text("with my own column")
    with pytest.raises(OffrlError, match="choose another"):
        launch.save(b"again", tmp_path / "table.csv")


@pytest.mark.parametrize("name", ["train", "collect"])
def test_a_full_disk_is_refused_before_a_library_fails_on_it(name, run, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: types.SimpleNamespace(free=1000))
    with pytest.raises(OffrlError, match="free some disk space"):
        WRITERS[name][0](run, tmp_path / "out")
    assert not [*tmp_path.rglob("*.hdf5"), *tmp_path.rglob("checkpoints/*")]
