import dataclasses

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

import offrl
from offrl.algos.exact import operators, planning
from offrl.envs import tasks
from offrl.envs.tabular import TabularMDP

mdps = st.builds(
    tasks.random_mdp,
    states=st.integers(1, 6),
    actions=st.integers(1, 3),
    ending=st.sampled_from([0, 0.3]),
    discount=st.floats(0, 0.8),
    seed=st.integers(0, 1000),
)
TWO_STATES = {"transitions": [[[0, 1]], [[0, 0.5]]], "rewards": [[1], [3]], "initial": [1, 0], "discount": 0.5}


def test_values_and_occupancy_by_hand():
    mdp = TabularMDP(**TWO_STATES)
    np.testing.assert_allclose(mdp.q_values(), [[3], [4]])
    np.testing.assert_allclose(mdp.occupancy(), [[1], [2 / 3]])
    assert [mdp.policy_value(steps=steps) for steps in (1, 2, 3, None)] == pytest.approx([1, 2.5, 2.875, 3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transitions": [[[0.6, 0.6]], [[0, 1]]]}, "at most 1"),
        ({"transitions": [[[-1, 1]], [[0, 1]]]}, "probabilities"),
        ({"transitions": np.eye(2)}, r"\(2, 1, 2\)"),
        ({"initial": [0.5, 0]}, "initial"),
        ({"rewards": [[np.nan], [0]]}, "finite"),
        ({"rewards": [[1], [1, 2]]}, "rectangular"),
        ({"discount": 1.5}, "discount"),
        ({"horizon": 0}, "horizon"),
    ],
)
def test_bad_arrays_are_refused(change, message):
    with pytest.raises(offrl.OffrlError, match=message):
        TabularMDP(**TWO_STATES | change)


def test_endless_undiscounted_values_are_refused():
    mdp = tasks.chain_walk(discount=1)
    with pytest.raises(offrl.OffrlError, match="never terminates"):
        mdp.policy_value()
    with pytest.raises(offrl.OffrlError, match="lower the discount"):
        planning.fixed_point(lambda q_values: operators.bellman(mdp, q_values), mdp.rewards, limit=50)


def test_samples_follow_the_policy_and_the_model():
    mdp = tasks.random_mdp(4, 2, ending=0.3, discount=1)
    policy = np.array([[0.2, 0.8], [1, 0], [0.5, 0.5], [0, 1]])
    data = mdp.sample(policy, episodes=20_000, max_steps=3)
    visits = np.zeros((4, 2))
    np.add.at(visits, (data.observations.astype(int), data.actions), 1 / data.episodes)
    np.testing.assert_allclose(visits, mdp.occupancy(policy, steps=3), atol=0.02)
    np.testing.assert_allclose(data.propensities, policy[data.observations.astype(int), data.actions])
    assert data.episodes == 20_000
    assert data.timeouts.sum() / data.episodes == pytest.approx(0.7**3, abs=0.02)
    assert data.has_successor.all()
    assert data.hash == mdp.sample(policy, episodes=20_000, max_steps=3).hash


def test_the_environment_agrees_with_the_exact_value():
    mdp = dataclasses.replace(tasks.chain_walk(), horizon=5)
    check_env(mdp.env(), skip_render_check=True)
    policy = offrl.train("certainty_equivalent", mdp.sample(episodes=200), progress=False).policies[0]
    noisy = policy.with_mode("epsilon", 0.5)
    np.testing.assert_allclose(mdp.policy_table(noisy)[:, 1], [0.75, 0.75, 0.25, 0.25])
    exact = dataclasses.replace(mdp, discount=1).policy_value(noisy, steps=5)
    assert offrl.evaluate(noisy, mdp.env, episodes=300).mean() == pytest.approx(exact, abs=0.2)


def test_known_optima():
    np.testing.assert_allclose(planning.value_iteration(tasks.chain_walk()).values, [8.1, 9.1, 9.1, 8.1])
    assert planning.value_iteration(tasks.long_chain(10)).values[0] == pytest.approx(0.99**9)
    assert planning.value_iteration(tasks.reward_tree(4)).values[0] == pytest.approx(4)
    assert planning.value_iteration(tasks.u_maze(slip=0)).values[0] == pytest.approx(10 * 0.9**14)
    assert [tasks.delusion().policy_value(actions) for actions in ([1] * 4, [0, 0, 1, 1], [0, 0, 1, 0])] == [
        2,
        0.5,
        0.3,
    ]


@given(mdps)
def test_value_and_policy_iteration_agree(mdp):
    plan = planning.policy_iteration(mdp)
    np.testing.assert_allclose(planning.value_iteration(mdp).q_values, plan.q_values, atol=1e-9)
    assert mdp.policy_value(plan.policy) == pytest.approx(mdp.initial @ plan.values)


@given(mdps, st.floats(0.1, 2))
def test_soft_values_are_reward_plus_entropy(mdp, temperature):
    plan = planning.soft_value_iteration(mdp, temperature)
    with_entropy = dataclasses.replace(mdp, rewards=mdp.rewards - temperature * np.log(plan.policy))
    np.testing.assert_allclose(with_entropy.values(plan.policy), plan.values, atol=1e-9)


@given(mdps, st.floats(0.05, 0.95))
def test_expectile_values_balance_their_errors(mdp, expectile):
    plan = planning.expectile_iteration(mdp, None, expectile)
    errors = plan.q_values - plan.values[:, None]
    np.testing.assert_allclose((np.abs(expectile - (errors < 0)) * errors).sum(1), 0, atol=1e-9)


OPERATORS = [
    operators.bellman,
    operators.consistent,
    operators.advantage_learning,
    operators.persistent_advantage_learning,
]


@pytest.mark.parametrize(
    ("operator", "value"), list(zip(OPERATORS, [-0.1, -0.1 / 0.55, -0.2, -0.1 / 0.55], strict=True))
)
def test_cake_closed_forms(operator, value):
    np.testing.assert_allclose(operators.iterate(operator, tasks.cake()).q_values[0], [value, 0], atol=1e-9)


def test_jump_stay_closed_forms():
    mdp = tasks.jump_stay(jump_reward=2, stay_reward=0.9)
    np.testing.assert_allclose(operators.iterate(operators.bellman, mdp).q_values, [[2, 0.9 + 0.25 * 2]])
    np.testing.assert_allclose(operators.iterate(operators.consistent, mdp).q_values, [[2, 0.9 / 0.75]])


@given(mdps, st.sampled_from(OPERATORS[1:]))
def test_operators_keep_the_optimum_and_never_shrink_a_gap(mdp, operator):
    optimal, found = planning.value_iteration(mdp), operators.iterate(operator, mdp)
    np.testing.assert_allclose(found.values, optimal.values, atol=1e-8)
    assert (operators.gaps(found.q_values) >= operators.gaps(optimal.q_values) - 1e-8).all()
