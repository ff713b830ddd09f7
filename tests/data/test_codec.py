import json

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from offrl import Dataset, OffrlError
from offrl.data.codec import Codec
from offrl.data.gym_spaces import with_environment_bounds


def encode(codec, observation):
    parts, _ = codec.host_observations(observation)
    return codec.encode_observations({name: part[:, None] for name, part in parts.items()})


def test_actions_map_to_the_unit_box_and_back():
    codec, _ = Codec.fit(Dataset.from_arrays([0], [[75.0, -1]], action_bounds=([0, -2], [100, 2])))
    np.testing.assert_allclose(codec.encode_actions(np.array([75.0, -1])), [0.5, -0.5])
    np.testing.assert_allclose(codec.decode_actions(np.array([0.5, -0.5])), [75, -1])


def test_an_environments_bounds_clip_but_never_override_declared_ones():
    box, arrays = spaces.Box(-1, 1, (1,)), (range(4), [[-3.0], [0], [0.5], [1]])
    data = with_environment_bounds(Dataset.from_arrays(*arrays), box)
    assert Codec.fit(data)[0].encode_actions(data.actions).ravel().tolist() == [-1, 0, 0.5, 1]
    assert any("25.0% of the logged action values" in note for note in data.notes)
    assert with_environment_bounds(Dataset.from_arrays(*arrays, action_bounds=(-4, 4)), box).action_space.low == (-4,)


def test_a_constant_column_stays_moderate_and_scalers_survive_json():
    fitted, _ = Codec.fit(Dataset.from_arrays([[100, 7], [102, 7], [104, 7]], [0, 1, 0]))
    codec = Codec.from_json(json.loads(json.dumps(fitted.to_json())))
    np.testing.assert_allclose(encode(codec, [[104, 7], [104, 8]]), [[1.2247, 0], [1.2247, 1]], atol=1e-4)


@pytest.mark.parametrize(
    ("returns", "factor", "noted"), [((10, 30), 50, False), ((10, 10), 1000, True), ((0, 0), 1, False)]
)
def test_return_range_scaling(returns, factor, noted):
    data = Dataset.from_arrays([0, 1], [0, 1], returns, terminals=[1, 1])
    codec, notes = Codec.fit(data, reward_scaling="return_range")
    assert (codec.reward_factor, bool(notes)) == (factor, noted)
    assert data.summary()["mean_return"] == np.mean(returns)


def test_dict_keys_may_come_in_any_order_and_a_missing_one_is_named():
    pos, goal = np.arange(8.0).reshape(4, 2), np.arange(8.0).reshape(4, 2) ** 2
    codec, _ = Codec.fit(Dataset.from_arrays({"pos": pos, "goal": goal}, [0, 1, 0]))
    np.testing.assert_array_equal(encode(codec, {"pos": pos, "goal": goal}), encode(codec, {"goal": goal, "pos": pos}))
    with pytest.raises(OffrlError, match="key 'goal'"):
        encode(codec, {"pos": pos})


def test_a_dataframes_columns_may_come_in_any_order():
    table = pd.DataFrame({"x": [0.0, 1, 2], "y": [5.0, 3, 9]})
    data = Dataset.from_arrays(table, [0, 1, 0], next_observations=table[["y", "x"]] + 1)
    np.testing.assert_array_equal(data.next_observations, table + 1)
    codec = Codec.from_json(json.loads(json.dumps(Codec.fit(data)[0].to_json())))
    np.testing.assert_array_equal(encode(codec, table[["y", "x"]]), encode(codec, table.to_numpy()))
    for row in (table[["y", "x"]].iloc[1], {"y": 3, "x": 1}):
        np.testing.assert_array_equal(encode(codec, row), encode(codec, [1, 3]))
    with pytest.raises(OffrlError, match="lacks the column 'y'"):
        encode(codec, table[["x"]])


def test_a_column_that_barely_moved_cannot_explode():
    assert encode(Codec.fit(Dataset.from_arrays([0, 1e-9, 0], [0, 1, 0]))[0], 0.01).item() == 1000


def test_images_become_channels_last_and_states_one_hot():
    screen = np.random.default_rng(0).integers(256, size=(2, 3, 8, 9), dtype=np.uint8)
    data = Dataset.from_arrays({"screen": screen, "room": [1, 3]}, [0, 1], observation_categories={"room": range(1, 4)})
    encoded = encode(Codec.fit(data)[0], {"screen": screen, "room": [1, 3]})
    np.testing.assert_allclose(encoded["image.screen"], screen.transpose(0, 2, 3, 1) / 255, rtol=1e-6)
    assert encoded["vector"].tolist() == [[1, 0, 0], [0, 0, 1]]


@given(st.integers(0, 2**32), st.sampled_from([1e-6, 1, 1e6]), st.sampled_from(["rms", "return_range"]))
def test_the_learner_sees_the_same_numbers_in_any_units(seed, unit, reward_scaling):
    observations, actions, rewards = np.random.default_rng(seed).normal(size=(3, 20))
    seen = []
    for scale in (1, unit):
        data = Dataset.from_arrays((observations + 3) * scale, actions * scale, rewards * scale, np.arange(20) % 5 == 4)
        codec, _ = Codec.fit(data, reward_scaling=reward_scaling)
        encoded = encode(codec, data.observations).ravel(), codec.encode_actions(data.actions)
        seen.append([*encoded, codec.encode_rewards(data.rewards)])
    np.testing.assert_allclose(*seen, rtol=1e-4, atol=1e-4)
