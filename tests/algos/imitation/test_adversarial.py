"""GAIL, AIRL and their PPO against hand arithmetic; compiled rollouts; and the rewards that they learn."""

import dataclasses
import functools
import math

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

import offrl
from offrl import OffrlError
from offrl.algos.imitation import adversarial, airl, gail, ppo
from offrl.data import Batch, Spec
from offrl.data.table import Table
from offrl.nets.discriminators import Step
from tests.helpers import Patience, assert_same, patience_log, train

KEY = jax.random.key(0)
QUICK = {"experience_per_update": 0.32, "envs": 4, "discriminator_sizes": (16,), "discriminator_updates": 3}
LINEAR = {"hidden_sizes": (), "discriminator_sizes": (), "generator": "ppo"}


def linear_state(algorithm, config, **kernels):
    """For one observation and one action, with these weights in the discriminator and zeros elsewhere."""

    def fill(path, leaf):
        given = [
            value for name, value in kernels.items() if f"'{name}']['output']['kernel" in jax.tree_util.keystr(path)
        ]
        return np.reshape(given[0], leaf.shape) if given else np.zeros(leaf.shape, leaf.dtype)

    return jax.tree.map_with_path(fill, jax.eval_shape(lambda: algorithm.init(KEY, Spec((1,), 1), config)))


def steps(observations, actions, next_observations=0.0, terminals=0.0):
    columns = np.broadcast_arrays(*map(np.atleast_1d, (observations, actions, next_observations, terminals)))
    observations, actions, next_observations, terminals = (np.float32(column) for column in columns)
    return Batch(observations[:, None], actions[:, None], terminals * np.nan, next_observations[:, None], terminals)


def test_a_frozen_discriminator_pays_for_length_only_without_absorbing_states():
    def earned(length, absorbing):
        config = gail.Config(absorbing=absorbing, **LINEAR)
        params, episode = gail.reward_params(linear_state(gail, config)), steps(np.arange(length), 0)
        # The absorbing state's reward was taken off each of the 100 steps, its own included.
        padding = 100 * gail.from_logits(params.absorbing, "positive") * absorbing
        return gail.reward(params, episode.observations, episode.actions, config).sum() + padding

    assert [earned(10, False), earned(100, False)] == approx([6.93, 69.31], abs=0.01)
    assert [earned(10, True), earned(100, True)] == approx([69.31, 69.31], abs=0.01)


def test_the_discriminators_loss_by_hand(monkeypatch):
    config = gail.Config(gradient_penalty=0.5, **LINEAR)
    network = linear_state(gail, config, reward=[2.0, -1.0]).discriminator.params
    sides = steps(1, 1), steps(0, 0.5)
    loss, metrics = gail.discriminator_loss(network, None, *sides, KEY, config)
    assert metrics["discriminator_loss"] == approx(math.log(1 + math.exp(-1)) + math.log(1 + math.exp(-0.5)))
    assert loss - metrics["discriminator_loss"] == approx(0.5 * (4 + 1))
    assert metrics["discriminator_accuracy"] == 1
    same = steps([1, -2, 3], [0.5, 0, 1])
    assert gail.discriminator_loss(network, None, same, same, KEY, config)[1]["discriminator_accuracy"] == 0.5

    # AIRL takes log π off both logits. Here that is 0.25 for the expert's action and 1 for the policy's.
    monkeypatch.setattr(airl, "log_densities", lambda actor, batch: 1.75 - 1.5 * batch.actions[:, 0])
    loss, metrics = airl.discriminator_loss(network, None, *sides, KEY, config)
    assert loss == approx(math.log(1 + math.exp(-0.75)) + math.log(1 + math.exp(-1.5)) + 0.5 * (4 + 1))
    assert metrics["log_policy"] == 1


def test_airl_shapes_its_logit_but_not_its_reward():
    config = airl.Config(state_only=True, **LINEAR)
    state = linear_state(airl, config, reward=[2.0], potential=[3.0])
    batch = steps([1, 1], [0.5, -0.5], 2)
    step = Step(batch.observations, batch.actions, batch.next_observations, np.array([0.9, 0]))
    assert state.discriminator.params(step).tolist() == approx([2 + 0.9 * 6 - 3, 2 - 3])
    assert airl.reward(airl.reward_params(state), batch.observations, batch.actions, config).tolist() == [2, 2]
    assert airl.log_densities(airl.acting_params(state), batch)[0] == approx(-0.125 - math.log(2 * math.pi) / 2)


def test_the_absorbing_state_favours_the_side_that_spends_longer_there():
    log = Table(*[None] * 5, np.arange(10) == 9, np.arange(10), {}, 0, 10, None)
    share = adversarial.absorbed_share(log, 0.9)
    assert share == approx(9 / 19)
    running, absorbing = adversarial.absorbing_logits(0.0, 0.5)
    assert [running, absorbing] == approx([math.log(1.01 / 0.51), math.log(0.01 / 0.51)])


