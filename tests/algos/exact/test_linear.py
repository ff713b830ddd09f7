import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

import offrl
from offrl.algos.exact import linear, lspi, planning
from offrl.algos.exact.model import Model
from offrl.envs import tasks
from offrl.envs.tabular import TabularMDP
from tests.algos.exact.test_solvers import GOOD, START, delayed_reward_log, solved
from tests.envs.test_tabular import mdps


@given(mdps)
def test_both_methods_are_exact_with_one_hot_features(mdp):
    actions = np.arange(mdp.states) % mdp.actions
    for method in (linear.least_squares_fixed_point, linear.bellman_residual):
        weights = method(Model.of_mdp(mdp), np.eye(mdp.rewards.size), actions)
        np.testing.assert_allclose(weights, mdp.q_values(actions).ravel(), atol=1e-8)


def test_the_methods_differ_by_hand():
    """φ = (1, 2) and φ - γφ' = (0.5, 2)."""
    model = Model.of_mdp(TabularMDP([[[0, 1]], [[0, 0]]], [[1], [3]], [1, 0], 0.25))
    arguments = model, np.array([[1.0], [2.0]]), np.zeros(2, int)
    assert linear.least_squares_fixed_point(*arguments) == pytest.approx([(1 + 6) / (0.5 + 4)])
    assert linear.bellman_residual(*arguments) == pytest.approx([(0.5 + 6) / (0.25 + 4)])


def test_the_weights_solve_the_sample_form_of_lstdq():
    table = np.random.default_rng(0).normal(size=(5, 2, 3))
    data = tasks.random_mdp(5, 2, ending=0.2).sample(episodes=30, max_steps=4)
    policy = solved("lspi", data, feature_table=table, discount=0.5, ridge=0.1)
    features = table[data.observations.astype(int), data.actions]
    following = table[data.next_observations.astype(int), policy.act(data.next_observations)] * ~data.terminals[:, None]
    matrix = features.T @ (features - 0.5 * following) + 0.1 * np.eye(3)
    np.testing.assert_allclose(policy.params["weights"], np.linalg.solve(matrix, features.T @ data.rewards), rtol=1e-6)


@pytest.mark.parametrize(
    ("states", "rewarded", "config", "expected"),
    [
        (4, (1, 2), {"features": "polynomial"}, "RRLL"),
        (4, (1, 2), {"features": "one_hot", "evaluation": "residual"}, "RRLL"),
        (20, (0, 19), {"features": "polynomial", "degree": 4}, "L" * 10 + "R" * 10),
        (
            50,
            (9, 40),
            {"features": "radial", "centres": 10, "width": 0.8},
            "R" * 9 + "?" + "L" * 15 + "R" * 15 + "?" + "L" * 9,
        ),
    ],
)
def test_lspi_finds_the_published_chain_walk_policies(states, rewarded, config, expected):
    mdp = tasks.chain_walk(states, rewarded)
    policy = solved("lspi", mdp.sample(episodes=200_000, max_steps=1), discount=0.9, **config)
    for actions in (policy.act(np.arange(states)), planning.value_iteration(mdp).policy.argmax(1)):
        assert "".join("?" if mark == "?" else "LR"[a] for mark, a in zip(expected, actions, strict=True)) == expected


def test_user_features_train_and_load(tmp_path):
    algo = lspi.with_features(lambda observations: jnp.abs(observations[:, :1] - jnp.array([0.1, 0.3, 0.7])) < 0.01)
    solved(algo, delayed_reward_log()).save(tmp_path)
    np.testing.assert_allclose(offrl.load_policy(tmp_path, algo=algo).q_values(START), [1, 2.97], atol=1e-4)


@pytest.mark.parametrize("config", [{"features": kind} for kind in ("observations", "polynomial", "radial")])
def test_features_of_vectors(config):
    assert solved("lspi", delayed_reward_log(), **config).act([START, GOOD]).tolist() == ["wait", "grab"]


def test_default_features_generalise_where_observations_do_not_repeat():
    places, actions = np.linspace(-1, 1, 200), np.arange(200) % 2
    policy = solved("lspi", offrl.Dataset.from_arrays(places, actions, actions * places**2, np.ones(200)))
    np.testing.assert_allclose(policy.q_values(2.0), [0, 4], atol=1e-4)


def test_an_unfinished_iteration_warns():
    with pytest.warns(offrl.OffrlWarning, match="still changing"):
        solved("lspi", tasks.long_chain(4).sample(episodes=300), iterations=1)


@pytest.mark.parametrize(
    ("algo", "config", "message"),
    [
        ("lspi", {"features": "polynomial", "degree": 5000}, "10,002 features"),
        ("lspi", {"feature_table": np.ones((4, 3, 1))}, r"shape \(states, 2, k\)"),
        ("lspi", {"feature_table": np.ones((3, 2, 1))}, "from 0 to 2"),
        (lspi.with_features(lambda observations: observations[:, 0]), {}, "shape"),
    ],
)
def test_unfit_features_are_refused(algo, config, message):
    with pytest.raises(offrl.OffrlError, match=message):
        solved(algo, tasks.chain_walk().sample(episodes=2), **config)
