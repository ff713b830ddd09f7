"""The D4RL launcher, on stand-in files."""

import dataclasses

import h5py
import pytest

import offrl
from offrl.experiments.benchmarks import d4rl, d4rl_tasks

TINY = {"seeds": 1, "steps": 20, "episodes": 1, "width": 8}


def configured(launcher, **settings):
    config = launcher.get_config()
    config.update(TINY | settings)
    return config


def test_d4rl_flags_a_file_that_is_not_the_published_one(tmp_path, monkeypatch):
    task = dataclasses.replace(d4rl_tasks.TASKS["hopper-medium"], env="Pendulum-v1")
    monkeypatch.setitem(d4rl_tasks.TASKS, "hopper-medium", task)
    config = configured(d4rl, tasks="hopper-medium", algos="iql", data_dir=str(tmp_path))
    with pytest.raises(offrl.OffrlError, match=r"hopper_medium-v2\.hdf5"):
        d4rl.run(config, tmp_path)

    data = offrl.collect("random", "Pendulum-v1", episodes=2)
    with h5py.File(tmp_path / task.source, "w") as file:
        file.update({name: getattr(data, name) for name in ("observations", "actions", "rewards", "timeouts")})
    (row,) = d4rl.run(config, tmp_path)
    assert (row["preset"], row["published"]) == ("locomotion", 67.5)
    assert row["normalised"] == pytest.approx(100 * (row["return"] + 20.272305) / (3234.3 + 20.272305))
    assert row["flags"].startswith("other data: 400 steps, not v2's 1,000,000; other simulator")
    assert (tmp_path / "d4rl.png").is_file()


@pytest.mark.parametrize(("group", "published"), [("locomotion", 81.6), ("antmaze", 57.2)])
def test_the_published_scores_have_their_published_mean(group, published):
    scores = [d4rl_tasks.TASKS[name].published["iql"] for name in d4rl.task_names(group)]
    assert sum(scores) / len(scores) == pytest.approx(published, abs=0.05)
