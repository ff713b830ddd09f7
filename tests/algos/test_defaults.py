"""The named methods' defaults: what they read from a log, and that they learn where the answer is known."""

import dataclasses
import warnings

import jax
import numpy as np
import pytest

import offrl
from offrl.algos import registry
from offrl.data import coverage
from offrl.data.codec import Codec
from offrl.data.sampling import LOG, Sampling, sample
from offrl.data.table import Table
from offrl.envs import tasks
from tests.helpers import assert_same, train

SMALL = {"hidden_sizes": (64, 64)}


def chosen(algo, data):
    return registry.resolve(algo, data.action_space.kind).choose_settings(data)


def rare_action_pays():
    rng = np.random.default_rng(0)
    observations, actions = rng.normal(size=(2000, 4)), (rng.random(2000) < 0.2).astype(int)
    return offrl.Dataset.from_arrays(observations, actions, actions, np.ones(2000, bool))


def with_rewards(data, rewards):
    kept = {name: getattr(data, name) for name in ("terminals", "timeouts", "next_observations")}
    return offrl.Dataset.from_arrays(data.observations, data.actions, rewards, **kept)


@pytest.mark.parametrize(
    ("terminals", "encoded", "value"),
    [([0, 0], [-1, 1], 40), ([1, 1], [-1, 1], 4), ([0, 1], np.array([3, 5]) / 17**0.5, 0)],
)
def test_rewards_are_centred_only_where_that_changes_no_decision(terminals, encoded, value):
    data = offrl.Dataset.from_arrays([0, 1], [0, 1], [3, 5], terminals, next_observations=[1, 2])
    codec = Codec.fit(data, reward_scaling="standard", discount=0.9)[0]
    codec = Codec.from_json(codec.to_json())
    np.testing.assert_allclose(Table.from_dataset(data, codec).read(np.arange(2)).rewards, encoded, rtol=1e-6)
    assert codec.decode_values(0.0, 0.9) == pytest.approx(value)


def test_an_ending_that_the_log_never_had_still_costs_all_later_rewards():
    log = offrl.Dataset.from_arrays([0, 1], [0, 1], [3, 5], next_observations=[1, 2])
    codec = Codec.fit(log, reward_scaling="standard", discount=0.9)[0]
    fall = offrl.Dataset.from_arrays([0, 1], [0, 1], [3, 5], [0, 1])
    first, last = Table.from_dataset(fall, codec).read(np.arange(2)).rewards
    assert codec.decode_values(first + 0.9 * last, 0.9) == pytest.approx(3 + 0.9 * 5)


@pytest.mark.parametrize("algo", ["td3_bc", "rebrac", "fql", "iql", "auto"])
def test_a_constant_in_the_rewards_changes_only_the_reported_values(algo):
    data = offrl.load("demo/pendulum").take(range(5))
    plain, moved = (train(algo, with_rewards(data, data.rewards + constant)) for constant in (0, 100))
    assert_same(moved.policies[0].act(data.observations), plain.policies[0].act(data.observations), 1e-3)
    gained = 100 / (1 - plain.blueprint.config.discount)
    assert moved.rows[-1]["q_mean"] - plain.rows[-1]["q_mean"] == pytest.approx(gained, rel=1e-3)
    assert moved.rows[-1]["q_spread"] == pytest.approx(plain.rows[-1]["q_spread"], rel=1e-2)


def test_each_discount_of_a_sweep_has_its_own_centre():
    data = offrl.Dataset.from_arrays([0, 1], [0, 1], [3, 5], next_observations=[1, 2])
    codec = Codec.fit(data, reward_scaling="standard", discount=0.9)[0]
    fall = Table.from_dataset(offrl.Dataset.from_arrays([0], [0], [5], [1]), codec).indexed("transitions")
    config = dataclasses.make_dataclass("Config", ["discount"])(0.5)
    assert sample({LOG: jax.device_put(fall)}, Sampling(), 1, jax.random.key(0), config).rewards == pytest.approx(5 - 8)
    assert np.isfinite(train("dqn", data, sweep={"discount": [0.9, 1.0]}).policies[1].q_values([0])).all()
    with pytest.raises(offrl.OffrlError, match="discount below 1"):
        offrl.finetune(train("dqn", data), data, steps=8, config={"discount": 1.0})


