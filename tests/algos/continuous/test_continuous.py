import functools
import math
from types import SimpleNamespace

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import offrl
from offrl import nets
from offrl.algos import losses
from offrl.algos.continuous import actor_critic, awac, awr, cql, iql, td3, td3_bc
from offrl.algos.imitation import bc
from offrl.data import Spec
from offrl.nets.distributions import ClippedNormal, TanhNormal
from tests.algos.fakes import BATCH, KEY, Scripted, critics, fixed
from tests.helpers import SMALL, assert_same, train

SPEC = Spec((1,), 1)
LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)


def gaussian(observations, mask=None, key=None):
    return ClippedNormal(jnp.full_like(observations, 0.5), jnp.array([2.0]))


def test_bc_loss():
    actor = functools.partial(gaussian)
    actor.module = None
    assert bc.actor_loss(actor, BATCH, KEY) == approx(math.log(2) + LOG_ROOT_2PI + (0 + 1 / 8) / 2)


def test_iql_losses():
    config = iql.Config(expectile=0.9, beta=2.0, max_weight=5.0, discount=0.5)
    loss, _ = iql.value_loss(lambda observations: observations[:, 0], jnp.array([3.0, 1]), BATCH, 0.9)
    assert loss == approx((0.9 * 4 + 0.1 * 1) / 2)
    nll = math.log(2) + LOG_ROOT_2PI
    expected = (5 * nll + math.exp(-2) * (nll + 1 / 8)) / 2
    for algorithm in (iql, awac, awr):
        assert algorithm.actor_loss(gaussian, jnp.array([2.0, -1]), BATCH, KEY, config)[0] == approx(expected)
    # Targets 1 + 0.5 * 10 and 2; Q1 = (1.5, 1.5), Q2 = (2.5, 3.5).
    loss, metrics = iql.critic_loss(critics, lambda observations: jnp.full(2, 10.0), BATCH, 0.5)
    assert loss == approx((4.5**2 + 0.5**2 + 3.5**2 + 1.5**2) / 2)
    assert (metrics["q_mean"], metrics["q_spread"]) == (2.25, 0.75)


def test_iql_settles_on_the_expectile_and_its_weighted_policy():
    data = offrl.Dataset.from_arrays(np.ones(2), [0, 1], [0, 1], terminals=[1, 1])
    paper = actor_critic.PAPER | {"beta": 3.0, "critic_weight_decay": 0.0}
    run = train("iql", data, 4000, paper | {"batch_size": 256})
    assert run.states[0].value.params(jnp.ones((1, 1))).item() == approx(0.7, abs=0.02)
    np.testing.assert_allclose(losses.advantage_weights(jnp.array([-0.7, 0.3]), 3, 100), [0.1225, 2.4596], atol=1e-4)
    assert math.exp(run.policies[0].log_prob(1, 1)) == approx(0.9526, abs=0.01)


def test_a_cut_episode_is_worth_its_endless_value():
    data = offrl.Dataset.from_arrays(np.ones(10), [0] * 10, np.ones(10), None, np.arange(10) % 5 == 4, np.ones(10))
    config = {"discount": 0.9, "reward_scaling": "rms", "reward_scale": 0.5, "observation_scaling": "none"}
    run = train("iql", data, 6000, config | {"target_rate": 0.1, "critic_learning_rate": 1e-4})
    assert run.history["q_mean"].iloc[-1] == approx(10, abs=0.05)


def test_a_target_follows_on_every_step_of_a_block():
    config = iql.Config(critic_learning_rate=0.0, **SMALL)
    state = iql.init(KEY, SPEC, config)
    ones = jax.tree.map(jnp.ones_like, state.target_critics)
    state = state.replace(critics=state.critics.replace(params=ones), target_critics=jax.tree.map(jnp.zeros_like, ones))
    state, _ = jax.lax.scan(lambda state, _: iql.update(state, BATCH, KEY, config), state, length=8)
    assert_same(state.target_critics, jax.tree.map(lambda leaf: leaf * 0.03931, ones), 1e-5)


def test_td3_bc_losses(monkeypatch):
    def actor(observations):
        return distrax.Deterministic(observations / 4)

    config = td3_bc.Config(alpha=4.0, discount=0.5, target_noise=1e6, target_noise_clip=0.1)
    state = SimpleNamespace(target_actor=actor, target_critics=critics)
    target = 1 + 0.5 * (3 + 0.75 + 0.1 * np.sign(jax.random.normal(KEY, (2, 1))[0, 0]))
    expected = ((1.5 - target) ** 2 + (2.5 - target) ** 2 + 0.5**2 + 1.5**2) / 2
    assert td3.critic_loss(critics, state, BATCH, KEY, config)[0] == approx(expected)

    monkeypatch.setattr(nets, "first_member", lambda both: lambda *inputs: both(*inputs)[0] - 2)
    # Q1 - 2 = (-0.75, 0.5) at the actions (0.25, 0.5).
    assert td3_bc.actor_loss(actor, critics, BATCH, config) == approx(4 * 0.125 / 0.625 + (0.25**2 + 1) / 2)


