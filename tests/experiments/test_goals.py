"""The launcher for goals, at a size that only shows that it is wired rightly."""

import numpy as np
import pytest

import offrl
from offrl.algos import registry
from offrl.envs.suite import task_id
from offrl.experiments.benchmarks import ogbench_peer, ogbench_tasks
from offrl.experiments.papers import goals


def configured(**settings):
    config = goals.get_config()
    config.update({"seeds": 1, "steps": 20, "episodes": 5, "width": 8} | settings)
    return config


@pytest.mark.long
def test_the_mazes_are_scored_and_drawn(tmp_path):
    rows = goals.run(configured(studies="mazes", logs="pointmaze-medium-pieces", algos="gcbc,crl,hiql"), tmp_path)
    assert [(row["algo"], row["success"]) for row in rows] == [("gcbc", 0), ("crl", 0), ("hiql", 0)]
    assert (tmp_path / "mazes.png").is_file()


def test_every_published_task_has_settings_for_every_method():
    for task in ogbench_tasks.TASKS.values():
        for algo in goals.ALGOS:
            config = registry.make_config(registry.resolve(algo, "continuous"), "ogbench", task.settings(algo))
            assert (config.batch_size, 0 <= task.published(algo) <= 1) == (1024, True)
    task = ogbench_tasks.TASKS["humanoidmaze-large-stitch-v0"]
    assert task.env == "ogbench:humanoidmaze-large-v0"
    assert task.settings("crl") == {"discount": 0.995, "actor_random_goals": 0.5, "bc_weight": 0.1}


@pytest.mark.long
def test_a_published_task_runs_from_its_file_and_says_what_was_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(ogbench_tasks.Task, "env", task_id("GoalMaze"))
    config = configured(studies="ogbench", tasks="pointmaze-medium-stitch-v0", algos="hiql", data_dir=str(tmp_path))
    with pytest.raises(offrl.OffrlError, match=r"pointmaze-medium-stitch-v0\.npz"):
        goals.run(config, None)
    arrays = ogbench_peer.compact_arrays(offrl.load("suite/pointmaze-medium-pieces").take(range(20)))
    raw = {"terminals": arrays.pop("valids") == 0, "qpos": arrays["observations"]}
    np.savez(tmp_path / "pointmaze-medium-stitch-v0.npz", **arrays | raw)
    (row,) = goals.run(config, tmp_path)
    assert (row["published"], row["flags"]) == (0.74, "not the published steps, episodes, width")
    policy = offrl.load_run(tmp_path / "runs" / row["task"] / "hiql").policies[0]
    assert (policy.config.subgoal_steps, policy.config.n_step, policy.config.actor_random_goals) == (25, 1, 0.5)
