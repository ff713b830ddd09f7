"""The continuous-control launchers and the benchmarks, at a size that only shows that they are wired rightly."""

import pytest

import offrl
from offrl.experiments.benchmarks import (
    arithmetic,
    benchmark,
    benchmark_paths,
    decision_worlds,
    decisions,
)
from offrl.experiments.papers import distribution_shift, finetune, iql_bipedal

TINY = {"seeds": 1, "steps": 20, "episodes": 1, "width": 8}


def configured(launcher, **settings):
    config = launcher.get_config()
    config.update(TINY | settings)
    return config


@pytest.mark.long
def test_distribution_shift(tmp_path):
    settings = {"log_episodes": (2,), "constrained": "iql", "uncertain": "bc", "strengths": (0.0, 1.0)}
    rows = distribution_shift.run(configured(distribution_shift, **settings), tmp_path)
    assert [row["run"] for row in rows if row["study"] == "strength"] == ["rebrac 0", "rebrac 1"] * 2
    assert (tmp_path / "distribution_shift.png").is_file()


@pytest.mark.long
def test_finetune(tmp_path):
    rows = finetune.run(configured(finetune, algos="awac", studies="fall", online_share=0.5), tmp_path)
    assert [row["online_steps"] for row in rows] == [0, 10]
    assert offrl.load_run(tmp_path / "runs" / "awac-online-10").step == 10


@pytest.mark.long
def test_a_log_made_by_sac(tmp_path):
    rows = iql_bipedal.run(configured(iql_bipedal, env="Pendulum-v1", algos="bc", online_steps=100), tmp_path)
    assert [row["run"] for row in rows] == ["online sac", "bc"]
    assert (tmp_path / "iql_bipedal.png").is_file()


def test_the_count_of_operations_follows_a_delayed_actor():
    config = benchmark.get_config()
    config.rows = 2000
    run = offrl.train("td3_bc", benchmark.random_log(config), 1, progress=False)
    # Of 256 by 256 by 256: 9 for the critics' step, and on every second one 3 for the actor and 2 for its critic.
    products = 2 * 256**3 * (9 + 5 / 2)
    assert products < arithmetic.update_operations(run) < 1.15 * products


@pytest.mark.long
def test_a_path_is_timed_through_both_interfaces():
    config = benchmark_paths.get_config()
    config.update(paths="csv", rows=(1000,))
    (row,) = benchmark_paths.run(config, None)
    assert min(row[name] for name in ("first", "again", "command", "peak_memory_mb")) > 0


@pytest.mark.parametrize("name", decision_worlds.WORLDS)
def test_a_world_s_log_averages_its_value_and_its_optimum_is_better(name):
    world = decision_worlds.WORLDS[name]
    returns, practice = offrl.load(world.log(0), world.roles).returns, world.value(None, 200_000)
    assert returns.mean() == pytest.approx(practice, abs=4 * returns.std() / len(returns) ** 0.5)
    assert world.value(world.optimum, 20_000) > 1.1 * practice


@pytest.mark.long
def test_select_is_set_beside_lightgbm(tmp_path):
    config = decisions.get_config()
    config.update(worlds="machines,confounded", logs=1, null_logs=1, rows=10_000, budget_minutes=0.01)
    values, gain, null = decisions.run(config, tmp_path)
    assert values["practice"] < values["lightgbm"] < values["select"] <= values["optimum"]
    assert (gain["better"], null["better"]) == (1, 0)
