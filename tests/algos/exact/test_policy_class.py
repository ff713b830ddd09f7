import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import offrl
from offrl.algos.exact import pcql, pcvi, planning
from offrl.algos.exact.q_learning import linear_q_learning
from offrl.envs import tasks
from tests.algos.exact.test_solvers import solved

MDP, FEATURES = tasks.delusion(), tasks.delusion_features()


def greedy_value(mdp, features, weights):
    return mdp.policy_value((features @ weights).argmax(1))


def brute_force(mdp, features):
    """In two dimensions, tries one θ between each two neighbouring directions at which some actions tie."""
    leads = (features[:, :, None] - features[:, None]).reshape(-1, 2)
    ties = np.unique(np.arctan2(leads[:, 0], -leads[:, 1]))
    angles = (ties + np.append(ties[1:], ties[0] + 2 * np.pi)) / 2
    return max(greedy_value(mdp, features, [np.cos(angle), np.sin(angle)]) for angle in angles)


def random_task(seed, actions):
    mdp = tasks.random_mdp(3, actions, branching=2, ending=0.3, discount=0.6, seed=seed)
    return mdp, np.random.default_rng(seed).normal(size=(3, actions, 2))


@pytest.mark.parametrize(
    ("replay", "fixed_point", "value"), [("none", [-0.2352, 0.2791], 0.3), ("balanced", [-0.6494, 0.1825], 0.5)]
)
def test_where_linear_q_learning_settles(replay, fixed_point, value):
    weights = linear_q_learning(MDP, FEATURES, replay=replay, steps=2500, runs=30).mean(0)
    np.testing.assert_allclose(weights, fixed_point, atol=0.02)
    assert greedy_value(MDP, FEATURES, weights) == pytest.approx(value)


def test_pcvi_leaves_four_cells_on_the_delusion_task():
    solution = pcvi.plan(MDP, FEATURES)
    np.testing.assert_allclose(solution.cell_values, [0.5, 0.3, 0, 0])
    assert (FEATURES @ solution.weights).argmax(1).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(("name", "value"), [("lspi", 0.3), ("pcvi", 0.5), ("pcql", 0.5)])
def test_only_policy_class_methods_escape_delusion_on_a_log(name, value, tmp_path):
    solved(name, MDP.sample(episodes=4000), feature_table=FEATURES, discount=1).save(tmp_path)
    assert MDP.policy_value(offrl.load_policy(tmp_path)) == pytest.approx(value)


@settings(max_examples=12)
@given(st.integers(0, 1000), st.integers(2, 3))
def test_pcvi_agrees_with_brute_force(seed, actions):
    mdp, features = random_task(seed, actions)
    solution = pcvi.plan(mdp, features)
    assert solution.value == pytest.approx(brute_force(mdp, features))
    assert solution.value == pytest.approx(greedy_value(mdp, features, solution.weights))


@pytest.mark.parametrize("seed", range(3))
def test_pcql_agrees_with_brute_force(seed):
    mdp, features = random_task(seed, 2)
    solution, best = pcql.simulate(mdp, features, updates=6000), brute_force(mdp, features)
    assert solution.value == pytest.approx(best, abs=0.05)
    assert greedy_value(mdp, features, solution.weights) == pytest.approx(best, abs=0.02)


def test_one_hot_features_give_the_optimum():
    mdp = tasks.random_mdp(4, 2, discount=0.5)
    solution = pcvi.plan(mdp, np.eye(8).reshape(4, 2, 8))
    assert len(solution.cell_values) == 2**4
    assert solution.value == pytest.approx(mdp.initial @ planning.value_iteration(mdp).values)


def test_equal_features_leave_only_the_first_action():
    assert pcvi.plan(MDP, np.ones((4, 2, 1))).cell_values.tolist() == [0.3]


@pytest.mark.parametrize("method", [pcvi.plan, pcql.simulate])
def test_too_many_cells_are_refused(method):
    with pytest.raises(offrl.OffrlError, match="max_cells = 100 "):
        method(tasks.random_mdp(10, 2), np.eye(20).reshape(10, 2, 20), max_cells=100)
