"""The suite's logs, their cache and their reference scores, and the launchers that use them."""

import dataclasses

import numpy as np
import pytest

import offrl
from offrl.envs.suite import mazes
from offrl.experiments.benchmarks import methods, suite, time_to_policy
from offrl.runtime.suite import catalogue, playing
from tests.helpers import train


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "offrl" / "suite"


def test_a_third_is_held_out():
    assert 3 * len(suite.GROUPS["held_out"]) == len(catalogue.LOGS) == 24


@pytest.mark.parametrize("name", ["grid-stitch", "dosing"])
def test_the_cached_log_is_the_one_that_was_made(name, cache, monkeypatch):
    made = offrl.load(f"suite/{name}")
    monkeypatch.setattr(playing, "play", lambda *_: pytest.fail("made twice"))
    again = offrl.load(f"suite/{name}")
    for attribute in ("hash", "name", "env", "action_space", "reference_scores"):
        assert getattr(again, attribute) == getattr(made, attribute)


def test_a_damaged_or_unwritable_cache_costs_only_time(cache, monkeypatch):
    made = offrl.load("suite/cartpole-expert")
    (path,) = cache.iterdir()
    path.write_bytes(path.read_bytes()[:1000])
    assert offrl.load("suite/cartpole-expert").hash == made.hash
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert offrl.load("suite/cartpole-expert").hash == made.hash
    assert offrl.load("suite/cartpole-expert:1").hash != made.hash


@pytest.mark.parametrize(("name", "cause"), [("hoper-medium", "suite/hopper-medium"), ("dosing:x", "whole number")])
def test_a_mistaken_name_is_explained(name, cause):
    with pytest.raises(offrl.OffrlError, match=cause):
        offrl.load(f"suite/{name}")


@pytest.mark.parametrize("name", ["maze-stitch", "grid-stitch"])
def test_no_piece_leads_from_the_start_to_the_goal(name):
    data = offrl.load(f"suite/{name}")
    cells = mazes.MAZE.cell_of(data.initial_observations) if name == "maze-stitch" else data.initial_observations
    assert data.returns.any()
    assert data.returns[cells == mazes.START].max() == 0


def test_a_policy_from_a_table_acts_where_observations_are_rows():
    data = playing.play(dataclasses.replace(catalogue.LOGS["offers-table"], steps=300), "offers", 0)
    assert {"plan", "income"} <= set(data.schema.names)
    assert np.isfinite(train("bc", data, env=catalogue.TASKS["offers"].env).returns).all()
    with pytest.raises(offrl.OffrlError, match="does not fit"):
        train("bc", data, env="CartPole-v1")


def test_mujoco_leaves_no_file_behind(tmp_path, monkeypatch):
    pytest.importorskip("mujoco")
    monkeypatch.chdir(tmp_path)
    offrl.evaluate("random", "HalfCheetah-v5", 1, max_steps=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", catalogue.TASKS)
def test_the_reference_scores_are_what_the_behaviours_earn(name):
    task = catalogue.TASKS[name]
    if task.env.endswith("-v5"):
        pytest.importorskip("mujoco")
    found = [playing.mean_return(task, behaviour, 10_000) for behaviour in (catalogue.RANDOM, task.best)]
    np.testing.assert_allclose(found, task.reference_scores, atol=0.25 * np.ptp(task.reference_scores))


def test_every_shipped_policy_opens():
    named = {
        each for log in catalogue.LOGS.values() for each in (*log.behaviours, log.task.best) if isinstance(each, str)
    }
    shipped = {f"{path.parent.name}/{path.name}" for path in catalogue.POLICIES.glob("*/*")}
    assert named - {catalogue.RANDOM} == shipped
    assert {offrl.load_policy(catalogue.POLICIES / name).mode for name in shipped} == {"sample", "epsilon"}


def test_the_interquartile_mean_drops_both_tails():
    mean, low, high = suite.interquartile_mean(np.array([[-100.0, 0], [1, 2], [3, 4], [5, 1000]]))
    assert (mean, low, high) == (2.5, 2, 3)


@pytest.mark.long
def test_the_launcher_shows_held_out_logs_apart(tmp_path):
    config = suite.get_config()
    config.update(logs="grid-stitch,cartpole-expert", seeds=2, times_steps=0.05, width=16, episodes=2)
    rows = suite.run(config, tmp_path)
    assert [(row["log"], row["held_out"]) for row in rows[:4:2]] == [("cartpole-expert", False), ("grid-stitch", True)]
    assert [(row["group"], row["logs"]) for row in rows[4::2]] == [("tuned", 1), ("held_out", 1), ("all", 2)]
    assert (tmp_path / "suite.png").exists()


def test_all_methods_are_those_that_take_the_log():
    def taken(actions, shape=(1,), without=""):
        data = offrl.Dataset.from_arrays(np.zeros((4, *shape), np.uint8), actions, np.zeros(4), np.ones(4, bool))
        return {"iql", "td3_bc", "rem", "mopo", "fqi", "dr_learner", "gail", "hiql"} & {
            *suite.methods("all", data, without)
        }

    assert taken(np.arange(4)) == {"iql", "rem", "mopo", "fqi", "dr_learner"}
    assert taken(np.arange(4), (10, 10, 3)) == {"iql", "rem"}
    assert taken(np.eye(4)[:, :3]) == {"iql", "td3_bc", "mopo", "fqi"}
    assert taken(np.eye(4)) == {"iql", "td3_bc", "mopo"}
    assert taken(np.eye(4), without="mopo,iql") == {"td3_bc"}


@pytest.mark.long
def test_trees_and_networks_share_a_table(tmp_path):
    config = methods.get_config()
    config.update(logs="grid-stitch", algos="bc,fqi,td3_bc", seeds=2, steps=20, width=8, episodes=2)
    assert [(row["algo"], len(row["seeds"])) for row in methods.run(config, tmp_path)] == [("bc", 2), ("fqi", 2)]
    assert (tmp_path / "methods.png").exists()


@pytest.mark.long
def test_auto_is_timed_beside_the_peers_stored_curve(tmp_path):
    config = time_to_policy.get_config()
    config.update(logs="cartpole-expert", steps="100", repeats=1, episodes=2)
    ours, *_, peer = time_to_policy.run(config, tmp_path)
    assert (ours["method"], ours["updates"]) == ("offrl auto", 100)
    assert (peer["method"], peer["updates"], peer["score"]) == ("d3rlpy CQL", 50_000, 100)
    assert (tmp_path / "time_to_policy.png").exists()
    config.update(speedups=True, steps="500,2000")
    row, summary = time_to_policy.run(config, None)
    assert (row["updates"], row["score"]) == (500, 100)
    assert summary["median_speedup"] == pytest.approx((174.8 - 4.3) / row["seconds"])


@pytest.mark.long
def test_logging_policies_can_be_trained_again(tmp_path):
    from offrl.experiments.benchmarks import suite_policies

    config = suite_policies.get_config()
    config.update(tasks="breakout", steps=100, episodes=2)
    assert suite_policies.run(config, tmp_path)[0]["expert_step"] == 100
    assert {path.name for path in (tmp_path / "breakout").iterdir()} == {*"1234567", "expert"}
