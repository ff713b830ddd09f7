import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offrl import Dataset
from offrl.algos import losses
from offrl.data import Batch, buffer
from offrl.data.codec import Codec
from offrl.data.sampling import Sampling, Source, sample
from offrl.data.table import Table
from offrl.runtime.devices.layout import Layout
from tests.helpers import seven_rows

read_windows = jax.jit(Table.read_windows, static_argnums=(2, 3, 4))
add = jax.jit(buffer.add, static_argnums=2)


def table_of(data, unit="transitions", **options):
    codec, _ = Codec.fit(data, observation_scaling="none", **options)
    return jax.device_put(Table.from_dataset(data, codec)).indexed(unit)


def segment(values, valid=None):
    values = jnp.array(values, float)
    return Batch(values[..., None], values[..., None], values, values[..., None] + 1, values * 0, valid=valid)


@pytest.mark.parametrize(
    ("unit", "starts"),
    [("transitions", {0, 1, 10, 11, 20}), ("steps", {0, 1, 2, 10, 11, 20, 21}), ("episodes", {0, 10, 20})],
)
def test_each_unit_draws_its_rows(unit, starts):
    table = table_of(Dataset.from_arrays(**seven_rows()), unit)
    batch = sample({"log": table}, Sampling(unit), 200, jax.random.key(0))
    assert set(batch.observations.ravel().tolist()) == starts
    assert (batch.next_observations - batch.observations).max() == 1


def test_only_a_terminal_stops_the_bootstrap():
    batch = table_of(Dataset.from_arrays(**seven_rows(successors=True))).read(jnp.arange(7))
    targets = losses.td_target(batch.rewards, batch.terminals, jnp.full(7, 10.0), 0.9)
    np.testing.assert_allclose(targets, [10, 11, 12, 13, 5, 15, 16])


def test_sarsa_rows_have_their_next_action_or_need_none():
    table = table_of(Dataset.from_arrays(**seven_rows(successors=True)), "sarsa")
    assert table.candidates[: table.candidate_count].tolist() == [0, 1, 3, 4, 5]
    np.testing.assert_allclose(table.read(jnp.array([0, 5])).next_actions.ravel(), [-2 / 3, 1], rtol=1e-6)


@pytest.mark.parametrize(("flag", "target"), [("timeouts", 5.5), ("terminals", 3.5)])
def test_a_three_step_target_stops_at_the_episodes_end(flag, target):
    data = Dataset.from_arrays(
        [0, 1, 2, 9], [0] * 4, [1, 2, 3, 99], next_observations=[1, 2, 3, 10], **{flag: [0, 0, 1, 0]}
    )
    window = read_windows(table_of(data), jnp.array([1]), "transitions", 0, 3)
    total, weight, last = losses.n_step_return(window.rewards, window.terminals, window.valid, 0.5)
    assert (total + weight * 8).item() == target
    assert window.next_observations[0, last].item() == 3


def test_frame_stacks_never_cross_a_reset_and_frames_stay_uint8():
    frames = np.broadcast_to(np.array([1, 2, 3, 4, 10, 11, 12], np.uint8)[:, None, None], (7, 6, 6))
    table = table_of(Dataset.from_arrays(frames, [0] * 5, timeouts=[0, 0, 1, 0, 1]), frame_stack=3)
    assert (table.observations[""].dtype, table.observations[""].nbytes) == (np.uint8, 7 * 36)
    batch = table.read(jnp.array([0, 2, 3, 4]))
    now, later = (
        np.round(255 * side["image"][:, 0, 0]).tolist() for side in (batch.observations, batch.next_observations)
    )
    assert now == [[1, 1, 1], [1, 2, 3], [10, 10, 10], [10, 10, 11]]
    assert later == [[1, 1, 2], [2, 3, 4], [10, 10, 11], [10, 11, 12]]


def test_cpu_devices_read_the_log_in_place():
    observations = Dataset.from_arrays(np.ones((1000, 8)), np.zeros(1000)).store.parts[""]
    shards = Layout.of(members=2).replicate(observations).addressable_shards
    assert [shard.data.unsafe_buffer_pointer() for shard in shards] == [observations.ctypes.data] * 2


@given(st.lists(st.booleans(), min_size=12, max_size=12))
def test_windows_hold_exactly_their_episodes_steps(timeouts):
    data = Dataset.from_arrays(np.arange(12.0), np.arange(12) % 2, np.arange(12), timeouts=timeouts)
    table = Table.from_dataset(data, Codec.fit(data)[0])
    window = read_windows(table, jnp.arange(12), "steps", 2, 3)
    episodes, rows = np.cumsum([0, *timeouts[:-1]]), np.arange(12)[:, None] + np.arange(-2, 3)
    expected = (rows >= 0) & (rows < 12) & (episodes[rows % 12] == episodes[:, None])
    np.testing.assert_array_equal(window.valid, expected)
    np.testing.assert_array_equal(window.rewards, rows * expected)


@given(st.integers(1, 6), st.integers(1, 9))
def test_a_ring_buffer_keeps_the_latest_steps_of_each_lane_in_order(segments, episode_length):
    ring = buffer.empty_buffer(segment(np.zeros((2, 2))), capacity=10)
    for times in np.arange(2 * segments).reshape(-1, 2, 1):
        ring = add(ring, segment(times + np.array([100, 200])), "transitions", np.tile(times % episode_length, 2))
    kept = range(max(0, 2 * segments - 5), 2 * segments)
    window = read_windows(ring, ring.candidates, "transitions", 1, 2)
    found = {tuple(row) for row in window.rewards[: ring.candidate_count].tolist()}
    assert found == {
        tuple((worker + u) * (u in kept and u // episode_length == t // episode_length) for u in (t - 1, t, t + 1))
        for t in kept
        for worker in (100, 200)
    }


def test_sources_mix_in_their_ratio_and_invalid_steps_are_never_drawn():
    rollouts = segment([[-1, -2], [-3, -4]], valid=jnp.array([[True, True], [True, False]]))
    tables = {
        "log": table_of(Dataset.from_arrays(**seven_rows())),
        "model": add(buffer.empty_buffer(rollouts, 100), rollouts, "transitions"),
    }
    rewards = sample(tables, Sampling(sources=(Source("log", 1), Source("model", 3))), 200, jax.random.key(0)).rewards
    assert (rewards[:50] > 0).all()
    assert set(rewards[50:].tolist()) == {-1, -2, -3}
