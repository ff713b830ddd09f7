"""Deep methods against exact values, on a fully covered task where acting on the immediate reward does badly."""

import numpy as np
import pytest

import offrl
from offrl.algos.exact.planning import soft_value_iteration, value_iteration
from offrl.envs import tasks
from offrl.envs.tabular import TabularMDP

pytestmark = pytest.mark.slow


def slippery_chain():
    """Going on works nine times in ten, and otherwise stays put."""
    chain = tasks.long_chain(4, quit_reward=0.3, discount=0.9)
    transitions = chain.transitions.copy()
    transitions[:-1, 1] = 0.9 * transitions[:-1, 1] + 0.1 * np.eye(4)[:-1]
    return TabularMDP(transitions, chain.rewards, np.full(4, 0.25), 0.9)


MDP = slippery_chain()
DATA, BEST, STATES = MDP.sample(episodes=20_000), value_iteration(MDP), np.arange(4)
SETTINGS = {"hidden_sizes": (32,), "batch_size": 256, "discount": 0.9, "learning_rate": 1e-3}


def learn(algo, data=DATA, steps=3000, env=None, **settings):
    run = offrl.train(algo, data, steps, config=SETTINGS | settings, env=env, eval_every=steps, progress=False)
    return run.policies[0], run


def test_acting_on_the_immediate_reward_does_badly():
    assert MDP.policy_value(MDP.rewards.argmax(1)) < 0.6 * MDP.policy_value(BEST.policy)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("dqn", {"double_q": False}),
        ("c51", {}),
        ("qr_dqn", {"quantiles": 8}),
        ("ensemble_dqn", {"heads": 3, "separate_networks": True}),
        ("rem", {"heads": 8}),
        ("bcq", {}),
        ("cql", {"penalty_weight": 0.01}),
    ],
)
def test_values_approach_the_optimal_ones(algo, settings):
    policy, _ = learn(algo, **settings)
    np.testing.assert_allclose(policy.q_values(STATES), BEST.q_values, atol=0.03)


def test_sarsa_learns_the_behaviours_values():
    np.testing.assert_allclose(learn("sarsa", n_step=2)[0].q_values(STATES), MDP.q_values(), atol=0.03)


def test_online_dqn_needs_no_log_and_its_replay_is_one(tmp_path):
    policy, run = learn("online_dqn", None, env=MDP.env, epsilon_steps=1000, final_epsilon=0.5)
    np.testing.assert_allclose(policy.q_values(STATES), BEST.q_values, atol=0.03)
    run.replays[0].save(tmp_path / "replay")
    replay = offrl.load(tmp_path / "replay")
    assert replay.steps == 3000 + 1000
    assert (set(replay.propensities[:900]), set(replay.propensities[-900:])) == ({0.5}, {0.25, 0.75})


def test_advantage_learning_keeps_the_values_and_widens_the_gaps():
    gaps = BEST.values[:, None] - BEST.q_values
    policy, _ = learn("dqn", operator="advantage", gap_weight=0.5)
    np.testing.assert_allclose(policy.q_values(STATES), BEST.values[:, None] - gaps / (1 - 0.5), atol=0.04)


def test_tightening_carries_the_reward_back_before_the_first_target_copy():
    chain = tasks.long_chain(8, discount=0.9)
    data, exact = chain.sample(np.tile([0.2, 0.8], (8, 1)), episodes=500), value_iteration(chain).q_values
    early, _ = learn("dqn", data, 1000, tightening_steps=2, target_period=10_000)
    assert (early.act(np.arange(8)) == 1).all()
    np.testing.assert_allclose(learn("dqn", data, tightening_steps=2)[0].q_values(np.arange(8)), exact, atol=0.03)


@pytest.mark.parametrize(("algo", "fresh_share"), [("pcl", 0), ("unified_pcl", 0), ("pcl", 1)])
def test_pcl_recovers_the_soft_optimal_policy_of_the_tree(algo, fresh_share):
    tree = tasks.reward_tree(3)
    settings = {"discount": 1, "temperature": 1, "reward_scaling": "none", "path_steps": 2, "fresh_share": fresh_share}
    policy, _ = learn(algo, None if fresh_share else tree.sample(episodes=500), env=tree.env, **settings)
    np.testing.assert_allclose(
        tree.policy_table(policy.with_mode("sample")), soft_value_iteration(tree).policy, atol=0.02
    )


def test_a_masked_action_is_left_out_of_backups_and_acting():
    # From state 0 to state 1, whose actions pay (9, 2, 1); on that way the first is not allowed.
    data = offrl.Dataset.from_arrays(
        observations=[0, 1, 0, 1, 1],
        actions=[0, 1, 0, 2, 0],
        rewards=[0, 2, 0, 1, 9],
        terminals=[0, 1, 0, 1, 1],
        action_masks=[[1, 0, 0], [0, 1, 1], [1, 0, 0], [0, 1, 1], [1, 1, 1]],
        observation_categories=2,
    )
    policy, _ = learn("dqn", data)
    np.testing.assert_allclose([*policy.q_values(1), policy.q_values(0)[0]], [9, 2, 1, 0.9 * 2], atol=0.03)
    assert (policy.act(1, mask=[1, 1, 1]), policy.act(1, mask=[0, 1, 1])) == (0, 1)