def test_td3_bc_delays_its_actor_and_targets():
    config = td3_bc.Config(actor_period=3, **SMALL)
    states = [td3_bc.init(KEY, SPEC, config)]
    for _ in range(3):
        states.append(td3_bc.update(states[-1], BATCH, KEY, config)[0])
    delayed = [(state.actor.params, state.target_actor, state.target_critics) for state in states]
    assert_same(delayed[0], delayed[2])
    for before, after in zip(delayed[2], delayed[3], strict=True):
        with pytest.raises(AssertionError):
            assert_same(before, after)


@pytest.mark.parametrize(("temperature", "expected"), [(1, 1.3863), (2, 2.7726)])
def test_the_soft_maximum_of_zero_is_the_log_volume(temperature, expected):
    assert losses.soft_maximum(jnp.zeros((10, 1)), jnp.full((10, 1), -math.log(4)), temperature) == approx(
        expected, 1e-4
    )


def cql_state(step, multiplier=1):
    scalars = {"log_alpha": fixed(math.log(0.5)), "log_multiplier": fixed(math.log(multiplier))}
    return SimpleNamespace(step=step, actor=fixed(Scripted), critics=fixed(critics), target_critics=critics, **scalars)


def test_cql_critic_loss():
    def flat(observations, actions):
        return critics(observations, 0 * actions)

    config = cql.Config(penalty_weight=2.0, temperature=3.0, proposals=4, discount=0.5)
    loss, metrics = cql.critic_loss(flat, cql_state(0, multiplier=7), BATCH, KEY, config)
    # Q ignores the action, so the gap is T log of the mean inverse density: of 2, e^s and e^s'.
    gap = np.mean([3 * math.log((2 + math.exp(s) + math.exp(s + 2)) / 3) for s in (1, 2)])
    td = ((1 - 2.875) ** 2 + (2 - 2.875) ** 2 + 0 + 2**2) / 2
    assert metrics["gap"] == approx(gap, 1e-5)
    assert loss == approx(td + 2 * 7 * 2 * gap, 1e-5)


@pytest.mark.parametrize(("step", "gain"), [(9, -3), (10, (1.25 + 2.5) / 2)])
def test_cql_actor_clones_first(step, gain):
    config = cql.Config(cloning_share=0.1, total_steps=100)
    assert cql.actor_loss(Scripted, cql_state(step), BATCH, KEY, config)[0] == approx(0.5 * -1.5 - gain)


def test_cql_multiplier_climbs_while_the_gap_is_over_its_threshold():
    config = cql.Config(lagrange=True, penalty_weight=2.0, gap_threshold=1.0, **SMALL)
    assert cql.multiplier_loss(math.log(3), 5.0, config) == approx(-24)
    state = cql.init(KEY, SPEC, config)
    tight, loose = (cql.update(state, BATCH, KEY, config.replace(gap_threshold=t))[1] for t in (-50.0, 50.0))
    assert tight["multiplier"] > 1 > loose["multiplier"]


def test_the_temperature_rises_while_entropy_is_below_its_target():
    assert jax.grad(losses.temperature_loss)(0.0, jnp.array([2.0, 4]), -1) == -2


def test_a_squashed_gaussian_is_finite_at_the_bounds():
    def log_probs(loc):
        return TanhNormal(loc, jnp.ones(1)).log_prob(jnp.array([[-1], [0], [0.5], [1]]))

    assert log_probs(jnp.zeros(1))[2] == approx(-0.7821, abs=1e-4)
    assert np.isfinite(log_probs(jnp.zeros(1))).all()
    assert np.isfinite(jax.jacobian(log_probs)(jnp.zeros(1))).all()
    far, noise = TanhNormal(jnp.array([20.0]), jnp.array([1e-3])), float(jax.random.normal(KEY))
    expected = -(noise**2) / 2 - LOG_ROOT_2PI - math.log(1e-3) + 38.614
    assert far.sample_and_log_prob(seed=KEY)[1] == approx(expected, abs=0.01)


def test_bfloat16_products_are_close_in_both_passes():
    inputs = jax.random.normal(KEY, (64, 128))

    def gradient(precision):
        network = nets.Network.create(nets.MLP((128, 128), precision, activation=jnp.tanh), KEY, inputs)
        return jax.grad(lambda network: jnp.square(network(inputs)).mean())(network).params["layer_0"]["kernel"]

    exact, lowered = gradient("float32"), gradient("bfloat16")
    assert lowered.dtype == jnp.float32
    assert 0 < jnp.linalg.norm(exact - lowered) < 0.02 * jnp.linalg.norm(exact)


def test_ensemble_members_differ_and_the_first_runs_alone():
    ensemble = nets.critics(KEY, SPEC, iql.Config(**SMALL), members=3)
    values = ensemble(BATCH.observations, BATCH.actions)
    assert len(set(values[:, 0].tolist())) == 3
    np.testing.assert_allclose(nets.first_member(ensemble)(BATCH.observations, BATCH.actions), values[0], rtol=1e-5)