def test_ppo_by_hand():
    losses = ppo.clipped_loss(jnp.log(jnp.array([2, 2, 0.5, 0.5])), jnp.array([1, -1, 1, -1]), 0.3)
    assert losses.tolist() == approx([-1.3, 2, -0.5, 0.7])
    config = gail.Config(discount=0.5, advantage_decay=1.0, entropy_weight=2.0, **LINEAR)
    rollout = jax.tree.map(lambda column: column[:, None], steps([0, 0], 0)._replace(rewards=np.array([1.0, 3.0])))
    assessed = ppo.assess(linear_state(gail, config).generator, rollout, np.array([[True], [False]]), config)
    bonus = math.log(2 * math.pi)
    assert assessed.extras["targets"][:, 0].tolist() == approx([1 + bonus + 0.5 * (3 + bonus), 3 + bonus])


@given(st.lists(st.tuples(st.integers(-5, 5), st.booleans()), min_size=5, max_size=5))
def test_advantages_never_cross_an_episodes_end(rows):
    errors, continues = np.array(rows, np.float32).T
    weights = [[0.5 ** (k - t) * (k >= t) * continues[t:k].all() for k in range(5)] for t in range(5)]
    np.testing.assert_allclose(jax.jit(ppo.generalised_advantages)(errors, continues, 0.5), weights @ errors)


@functools.cache
def demonstrated(scrambled):
    rng, data = np.random.default_rng(0), patience_log(True, expert=True)
    if scrambled:
        data = dataclasses.replace(data, rewards=rng.normal(0, 100, len(data)).astype(np.float32))
    pay = (lambda reward: rng.normal(0, 100)) if scrambled else float
    env = lambda: gymnasium.wrappers.TransformReward(Patience(True), pay)  # noqa: E731
    return train("gail", data, 200, QUICK, env=env, eval_every=200)


def test_the_true_reward_never_reaches_the_learner():
    assert not np.array_equal(demonstrated(True).replays[0].rewards, demonstrated(False).replays[0].rewards)
    assert_same(demonstrated(True).states, demonstrated(False).states)


def test_a_reward_saves_relabels_and_wraps(tmp_path):
    demonstrated(False).rewards[0].save(tmp_path)
    reward, data = offrl.load_reward(tmp_path), dataclasses.replace(patience_log(True, episodes=600), rewards=None)
    relabelled = reward.relabel(data)
    assert np.ptp(relabelled.rewards) > 0
    np.testing.assert_allclose(
        relabelled.rewards, demonstrated(False).rewards[0](data.observations, data.actions), atol=1e-6
    )
    played = offrl.collect("random", reward.wrap(lambda: Patience(True)), 5)
    np.testing.assert_allclose(played.rewards, reward.relabel(played).rewards, atol=1e-6)
    with pytest.raises(OffrlError, match="one \\(discrete"):
        reward([0, 0], [0, 1])
    with pytest.raises(OffrlError, match="does not fit"):
        reward.wrap("CartPole-v1")
    with pytest.raises(OffrlError, match="holds a reward"):
        demonstrated(False).policies[0].save(tmp_path)


def walk_step(key, state, action):
    position, time = state[0] + action[0], state[1] + 1
    return (position, time), position[None], position, position > 2, time == 5


def walk_reset(key):
    position = jax.random.uniform(key, maxval=0.1)
    return (position, 0), position[None]


WALK = offrl.JaxEnv(walk_reset, walk_step, gymnasium.spaces.Box(-9, 9, (1,)), gymnasium.spaces.Box(-1, 2, (1,)))


@pytest.mark.long
def test_compiled_rollouts_are_the_environments_episodes_and_resume_exactly(tmp_path, monkeypatch):
    options = {"config": QUICK, "env": WALK, "seeds": 3, "eval_every": 16, "checkpoint_every": 16}
    data = offrl.collect("random", WALK, 5)
    monkeypatch.setattr("offrl.runtime.training.experience.Collector", None)
    whole = train("gail", data, 32, **options)
    replay = whole.replays[0]
    assert replay.steps == 32 * (32 + 4)
    np.testing.assert_allclose(replay.next_observations, replay.observations + replay.actions, atol=1e-6)
    np.testing.assert_array_equal(replay.terminals, replay.next_observations[:, 0] > 2)
    assert replay.episode_lengths.max() == 5
    assert len(set(replay.initial_observations.ravel().tolist())) == replay.episodes
    assert replay.initial_observations.max() < 0.1
    np.testing.assert_allclose(replay.propensities[:900], 1 / 3, rtol=1e-5)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("offrl.runtime.training.learner.evaluate", interrupt)
        with pytest.warns(offrl.OffrlWarning, match="Interrupted at step 16"):
            train("gail", data, 32, workdir=tmp_path, **options)
    assert_same(train("gail", data, 32, workdir=tmp_path, **options).states, whole.states)


@pytest.mark.long
@pytest.mark.parametrize(("algo", "frozen"), [("gail", False), ("gail", True), ("airl", False)])
def test_the_pendulum_swings_up_only_with_a_discriminator(public_data, algo, frozen):
    data, config = (
        offrl.load(public_data / "imitation/pendulum_final.npz"),
        {"discriminator_updates": 0} if frozen else {},
    )
    run = offrl.train(algo, data, 6000, config=config, env="Pendulum-v1", eval_every=6000, progress=False)
    assert (run.returns[0] > -250) != frozen
