"""Penalties, rollouts and plans against hand arithmetic."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offrl
from offrl import nets
from offrl.algos.interface import Inputs
from offrl.algos.model_based import mobile, model, mopo, mpc
from offrl.algos.model_based.model import Affine
from offrl.data import Batch
from tests.algos.model_based.models import SPEC, constant_model, drift_log, drift_model

KEY = jax.random.key(0)


def at_zero(rows):
    return Batch(jnp.zeros((rows, 1)), jnp.zeros((rows, 1)), jnp.zeros(rows), jnp.zeros((rows, 1)), jnp.zeros(rows))


def roll_out(ensemble, rows=1, members=None, **settings):
    def idle(carry, observations, masks, key):
        return jnp.zeros_like(observations), carry

    config = mopo.Config(**settings)
    return jax.jit(lambda ensemble: mopo.roll_out(ensemble, at_zero(rows), idle, (), KEY, config, members))(ensemble)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, -1), ({"penalty_cap": 0.25}, 0.5), ({"uncertainty": "disagreement"}, -3), ({"penalty": 0.0}, 1)],
)
def test_the_penalty(settings, expected):
    # The wider member is no elite, and still counts.
    ensemble = constant_model([1, 1], [0, 4], [(0.3, 0.4), (0.6, 0.8)])._replace(elites=jnp.array([0]))
    config = mopo.Config(**{"penalty": 2.0} | settings)
    means, _, uncertainties = ensemble.forecast(*at_zero(1)[:2], None, config.uncertainty)
    np.testing.assert_allclose(mopo.penalised(ensemble, means[:, 0], uncertainties, config), expected, atol=1e-4)


@pytest.mark.parametrize(
    "ending", [{"alive_high": jnp.array([2.0])}, {"rule": jax.tree_util.Partial(lambda x: x[:, 0] >= 2)}]
)
def test_a_rollout_stops_where_the_task_ends(ending):
    steps = roll_out(constant_model([1], [1])._replace(**ending), horizon=5)
    assert steps.valid[:, 0].tolist() == [True, True, False, False, False]
    assert steps.terminals[:2, 0].tolist() == [0, 1]
    assert steps.next_observations[:2].ravel().tolist() == [1, 2]


def test_leaving_the_range_ends_a_rollout_and_does_not_pay():
    steps = roll_out(constant_model([3], [4]), discount=0.9, clip_rewards=True)
    assert steps.valid[:, 0].tolist() == [True, True, True, False, False]
    np.testing.assert_allclose(steps.next_observations[:3].ravel(), [4, 8, 10])
    np.testing.assert_allclose(steps.rewards[:3, 0], [1, 1, -10], rtol=1e-5)


def test_a_member_is_kept_if_given_and_otherwise_a_fresh_elite_takes_each_step():
    ensemble = constant_model([0, 1, 2], [0, 0, 0])._replace(elites=jnp.array([0, 2]))
    np.testing.assert_allclose(roll_out(ensemble, 2, jnp.array([2, 0])).rewards, [[2, 0]] * 5, atol=1e-6)
    fresh = np.asarray(roll_out(ensemble, 200).rewards).round()
    assert set(fresh.ravel()) == {0, 2}
    assert 0.4 < (fresh[1:] != fresh[:-1]).mean() < 0.6


def test_chunks_change_nothing():
    ensemble, rows = constant_model(np.arange(100), np.arange(100)), 700
    assert rows * 100 > 2 * model.CHUNK
    places, members = jnp.arange(rows, dtype=float)[:, None], jnp.arange(rows) % 100
    means = jax.jit(ensemble.forecast)(places, 0 * places, members).means
    np.testing.assert_allclose(means, np.column_stack([members, places[:, 0] + members]))


@jax.jit
def before_and_after(observations, actions, rewards):
    ensemble, place, action = constant_model([1], [2], [(0.3, 0.4)]), jnp.array([[0.5]]), jnp.array([[-0.2]])
    ensemble.members["mlp"]["layer_0"]["kernel"] += jnp.array([[1.0, -2], [3, 1]])
    ensemble.members["output"]["kernel"] += 0.5
    changed = ensemble.in_units(observations, actions, rewards)
    return ensemble.predict(place, action), changed.predict(observations(place), actions(action))


@given(*[st.builds(Affine, st.floats(0.1, 10), st.floats(-5, 5))] * 3)
def test_a_change_of_units_changes_only_the_units(observations, actions, rewards):
    (means, deviations), (new_means, new_deviations) = before_and_after(observations, actions, rewards)
    gains, shifts = np.array([rewards, observations]).T
    np.testing.assert_allclose(new_means, means * gains + shifts, atol=1e-3)
    np.testing.assert_allclose(new_deviations, deviations * gains, rtol=1e-3)


def test_mobile_charges_for_disagreement_about_values():
    config = mobile.Config(hidden_sizes=(1,), discount=0.5, critic_layer_norm=False)
    state = jax.jit(lambda: mobile.init(KEY, SPEC, config))()
    # Q(s, a) = 3 s for s > 0, so the elites' backups are 1 + 0.5 * 3 * 1 and 2 + 0.5 * 3 * 3.
    critics = jax.tree.map(jnp.zeros_like, state.target_critics)
    critics.params["member"]["torso"]["mlp"]["layer_0"]["kernel"] += jnp.array([[1.0], [0]])
    critics.params["member"]["output"]["kernel"] += 3
    ensemble = constant_model([1, 9, 2], [1, 9, 3])._replace(elites=jnp.array([0, 2]))
    state, batch = (
        state.replace(target_critics=critics, model=ensemble),
        at_zero(2)._replace(terminals=jnp.array([0.0, 1])),
    )
    np.testing.assert_allclose(jax.jit(mobile.inconsistency)(state, batch, KEY, config), [2, 0.5], rtol=1e-5)


def test_a_plan_is_discounted_penalised_and_cut_at_an_ending():
    config = mpc.Config(hidden_sizes=(2,), horizon=4, discount=0.5, penalty=1.0)
    ensemble = constant_model([1, 1], [1, 1], [(0.15, 0.2)] * 2)._replace(alive_high=jnp.array([2.0]))
    params = jax.jit(lambda: nets.actor(KEY, SPEC, config))(), ensemble
    values = jax.jit(mpc.plan_values)(params, Inputs(jnp.array([[0.0], [-9]])), jnp.zeros((2, 4, 1)), config)
    np.testing.assert_allclose(values, [0.75 * 1.5, 0.75 * 1.875], rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "value"),
    [
        ({}, (4 - 0.5) + 0.5 * (2 - 0.5)),
        ({"planning_members": 9}, 1.5 * (3 - 0.5)),
        ({"planning_members": 0}, 1.5 * (3 - 5)),
        ({"uncertainty": "disagreement"}, 1.5 * (3 - 1)),
    ],
)
def test_the_elites_take_turns_in_a_plan(settings, value):
    config = mpc.Config(hidden_sizes=(2,), horizon=2, discount=0.5, penalty=1.0, clip_rewards=False, **settings)
    ensemble = constant_model([2, 100, 4], [0, 0, 0], [(0.3, 0.4), (3, 4), (0.3, 0.4)])
    params = jax.jit(lambda: nets.actor(KEY, SPEC, config))(), ensemble._replace(elites=jnp.array([2, 0]))
    values = jax.jit(mpc.plan_values)(params, Inputs(jnp.zeros((1, 1))), jnp.zeros((1, 2, 1)), config)
    assert values[0] == pytest.approx(value, 1e-4)


def test_a_lone_elite_disagrees_with_the_other_members():
    config = mpc.Config(hidden_sizes=(2,), horizon=1, penalty=1.0, clip_rewards=False, uncertainty="disagreement")
    params = (
        jax.jit(lambda: nets.actor(KEY, SPEC, config))(),
        constant_model([2, 8], [0, 0])._replace(elites=jnp.array([0])),
    )
    values = jax.jit(mpc.plan_values)(params, Inputs(jnp.zeros((1, 1))), jnp.zeros((1, 1, 1)), config)
    assert values[0] == pytest.approx(2 - 3, 1e-4)


def test_a_planner_that_an_earlier_release_saved_still_asks_all_members(tmp_path):
    settings = {"hidden_sizes": (8,), "horizon": 2, "planning_members": 0}
    policy = offrl.train("mpc", drift_log(), 8, config=settings, dynamics=drift_model(), progress=False).policies[0]
    policy.save(tmp_path)
    (path,) = tmp_path.glob("*.json")
    text, removed = re.subn(r'"planning_members": 0,', "", path.read_text())
    path.write_text(text)
    observations = drift_log().observations[:9]
    assert removed == 1
    np.testing.assert_array_equal(offrl.load_policy(tmp_path).act(observations), policy.act(observations))


def test_mppi_finds_each_rows_peak():
    peaks, config = jnp.array([[0.5, -0.3], [-0.8, 0.1]]), mpc.Config(candidates=200, search_rounds=4)
    found = mpc.mppi(lambda points: -jnp.square(points - peaks).sum(-1), jnp.zeros((2, 2)), KEY, config)
    np.testing.assert_allclose(found, peaks, atol=0.06)