def test_caution_follows_how_far_backups_extrapolate():
    long, recurring = offrl.load("demo/cartpole"), tasks.random_mdp(12).sample(episodes=50)
    assert [chosen("cql", data).settings["penalty_weight"] for data in (long, recurring)] == [4, 0.04]
    assert chosen("bcq", long) == ({"threshold": 0.3}, "", None, "")
    assert coverage.compounding(offrl.Dataset.from_arrays(range(6), [0, 1] * 3, [1] * 6, [0, 0, 1] * 2)) == 2 / 20


def test_td3_bc_clones_less_only_where_actions_are_random():
    assert chosen("td3_bc", offrl.collect("random", "Pendulum-v1", episodes=10)).settings == {"alpha": 200}
    observations = np.random.default_rng(0).normal(size=(2000, 3))
    decided = offrl.Dataset.from_arrays(observations, np.tanh(3 * observations[:, :1]), np.ones(2000))
    assert chosen("td3_bc", decided).settings == {}


@pytest.mark.parametrize(
    ("algo", "preset", "name", "value"),
    [("cql", "minatar", "penalty_weight", 4), ("bcq", "minatar", "threshold", 0.3), ("iql", "locomotion", "beta", 3)],
)
def test_a_preset_keeps_the_papers_value(algo, preset, name, value):
    algorithm = registry.resolve(algo, "discrete")
    algorithm = dataclasses.replace(algorithm, overrides=chosen(algo, rare_action_pays()).settings)
    assert getattr(registry.make_config(algorithm), name) != value
    assert getattr(registry.make_config(algorithm, preset), name) == value


def test_a_choice_is_noted_unless_the_user_replaced_it():
    assert train("cql", rare_action_pays()).notes[-1].startswith("cql chose penalty_weight=0.04")
    assert not any("chose" in note for note in train("cql", rare_action_pays(), config={"penalty_weight": 1}).notes)


def test_the_dqn_family_is_warned_of_a_narrow_log():
    narrow = offrl.load("demo/cartpole")
    with pytest.warns(offrl.OffrlWarning, match="too narrow"):
        train("dqn", narrow)
    assert all(chosen(algo, narrow).warning for algo in ("c51", "qr_dqn", "rem", "ensemble_dqn", "sarsa"))
    assert not chosen("dqn", rare_action_pays()).warning


@pytest.mark.parametrize(("rows", "actions"), [(600, 2), (5000, 4), (20_000, 10)])
def test_chance_does_not_make_a_random_log_narrow(rows, actions):
    rng = np.random.default_rng(0)
    data = offrl.Dataset.from_arrays(rng.normal(size=(rows, 4)), rng.integers(actions, size=rows), np.ones(rows))
    assert not chosen("dqn", data).warning


@pytest.mark.parametrize("algo", ["cql", "bcq", pytest.param("iql", marks=pytest.mark.long)])
def test_a_rare_action_that_always_pays_is_taken(algo):
    policy = offrl.train(algo, rare_action_pays(), 3000, config=SMALL, progress=False).policies[0]
    assert policy.act(np.random.default_rng(1).normal(size=(500, 4))).mean() > 0.97


@pytest.mark.long
@pytest.mark.parametrize("algo", ["auto", "bcq", "c51", "cql", "dqn", "iql", "off_pac", "pcl", "rem", "sac", "sarsa"])
def test_it_closes_the_gap_on_a_random_mdp(algo):
    mdp, values = tasks.random_mdp(12, 4, discount=0.99, seed=7), np.zeros(12)
    for _ in range(2000):
        values = mdp.backup(values).max(1)
    behaviour = np.random.default_rng(7).dirichlet([4] * 4, 12)
    best, logged = mdp.policy_value(mdp.backup(values).argmax(1)), mdp.policy_value(behaviour)
    run = offrl.train(algo, mdp.sample(behaviour, episodes=200), 6000, config=SMALL, progress=False)
    assert mdp.policy_value(run.policies[0]) > logged + 0.8 * (best - logged)


@pytest.mark.long
@pytest.mark.parametrize("algo", ["iql", "rebrac", "td3_bc"])
def test_a_random_log_of_pendulum_is_enough(algo):
    data = offrl.collect("random", "Pendulum-v1", episodes=200)
    with warnings.catch_warnings(action="error", category=offrl.OffrlWarning):
        run = offrl.train(algo, data, 5000, config=SMALL, env="Pendulum-v1", eval_every=5000, progress=False)
    assert run.scores[0].mean > -300
