import numpy as np
import pytest

import offrl
from offrl.algos.exact import planning
from offrl.envs import tasks

SOLVERS = ["certainty_equivalent", "spibb", "lspi", "pcvi", "pcql"]
START, GOOD, BAD = [0.1, -3.0], [0.7, 2.5], [0.3, 1e3]


def solved(algo, data, **config):
    return offrl.train(algo, data, config=config, progress=False).policies[0]


def one_state_log(actions, rewards, **options):
    return offrl.Dataset.from_arrays(np.zeros((len(actions), 1)), actions, rewards, np.ones(len(actions)), **options)


def delayed_reward_log():
    episodes = [(first, second) for first in ("grab", "wait") for second in ("grab", "wait")] * 20
    return offrl.Dataset.from_arrays(
        observations=[state for first, _ in episodes for state in (START, GOOD if first == "wait" else BAD)],
        actions=np.ravel(episodes),
        rewards=np.ravel([(first == "grab", 3 * (first == "wait" and second == "grab")) for first, second in episodes]),
        terminals=[False, True] * len(episodes),
    )


@pytest.mark.parametrize("name", SOLVERS)
def test_defaults_wait_for_the_larger_reward_and_survive_saving(name, tmp_path):
    offrl.train(name, delayed_reward_log(), workdir=tmp_path, progress=False)
    for policy in (offrl.load_policy(tmp_path / "policies" / "0"), offrl.load_run(tmp_path).policies[0]):
        assert policy.act([START, GOOD]).tolist() == ["wait", "grab"]
    assert policy.decide(START, mask=[True, False], sample=True) == ("grab", 1)


@pytest.mark.parametrize("name", SOLVERS)
def test_masks_hold_in_backups(name):
    """State 1 offers (9, 2, 1), but arriving by action 0 rules out the 9. Leaving by action 1 pays 5."""
    everything, limited = [True] * 3, [False, True, True]
    steps = [(1, action, reward, True, everything) for action, reward in enumerate([9, 2, 1])]
    steps += [(0, 0, 0, False, everything), (1, 1, 2, True, limited), (0, 1, 5, True, everything)]
    *columns, masks = map(np.array, zip(*steps * 10, strict=True))
    policy = solved(name, offrl.Dataset.from_arrays(*columns, action_masks=masks), discount=0.9)
    assert policy.act([0, 1], mask=everything).tolist() == [1, 0]
    assert policy.act(1, mask=limited) != 0
    if name in ("pcvi", "pcql"):
        assert policy.params["value"] == pytest.approx(0.6 * 9 + 0.4 * 5)
    else:
        assert policy.q_values(0)[0] == pytest.approx(0.9 * 2, abs=1e-4)
        assert policy.act(1, mask=limited) == 1


@pytest.mark.parametrize("name", ["certainty_equivalent", "spibb", "pcvi", "pcql"])
def test_too_many_states_are_refused(name):
    data = offrl.Dataset.from_arrays(np.arange(10_002.0), np.arange(10_002) % 2, np.zeros(10_002))
    with pytest.raises(offrl.OffrlError, match="10,002 distinct observations and max_states"):
        solved(name, data)


@pytest.mark.parametrize("name", ["certainty_equivalent", "spibb", "pcvi", "pcql"])
def test_untried_actions_are_not_preferred_to_costly_ones(name):
    data = one_state_log(["b"] * 10 + ["c"] * 20, [-1] * 10 + [-2] * 20, action_labels=["a", "b", "c"])
    policy = solved(name, data, observation_scaling="standard")
    assert policy.act([0]) == "b"
    assert policy.act([0], mask=[True, False, False]) == "a"
    assert policy.act([0.5]) == ("a" if name in ("pcvi", "pcql") else "c")


def test_certainty_equivalent_approaches_the_true_values_through_timeouts():
    mdp = tasks.random_mdp(6, 2)
    policy = solved("certainty_equivalent", mdp.sample(episodes=20_000, max_steps=3), discount=0.9)
    np.testing.assert_allclose(policy.q_values(np.arange(6)), planning.value_iteration(mdp).q_values, atol=0.03)


def test_spibb_moves_only_the_supported_probability():
    data = one_state_log([0] * 2 + [1] * 12 + [2] * 6, [9] * 2 + [0] * 12 + [1] * 6)
    run = offrl.train("spibb", data, sweep={"min_count": [0, 5, 100]}, progress=False)
    found = [np.exp(policy.log_prob(np.zeros((3, 1)), [0, 1, 2])) for policy in run.policies]
    np.testing.assert_allclose(found, [[1, 0, 0], [0.1, 0, 0.9], [0.1, 0.6, 0.3]], atol=1e-6)


def test_spibb_improves_on_the_behaviour():
    mdp = tasks.random_mdp(8, 3)
    policy = solved("spibb", mdp.sample(episodes=5), discount=0.9).with_mode("sample")
    assert mdp.policy_value(policy) > mdp.policy_value() + 1
