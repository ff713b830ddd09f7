"""Cloning's heads, memory, chunks, choice of episodes and early stopping."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013
from scipy import stats

import offrl
from offrl import OffrlError, OffrlWarning
from offrl.algos.imitation import bc
from offrl.algos.interface import Inputs
from offrl.data import Batch, Spec
from offrl.envs.demonstrated import Cue, Obstacle, demonstrations
from offrl.nets.multimodal import BinSequence, ClippedMixture
from offrl.runtime.training.sources import best_episodes
from tests.helpers import Patience, assert_same, failing, train

KEY = jax.random.key(0)
FAST = {"hidden_sizes": (64, 64), "batch_size": 128, "learning_rate": 3e-3}


def test_a_mixture_by_hand():
    mixture = ClippedMixture(jnp.log(jnp.array([1.0, 3.0])), jnp.array([[-0.5], [0.9]]), jnp.array([[0.2], [0.1]]))
    inside = 0.25 * stats.norm.pdf(0, -0.5, 0.2) + 0.75 * stats.norm.pdf(0, 0.9, 0.1)
    assert mixture.log_prob(jnp.zeros(1)) == approx(math.log(inside), rel=1e-5)
    assert mixture.log_prob(jnp.ones(1)) == approx(math.log(0.75 * stats.norm.sf(1)), rel=1e-5)
    assert mixture.mode() == approx(0.9)


@jax.jit
def cells_and_draws(seed):
    """A random head over two dimensions of three bins: each cell's probability, and draws."""
    rng_key, draw_key = jax.random.split(jax.random.key(seed))
    drive, feedback, offsets, biases, *kernels = jax.random.normal(rng_key, (7, 2, 3))
    head = BinSequence(jnp.tile(drive[0], (9, 1)), feedback, offsets, jnp.stack(kernels, 1), biases)
    centres = (jnp.array(list(np.ndindex(3, 3))) - 1) * 2 / 3
    draws = head.replace(drive=jnp.tile(drive[0], (4000, 1))).sample(seed=draw_key)
    return jnp.exp(head.log_prob(centres)) * (2 / 3) ** 2, draws


@given(st.integers(0, 1000))
def test_autoregressive_draws_follow_the_density(seed):
    probabilities, draws = cells_and_draws(seed)
    assert probabilities.sum() == approx(1, abs=1e-5)
    counts = np.histogram2d(*np.asarray(draws).T, bins=3, range=[[-1, 1]] * 2)[0]
    np.testing.assert_allclose(counts.ravel() / 4000, probabilities, atol=0.035)


def test_a_chunk_repeats_its_episodes_last_action():
    steps, valid = jnp.arange(4.0)[None, :, None], jnp.array([[True, True, True, False]])
    windows = bc.with_chunks(Batch(steps, steps, steps, steps, steps, valid=valid), bc.Config(memory=2, chunk=3))
    assert windows.actions.tolist() == [[[0, 1, 2], [1, 2, 2]]]
    assert windows.observations.tolist() == [[[0], [1]]]


def test_acting_takes_the_chunks_that_training_windows_predict():
    config = bc.Config(hidden_sizes=(8,), memory=3, memory_size=4, chunk=3, replan_every=2)
    actor = jax.eval_shape(lambda: bc.init(KEY, Spec((2,), 1), config)).actor.params
    rng = np.random.default_rng(0)
    actor = jax.tree.map(lambda leaf: rng.normal(0, 0.4, leaf.shape).astype(np.float32), actor)
    observations, carry = rng.normal(size=(1, 6, 2)), bc.init_carry(actor, 1, config)
    act, predict = jax.jit(bc.act), jax.jit(lambda window, valid: actor(window, None, None, valid)[0].mode())
    for step in range(6):
        action, carry = act(actor, carry, Inputs(observations[:, step]), KEY, config)
        times = step - step % 2 + np.arange(-2, 1)
        np.testing.assert_allclose(
            action[0, 0], predict(observations[:, times], times[None] >= 0)[0, -1, step % 2], atol=1e-5
        )


def test_the_best_share_is_of_episodes_by_return():
    data = offrl.Dataset.from_arrays(np.arange(100.0), np.zeros(100), np.arange(100) * 37 % 100, np.ones(100))
    assert sorted(best_episodes(data, 0.07).returns) == list(range(93, 100))
    assert best_episodes(data, 1e-4).returns.tolist() == [99]


