"""Multi-step transitions, and draws that favour episodes which were played well."""

import jax
import numpy as np
import pytest

import offrl
from offrl.data.codec import Codec
from offrl.data.return_weights import _leave_one_out, return_weights, skill
from offrl.data.sampling import LOG, sample
from offrl.data.table import Table
from offrl.runtime.devices.layout import Layout
from offrl.runtime.training.feed import Feed
from offrl.runtime.training.train import plan
from tests.helpers import seven_rows, train

EPISODES, LENGTH = 600, 20


def episodes_of(actions, rewards):
    observations = np.random.default_rng(1).normal(size=(actions.size, 2))
    ends = np.tile(np.arange(LENGTH) == LENGTH - 1, len(actions))
    return offrl.Dataset.from_arrays(observations, actions.reshape(-1, 1), rewards.ravel(), ends)


def two_players():
    """Every other episode is played by one who pushes right, which pays."""
    actions = np.random.default_rng(0).normal(np.arange(EPISODES)[:, None] % 2, 0.3, (EPISODES, LENGTH))
    return episodes_of(actions, actions)


def test_n_steps_end_with_their_episode():
    data = offrl.Dataset.from_arrays(**seven_rows())
    table = jax.device_put(Table.from_dataset(data, Codec.fit(data, observation_scaling="none")[0]))
    batch = table.read_n_steps(np.array([0, 1, 3, 4, 5]), "transitions", 3, 0.5)
    # Rows 2 and 6 have no successor, so a sum stops before them. Row 4 terminates.
    np.testing.assert_allclose(batch.rewards, [1 + 0.5 * 2, 2, 4 + 0.5 * 5, 5, 6])
    np.testing.assert_allclose(0.5 * (1 - batch.terminals), [0.25, 0.5, 0, 0, 0.5])
    np.testing.assert_allclose(batch.observations.ravel(), [0, 1, 10, 11, 20])
    np.testing.assert_allclose(batch.next_observations.ravel()[np.array([0, 1, 4])], [2, 2, 21])


def test_left_out_predictions_equal_refitting():
    rng = np.random.default_rng(0)
    features, returns = rng.normal(size=(12, 1)), rng.uniform(-0.1, 0.1, 12)
    returns += features[:, 0]
    others = [np.arange(12) != row for row in range(12)]
    refitted = [np.polyval(np.polyfit(features[kept, 0], returns[kept], 1), features[~kept, 0])[0] for kept in others]
    found = _leave_one_out(features, returns, np.ones(12))
    assert found.share == pytest.approx(1 - np.square(returns - refitted).mean() / returns.var(), abs=1e-3)


def test_skill_is_favoured():
    data = two_players()
    weights = return_weights(data, 20)[data.episode_starts]
    assert skill(data).share > 0.95
    assert weights[1::2].sum() > 0.99 * weights.sum()


def test_a_constant_reward_does_not_favour_episodes_that_were_cut_later():
    rng = np.random.default_rng(0)
    lengths = rng.integers(50, 150, 100)
    actions = rng.normal(size=100).repeat(lengths) + rng.normal(size=lengths.sum())
    arrays = {"observations": rng.normal(size=len(actions)), "actions": actions}
    arrays["timeouts"] = np.isin(np.arange(len(actions)), lengths.cumsum() - 1)
    plain, moved = (offrl.Dataset.from_arrays(**arrays, rewards=actions + constant) for constant in (0, 10))
    assert skill(moved).share > 0.8
    np.testing.assert_allclose(return_weights(moved, 20), return_weights(plain, 20), rtol=1e-3)


def test_luck_is_not_favoured():
    rng = np.random.default_rng(0)
    stakes = rng.random((EPISODES, LENGTH))
    data = episodes_of(stakes, stakes * (20 * (rng.random(stakes.shape) < 0.02) - 1))
    assert stakes[np.argsort(data.returns)[-30:]].mean() > 0.5
    assert skill(data).share < 0.05
    assert np.average(stakes.ravel(), weights=return_weights(data, 20)) < stakes.mean() + 0.002


@pytest.mark.parametrize("memory_budget_mb", [None, 0.2])
def test_any_method_draws_by_return_from_a_whole_or_a_streamed_log(memory_budget_mb):
    options = {"steps": 8, "seeds": 1, "seed": 0, "preset": None, "env": None, "memory_budget_mb": memory_budget_mb}
    job = plan("bc", two_players(), None, config={"return_weight": 20}, **options)
    assert (job.shards > 1) == bool(memory_budget_mb)
    batch = sample({LOG: Feed(job, Layout.of(1), None).at(0).log}, job.sampling, 2000, jax.random.key(0))
    assert job.blueprint.codec.decode_actions(batch.actions).mean() == pytest.approx(1.05, abs=0.07)


def test_weights_need_rewards():
    with pytest.raises(offrl.OffrlError, match="return_weight ranks episodes by return"):
        train("bc", offrl.Dataset.from_arrays(**seven_rows() | {"rewards": None}), config={"return_weight": 1})
