"""MAPLE's memory: what is stored, what is masked, and what is learned from it."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import offrl
from offrl.algos import registry
from offrl.algos.interface import Inputs
from offrl.algos.model_based import maple
from offrl.algos.model_based.mopo import IMAGINED
from offrl.data.codec import Codec
from offrl.data.table import Table
from offrl.experiments.papers import maple as experiment
from offrl.runtime.policy.actor import Actor
from offrl.runtime.policy.blueprint import Blueprint
from tests.algos.model_based.models import SPEC, TINY, constant_model
from tests.helpers import assert_same

KEY = jax.random.key(0)
CONFIG = maple.Config(hidden_sizes=(8,), memory_size=4, context_size=2, horizon=3, rollouts=400, start_episodes=400)
# Episodes of 6 and 2 steps. Each observation is a tenth of its row's number.
DATA = offrl.Dataset.from_arrays(
    np.arange(8)[:, None] / 10, np.linspace(-1, 1, 8)[:, None], np.ones(8), terminals=np.isin(np.arange(8), [5, 7])
)
CODEC = Codec.fit(DATA, observation_scaling="none")[0]


@functools.cache
def refreshed():
    """A new state, and its replayed and imagined segments in two worlds that pay 0 and 1."""
    state = jax.jit(lambda: maple.init(KEY, SPEC, CONFIG))()

    @jax.jit
    def refresh(log):
        prepared = {"model": constant_model([0, 1], [0.1, -0.1])._asdict()}
        return maple.refresh(state, {"log": log.indexed("steps")}, prepared, KEY, CONFIG)[1]

    segments = jax.tree.map(lambda column: np.array(column[0]), refresh(Table.from_dataset(DATA, CODEC)))
    return state, segments[maple.REPLAYED], segments[IMAGINED]


def test_each_rollout_keeps_one_model():
    rewards = refreshed()[2].rewards.round(3)
    assert (rewards == rewards[:, :1]).all()
    assert 0.4 < rewards.mean() < 0.6


def test_rollouts_start_evenly_from_logged_steps_with_the_memory_that_acting_would_have():
    state, replayed, imagined = refreshed()
    rows = (10 * imagined.observations[:, 0, 0]).round().astype(int)
    assert (np.abs(np.bincount(rows) - 50) < 25).all()
    np.testing.assert_array_equal(replayed.extras["valid"].sum(-1), np.array([3, 3, 3, 3, 2, 1, 2, 1])[rows])
    for name, network in (("actor_hidden", state.actor.params), ("critic_hidden", state.critics.params)):
        step = jax.jit(network.context.__call__)
        for row in range(8):
            if row in (0, 6):
                hidden, previous = maple.init_carry(network, 1, CONFIG)
            assert np.abs(imagined.extras[name][rows == row] - hidden).max() < 1e-6
            assert np.abs(imagined.extras["previous_actions"][rows == row] - previous).max() < 1e-6
            hidden, previous = step(hidden, DATA.observations[row, None], previous)[0], DATA.actions[row, None]


def test_training_sees_the_policy_that_acts():
    state, _, batch = refreshed()
    actor, memory = state.actor.params, maple.Memory(batch.extras["actor_hidden"], batch.extras["previous_actions"])
    trained = jax.jit(lambda: actor.head(maple.features_of(actor, "actor_hidden", batch)).mode())()
    for time in range(3):
        actions, memory = jax.jit(maple.act)(actor, memory, Inputs(batch.observations[:, time]), KEY, CONFIG)
        np.testing.assert_allclose(actions, trained[:, time], atol=1e-7)
        memory = memory._replace(previous_actions=batch.actions[:, time])


def test_gradients_reach_both_grus_and_padding_changes_nothing():
    state, batch, _ = refreshed()
    after, metrics = maple.update(state, batch, KEY, CONFIG)
    for learner in (after.actor, after.critics):
        # Adam's first moment is a tenth of the gradient.
        assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(learner.moments.mu.context))

    def spoilt(column):
        return jax.vmap(jax.vmap(jnp.where))(batch.extras["valid"], column, column + 7)

    other = jax.tree.map(spoilt, batch._replace(extras=None))._replace(extras=batch.extras)
    assert_same(maple.update(state, jax.tree.map(np.array, other), KEY, CONFIG), (after, metrics), 1e-6)


def test_the_critics_loss_averages_valid_steps_and_clips_its_targets():
    state, batch, _ = refreshed()
    zeros = jax.tree.map(jnp.zeros_like, state.critics.params)
    state = state.replace(target_critics=zeros, log_alpha=state.log_alpha.replace(params=-jnp.inf))
    batch = batch._replace(
        rewards=np.tile([1.0, 2, 50], (400, 1)), extras=batch.extras | {"valid": np.ones((400, 3), bool)}
    )
    batch.extras["valid"][:, 1] = False
    # Rewards reach 10, so no value is above 20. There are two critics.
    loss = jax.jit(maple.critic_loss)(zeros, state, batch, KEY, CONFIG.replace(discount=0.5))[0]
    np.testing.assert_allclose(loss, 2 * (1 + 20**2) / 2, rtol=1e-5)


def test_a_saved_policy_carries_its_context_and_forgets_it_on_reset(tmp_path):
    algorithm = registry.resolve("maple", "continuous")
    offrl.Policy(Actor(Blueprint(algorithm, CONFIG, SPEC, CODEC), refreshed()[0].actor.params)).save(tmp_path)
    policy = offrl.load_policy(tmp_path)
    first, second = policy.act([0.5]), policy.act([0.5])
    assert first != second
    policy.act([-3.0])
    policy.reset()
    assert (policy.act([0.5]), policy.act([0.5])) == (first, second)


def experiment_config(settings, **values):
    config = experiment.get_config()
    config.update(seeds=1, settings=json.dumps(TINY | settings), **values)
    return config


@pytest.mark.long
def test_only_a_policy_with_context_solves_the_hidden_sign(tmp_path):
    settings = {"hidden_sizes": (64, 64), "memory_size": 32, "model_members": 4}
    config = experiment_config(settings, studies="hidden_sign", steps=2500, episodes=100)
    told, adaptive, memoryless, probe = experiment.run(config, tmp_path)
    assert adaptive["return"] > 0.9 * told["return"]
    assert memoryless["return"] < 0.7 * told["return"]
    assert probe["after_0"] < 0.6 < 0.9 < probe["after_3"]
    assert {path.name for path in tmp_path.glob("*.png")} == {"maple.png", "context-hidden_sign.png"}


def test_d4rl_stands_for_the_papers_own_data(tmp_path):
    config = experiment_config({}, studies="methods", datasets="d4rl", data_dir=str(tmp_path))
    with pytest.raises(offrl.OffrlError, match=r"There is no .*halfcheetah_random\.hdf5"):
        experiment.run(config, None)


@pytest.mark.parametrize("task", ["hopper-medium-v0", "hopper-medium"])
def test_d4rl_tasks_get_the_papers_settings(task):
    bench = experiment.Bench(task, DATA, None, experiment.get_config(), None)
    found = {(variant.study, variant.label): bench.settings(variant) for variant in experiment.variants(bench)}
    for key, expected in {
        ("methods", "mopo"): (7, 5, 5.0),
        ("methods", "maple"): (20, 10, 0.25),
        ("ablations", "loose mopo"): (20, 10, 0.25),
        ("horizon", "5"): (20, 5, 0.25),
        ("members", "200"): (200, 20, 1.0),
    }.items():
        assert tuple(found[key][name] for name in ("model_members", "horizon", "penalty")) == expected
        assert found[key]["target_entropy"] == -3
    assert found["members", "20"] == found["methods", "maple"]
    assert found["ablations", "no context"] == found["methods", "maple"] | {"context_size": 0}
