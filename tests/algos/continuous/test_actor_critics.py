"""The losses of the actor-critic family, worked by hand on the batch and the critics of `fakes`."""

import math
from types import SimpleNamespace

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from offrl import nets
from offrl.algos import cem, losses
from offrl.algos.continuous import (
    awac,
    awr,
    bear,
    brac,
    cal_ql,
    cql,
    edac,
    qt_opt,
    rebrac,
    sac,
    sac_lcb,
    sarsa,
    td3,
)
from offrl.data import Spec
from offrl.nets.distributions import TanhNormal
from tests.algos.fakes import BATCH, KEY, Scripted, batch_of, critics, fixed, td_error
from tests.helpers import SMALL

SPEC = Spec((1,), 1)


def state_of(actor=Scripted, **more):
    fields = {"critics": fixed(critics), "target_critics": critics, "log_alpha": fixed(math.log(0.5)), "step": 0}
    return SimpleNamespace(actor=fixed(actor), **fields | more)


def quarter(observations):
    return distrax.Deterministic(observations / 4)


def test_sac_losses():
    config = sac.Config(discount=0.5, target_entropy=-4.0)
    # At s' = 3 the policy draws 0.75 with log-density -3, and the lower critic says 3.75.
    assert sac.critic_loss(critics, state_of(), BATCH, KEY, config)[0] == approx(td_error(3.75 + 0.5 * 3))
    loss, metrics = sac.actor_loss(Scripted, state_of(), BATCH, KEY, config)
    assert loss == approx(-((1.25 + 2.5) / 2 + 0.5 * 1.5))
    assert metrics["entropy_excess"] == approx(1.5 + 4)


def test_discrete_sac_sums_over_the_allowed_actions():
    def actor(observations, mask):
        return distrax.Categorical(logits=nets.mask_logits(jnp.log(jnp.array([[5.0, 1, 3]])), mask))

    batch = batch_of([[0]], [1], [0], [[0]], [0], action_masks=[[False, True, True]])
    state = state_of(critics=fixed(lambda observations: jnp.array([[[9.0, 2, 8]], [[9, 4, 6]]])))
    loss, metrics = sac.actor_loss(actor, state, batch, KEY, sac.Config())
    entropy = -(0.25 * math.log(0.25) + 0.75 * math.log(0.75))
    assert loss == approx(-(0.25 * 2 + 0.75 * 6 + 0.5 * entropy))
    assert metrics["entropy_excess"] == approx(entropy - math.log(2) / 2)


@pytest.mark.parametrize(("target", "rises"), [(50.0, True), (-50.0, False)])
def test_alpha_chases_the_target_entropy(target, rises):
    config = sac.Config(target_entropy=target, initial_alpha=0.7, **SMALL)
    assert (sac.update(sac.init(KEY, SPEC, config), BATCH, KEY, config)[1]["alpha"] > 0.7) == rises


def test_an_ensemble_is_trusted_by_its_minimum_or_its_lower_bound():
    # The members say 3.75 and 6.75 at s', and (1.25, 2.25) and (2.5, 4.5) of the policy's actions at s.
    config = sac_lcb.Config(discount=0.5, deviations=3.0)
    assert sac_lcb.critic_loss(critics, state_of(), BATCH, KEY, config)[0] == approx(td_error(5.25 - 3 * 1.5 + 1.5))
    assert sac_lcb.actor_loss(Scripted, state_of(), BATCH, KEY, config)[0] == approx(-((0.25 + 0.5) / 2 + 0.5 * 1.5))
    assert sac.minimum(jnp.asarray)([[4.0], [2], [3]]) == 2
    assert np.isfinite(jax.grad(sac_lcb.lower_bound(jnp.asarray, 3.0))(jnp.ones(3))).all()


def test_edac_penalises_members_that_slope_alike(monkeypatch):
    # Cosines of 0, -1 and 0, each counted twice, over N - 1.
    assert edac.similarity(jnp.array([[[2.0, 0]], [[0, 5]], [[-1, 0]]])) == approx(-1)

    def over_members(function, ensemble):
        return jax.vmap(lambda index: function(lambda *inputs: ensemble(*inputs)[index]))(jnp.arange(2))

    monkeypatch.setattr(nets, "over_members", over_members)
    loss, _ = edac.critic_loss(critics, state_of(), BATCH, KEY, edac.Config(discount=0.5, diversity_weight=3.0))
    assert loss == approx(td_error(5.25) + 3 * 2)


