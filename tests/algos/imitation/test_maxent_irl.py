"""Maximum causal entropy IRL against exact values."""

import json
import math

import gymnasium
import jax
import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import offrl
from offrl import OffrlError
from offrl.algos.exact.model import Model
from offrl.algos.imitation import maxent_irl
from offrl.envs.known import mdp_of
from offrl.envs.tabular import TabularMDP
from offrl.envs.tasks import random_mdp


def plan(mdp, horizon, rewards=None):
    with jax.enable_x64(True):
        found = maxent_irl.soft_plan(Model.of_mdp(mdp), mdp.rewards if rewards is None else rewards, horizon)
        return np.asarray(found.values), np.exp(np.asarray(found.log_policy))


def visits(mdp, policies):
    """The chance of each state and action at each step."""
    states, found = mdp.initial, []
    for policy in policies:
        found.append(states[:, None] * policy)
        states = np.einsum("sa,sat->t", found[-1], mdp.transitions)
    return np.array(found)


def occupancy(mdp, policies):
    return np.einsum("t,tsa->sa", mdp.discount ** np.arange(len(policies)), visits(mdp, policies))


@pytest.mark.parametrize(("discount", "reward_model"), [(1.0, "linear"), (0.9, "linear"), (0.9, "neural")])
def test_the_golden_task_is_planned_and_its_expert_recovered(public_data, discount, reward_model):
    golden = json.loads((public_data / "golden/imitation_mce.json").read_text())
    rewards = np.array(golden["reward"])[:, None].repeat(3, 1)
    mdp, expected = (
        TabularMDP(golden["transition"], rewards, golden["initial"], discount),
        golden["derived_not_upstream"],
    )
    values, expert = plan(mdp, golden["horizon"])
    np.testing.assert_allclose(values[0], expected[str(discount)]["V0"], atol=1e-9)
    np.testing.assert_allclose(expert[0], expected[str(discount)]["pi0"], atol=1e-9)

    config = maxent_irl.Config(reward_model=reward_model, state_only=True, weight_decay=0.0)
    params = maxent_irl.fit(Model.of_mdp(mdp), np.array(golden["features"], float), visits(mdp, expert), config)
    for policies, tolerance in ((expert, 1e-9), (np.exp(params["log_policy"]), 1e-3)):
        # The file also counts the state after the last action.
        states = occupancy(mdp, [*policies, policies[0]]).sum(1)
        np.testing.assert_allclose(states, expected[str(discount)]["occupancy"], atol=tolerance, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_the_gradient_is_the_difference_of_feature_counts(seed):
    mdp, guess = random_mdp(5, ending=0.1, seed=seed), np.random.default_rng(seed).normal(size=(5, 3))
    expert = plan(mdp, 6)[1]
    with jax.enable_x64(True):
        gradient = jax.grad(maxent_irl.demonstration_loss)(guess, Model.of_mdp(mdp), visits(mdp, expert))
    np.testing.assert_allclose(gradient, occupancy(mdp, plan(mdp, 6, guess)[1]) - occupancy(mdp, expert), atol=1e-10)


def test_three_counted_steps():
    mdp = random_mdp(discount=0.5)
    assert occupancy(mdp, plan(mdp, 3)[1]).sum() == approx(1.75)
    # Under no reward each of a log's steps costs log 3, weighed as the exact ones are.
    data, counts = mdp.sample(episodes=10, max_steps=3), np.zeros((3, 10, 3))
    np.add.at(counts, (np.tile(range(3), 10), data.observations.astype(int).ravel(), data.actions), 0.1)
    assert maxent_irl.demonstration_loss(np.zeros((10, 3)), Model.of_mdp(mdp), counts) == approx(1.75 * math.log(3))


def test_a_fair_gamble_is_taken_half_the_time():
    transitions = np.zeros((4, 2, 4))
    transitions[0] = [[0, 1, 0, 0], [0, 0, 0.5, 0.5]]
    mdp = TabularMDP(transitions, np.outer([0, 0, 2, -2], [1, 1]), np.eye(4)[0], 1.0)
    assert plan(mdp, 2)[1][0, 0, 1] == approx(0.5)


def test_a_choice_shown_three_to_one_is_worth_log_three_and_the_reward_is_saved(tmp_path):
    data = offrl.Dataset.from_arrays(np.zeros(4), ["a", "a", "a", "b"], terminals=np.ones(4))
    run = offrl.train("maxent_irl", data, config={"weight_decay": 0.0}, workdir=tmp_path, progress=False)
    for reward in (run.rewards[0], offrl.load_reward(tmp_path / "rewards/0"), offrl.load_run(tmp_path).rewards[0]):
        assert reward(0, "a") - reward(0, "b") == approx(math.log(3), abs=1e-5)
    assert run.policies[0].log_prob(0, "a") == approx(math.log(0.75), abs=1e-5)


def test_another_method_crosses_the_lake_on_the_learned_reward():
    def lake():
        return gymnasium.make("FrozenLake-v1", is_slippery=False)

    mdp = mdp_of(lake())
    expert = np.array([1, 0, 0, 0, 1, 0, 0, 0, 2, 2, 1, 0, 0, 0, 2, 0])
    assert mdp.policy_value(expert, 100) == approx(0.99**5)
    run = offrl.train("maxent_irl", mdp.sample(expert, 5), env=lake, episodes=1, progress=False)
    assert run.returns == [1]
    wandering = run.rewards[0].relabel(mdp.sample(episodes=2000))
    assert offrl.train("certainty_equivalent", wandering, env=lake, episodes=1, progress=False).returns == [1]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"feature_table": [[1], [2, 3]]}, "shape \\(states, k\\)"),
        ({"feature_table": [[1]]}, "does not fit"),
        ({"horizon": 10**7}, "lower horizon"),
        ({"max_states": 3}, "raise max_states"),
    ],
)
def test_bad_settings_are_refused(config, message):
    mdp = random_mdp()
    with pytest.raises(OffrlError, match=message):
        offrl.train("maxent_irl", mdp.sample(episodes=2), config=config, env=mdp.env, progress=False)