@pytest.mark.parametrize(
    ("algo", "config", "message"),
    [
        ("iql", {}, "iql needs rewards"),
        ("bc", {"best_share": 0.5}, "ranks episodes by return"),
        ("bc", {"head": "mixture"}, "for continuous actions"),
        ("bc", {"chunk": 2}, "for continuous actions"),
        ("bc", {"patience": 100}, "held_out=0.1"),
    ],
)
def test_what_cannot_be_done_with_demonstrations_is_refused(algo, config, message):
    with pytest.raises(OffrlError, match=message):
        train(algo, dataclasses.replace(demonstrations(Cue, 2), rewards=None), config=config)


def test_early_stopping_keeps_the_lowest_held_out_loss_across_a_resume(tmp_path):
    rng = np.random.default_rng(0)
    noise = offrl.Dataset.from_arrays(rng.normal(size=(60, 2)), rng.integers(2, size=60), terminals=np.ones(60))
    options = {"config": {"patience": 40, "learning_rate": 0.01}, "held_out": 0.5, "seeds": 2}
    run = train("bc", noise, 4000, log_every=8, eval_every=8, **options)
    assert not run.interrupted
    for state, (_, rows) in zip(run.states, run.history.groupby("member"), strict=True):
        watched = rows[rows["step"] <= state.step + 40]
        assert state.step == watched["step"][watched["held_out_actor_loss"].idxmin()] == rows["kept_step"].iloc[-1]
    assert run.step == max(state.step for state in run.states) + 40

    with pytest.warns(OffrlWarning, match="Interrupted at step 24"):
        train("bc", noise, 4000, env=failing(lambda: Patience(True), 0), eval_every=24, workdir=tmp_path, **options)
    assert_same(train("bc", noise, 4000, workdir=tmp_path, **options).states, run.states)
    assert_same(offrl.load_run(tmp_path).states, run.states)


@pytest.mark.long
@pytest.mark.parametrize("head", bc.HEADS[1:])
def test_a_head_keeps_both_modes(head, tmp_path):
    actions = np.tile([[-0.8], [0.8]], (100, 1))
    data = offrl.Dataset.from_arrays(np.zeros((200, 1)), actions, terminals=np.ones(200), action_bounds=(-1, 1))
    offrl.train("bc", data, 2000, config=FAST | {"head": head}, progress=False).policies[0].save(tmp_path)
    policy = offrl.load_policy(tmp_path)
    policy.reset(seed=0)
    draws, densities = policy.decide(np.zeros((2000, 1)), sample=True)
    assert 0.4 < (draws > 0.3).mean() < 0.6
    assert 0.4 < (draws < -0.3).mean() < 0.6
    assert (abs(draws) < 0.3).mean() < 0.05
    assert abs(policy.act([0])) == approx(0.8, abs=0.1)
    assert (densities is None) == (head in bc.GENERATIVE)


@pytest.mark.long
def test_chunks_of_the_best_episodes_pass_the_obstacle():
    shown, crashes = demonstrations(Obstacle, 50), offrl.collect("random", Obstacle, 150)
    columns = ("observations", "actions", "rewards", "terminals")
    data = offrl.Dataset.from_arrays(*(np.concatenate([getattr(shown, c), getattr(crashes, c)]) for c in columns))
    config = FAST | {"head": "mixture", "chunk": 2, "best_share": 0.25}
    run = offrl.train("bc", data, 1500, config=config, env=Obstacle, eval_every=1500, progress=False)
    assert run.data.episodes == 50
    assert run.returns == [1]
    with pytest.raises(OffrlError, match="no density"):
        run.policies[0].log_prob([0, 0], [0])


@pytest.mark.long
def test_memory_recalls_the_cue():
    config = {"memory": Cue.DELAY + 1, "learning_rate": 3e-3}
    assert train("bc", demonstrations(Cue, 40), 400, config, env=Cue, episodes=50, eval_every=400).returns == [1]


@pytest.mark.long
def test_cloning_balances_the_pole(public_data):
    data = offrl.load(public_data / "imitation/cartpole_final.npz")
    assert offrl.train("bc", data, 1000, env="CartPole-v1", eval_every=1000, progress=False).returns[0] >= 450


def test_a_mean_on_the_wrong_bound_comes_back():
    config = bc.Config(hidden_sizes=(), learning_rate=0.1)
    state = bc.init(KEY, Spec((1,), 1), config)
    state.actor.params.params["head"]["output"]["bias"] += 20  # tanh is flat here, to the last bit
    batch = Batch(jnp.zeros((4, 1)), jnp.full((4, 1), -0.5), None, None, None)
    assert state.actor.params(batch.observations).mode()[0, 0] == 1
    state = jax.lax.fori_loop(0, 1000, lambda _, state: bc.update(state, batch, KEY, config)[0], state)
    assert state.actor.params(batch.observations).mode()[0, 0] == approx(-0.5, abs=0.1)