def test_members_mapped_one_by_one_match_their_ensemble():
    ensemble = nets.critics(KEY, SPEC, sac.Config(**SMALL), members=3)
    each = nets.over_members(lambda member: member(BATCH.observations, BATCH.actions), ensemble)
    np.testing.assert_allclose(each, ensemble(BATCH.observations, BATCH.actions), rtol=1e-5)


def test_td3_climbs_its_first_critic(monkeypatch):
    monkeypatch.setattr(nets, "first_member", lambda both: lambda *inputs: both(*inputs)[0])
    assert td3.actor_loss(quarter, critics, BATCH) == approx(-(1.25 + 2.5) / 2)


def test_rebrac_losses():
    config = rebrac.Config(actor_penalty=3.0, critic_penalty=2.0, target_noise=0.0, discount=0.5)
    batch = BATCH._replace(next_actions=jnp.array([[0.25], [0]]))
    loss, _ = rebrac.critic_loss(critics, state_of(target_actor=quarter), batch, KEY, config)
    assert loss == approx(td_error(3.75 - 2 * 0.5**2))
    wide = BATCH._replace(observations=jnp.tile(BATCH.observations, 2), actions=jnp.tile(BATCH.actions, 2))
    assert rebrac.actor_loss(quarter, critics, wide, config) == approx(3 * 2 * (0.25**2 + 1) / 2 - 1)


def test_sarsa_backs_up_the_logged_next_action():
    batch = BATCH._replace(next_actions=jnp.array([[-1.0], [1]]))
    assert sarsa.critic_loss(critics, state_of(), batch, sarsa.Config(discount=0.5))[0] == approx(td_error(4.5 - 1))
    state = sarsa.init(KEY, SPEC, config := sarsa.Config(**SMALL))
    errors = state.target_critics(batch.observations, batch.actions).min(0) - state.value.params(batch.observations)
    assert sarsa.update(state, batch, KEY, config)[1]["value_loss"] == approx(np.square(errors).mean() / 2, 1e-5)


def test_awac_compares_logged_actions_with_its_own():
    assert awac.advantages(state_of(), BATCH, KEY).tolist() == [0.5 - 0.25, -0.5 - 0.5]
    assert awac.critic_loss(critics, state_of(), BATCH, KEY, awac.Config(discount=0.5))[0] == approx(td_error(3.75))


@pytest.mark.parametrize(
    ("terminals", "valid", "expected"),
    [
        ([0, 0, 0], [True] * 3, 1 + 0.5 * (0.75 * 8 + 0.25 * (2 + 0.5 * (0.75 * 8 + 0.25 * 7)))),
        ([0, 1, 0], [True, True, False], 1 + 0.5 * (0.75 * 8 + 0.25 * 2)),
        ([0, 0, 0], [True, False, False], 5),
    ],
)
def test_awr_regresses_on_lambda_returns(terminals, valid, expected):
    ones = np.ones((1, 3, 1))
    windows = batch_of(2 * ones, ones, [[1, 2, 3]], 8 * ones, [terminals], valid=[valid])

    def value(observations):
        return observations[..., 0]

    targets = awr.returns(value, windows, awr.Config(discount=0.5, trace_decay=0.25))
    assert awr.value_loss(value, windows.at(0), targets)[0] == approx((expected - 2) ** 2)


def narrow(mean, deviation=1e-6):
    return lambda observations: TanhNormal(jnp.full_like(observations, mean), jnp.full_like(observations, deviation))


@pytest.mark.parametrize("penalise_value", [False, True])
def test_brac_charges_the_kl_to_the_actor_and_perhaps_the_target(penalise_value):
    config = brac.Config(kl_weight=0.1, penalise_value=penalise_value, discount=0.5, cloning_share=0.1, total_steps=100)
    state = state_of(narrow(0.0), behaviour=fixed(narrow(1.0, 2.0)), step=10)
    penalty = 0.1 * (math.log(2 / 1e-6) + 1 / 8 - 0.5)
    assert brac.critic_loss(critics, state, BATCH, KEY, config)[0] == approx(
        td_error(3 - penalise_value * penalty), 1e-4
    )
    assert brac.actor_loss(narrow(0.0), state, BATCH, KEY, config)[0] == approx(penalty - 1.5, abs=1e-4)
    state.step = 9
    assert brac.actor_loss(narrow(0.0), state, BATCH, KEY, config)[0] == approx(penalty, abs=1e-4)


def test_brac_can_charge_the_mmd():
    config = brac.Config(divergence="mmd", mmd_weight=3.0, mmd_width=4.0)
    state = state_of(behaviour=fixed(narrow(2.0)))
    penalties = brac.penalties(narrow(0.0)(BATCH.observations), state, BATCH.observations, KEY, config)
    assert penalties.tolist() == approx([3 * math.sqrt(2 - 2 * math.exp(-2 / 4))] * 2, 1e-4)


@pytest.mark.parametrize(("kernel", "far"), [("laplacian", math.exp(-3 / 2)), ("gaussian", math.exp(-5 / 2))])
def test_the_mmd_counts_each_draw_with_itself(kernel, far):
    first, second = jnp.array([[[0.0, 0]], [[1, 2]]]), jnp.zeros((1, 1, 2))
    expected = math.sqrt((1 + far) / 2 + 1 - (1 + far) + 1e-6)
    assert losses.mean_discrepancy(first, second, kernel, 2.0) == approx(expected)


def test_bear_losses():
    config = bear.Config(minimum_weight=0.8, mmd_width=4.0, mmd_threshold=0.25, backup_actions=2, cloning_share=0.0)
    config = config.replace(discount=0.5)

    def two_draws(observations):
        return SimpleNamespace(sample=lambda seed, sample_shape: jnp.array([[[-1.0]] * 2, [[0.5]] * 2]))

    assert bear.critic_loss(critics, state_of(two_draws), BATCH, KEY, config)[0] == approx(
        td_error(0.8 * 3.5 + 0.2 * 6.5)
    )
    state = state_of(behaviour=fixed(narrow(2.0)), log_multiplier=fixed(math.log(7)))
    mmd = math.sqrt(2 - 2 * math.exp(-2 / 4))
    assert bear.actor_loss(narrow(0.0), state, BATCH, KEY, config)[0] == approx(7 * mmd - 1.5, 1e-4)
    assert bear.multiplier_loss(math.log(7), 1.0, config) == approx(-7 * 0.75)


def test_cal_ql_spares_the_policy_below_the_behaviours_value():
    def flat(observations, actions):
        return critics(0 * observations, 0 * actions)

    config, state = cql.Config(proposals=2, discount=0.5), state_of(log_multiplier=fixed(0.0))
    _, metrics = cal_ql.critic_loss(flat, state, jnp.array([3.0, -3]), BATCH, KEY, config)
    # Q is 0, and the inverse densities are 2, e^s and e^s'. Only the first row's floor binds, and not on the 2.
    gaps = [math.log((2 + math.exp(3) * (math.e + math.exp(3))) / 3), math.log((2 + math.exp(2) + math.exp(4)) / 3)]
    assert metrics["gap"] == approx(np.mean(gaps), 1e-5)
    state = SimpleNamespace(target_reference=lambda observations: 2 * observations[:, 0])
    assert cal_ql.reference_loss(lambda observations: observations[:, 0], state, BATCH, config)[0] == approx(3**2 / 2)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_qt_opt_backs_up_the_first_critics_best_action(monkeypatch, sigmoid):
    def peaks(observations, actions):
        return jnp.stack([9 - 100 * jnp.square(actions[..., 0] - 0.5), -4 * actions[..., 0]])

    monkeypatch.setattr(nets, "first_member", lambda both: lambda *inputs: both(*inputs)[0])
    config = qt_opt.Config(discount=0.5, backup_samples=256, rounds=4, sigmoid=sigmoid)
    state, batch = SimpleNamespace(target_critics=peaks, origin=jnp.zeros(1)), BATCH
    if not sigmoid:
        assert qt_opt.critic_loss(critics, state, batch, KEY, config)[0] == approx(td_error(-2), 1e-3)
        return
    targets, logits = np.array([0.5 / (1 + math.exp(2)), 1]), np.array([[1.5, 1.5], [2.5, 3.5]])
    expected = (np.log1p(np.exp(logits)) - targets * logits).sum(0).mean()
    batch = batch._replace(rewards=jnp.array([0.0, 1]))
    assert qt_opt.critic_loss(critics, state, batch, KEY, config)[0] == approx(expected, 1e-3)


@jax.jit
def nearest(goals):
    def score(points):
        return -jnp.square(points - goals).sum(-1)

    return cem.maximise(score, jnp.zeros_like(goals), jnp.ones(()), KEY, rounds=6, samples=128, elites=16)


@given(st.lists(st.floats(-2, 2, width=32, allow_subnormal=False), min_size=6, max_size=6))
def test_the_cross_entropy_method_finds_each_rows_peak_within_bounds(numbers):
    goals = np.reshape(numbers, (3, 2)).astype(np.float32)
    np.testing.assert_allclose(nearest(goals), goals.clip(-1, 1), atol=0.1)
    np.testing.assert_allclose(nearest(goals[::-1]), nearest(goals)[::-1], atol=1e-6)
