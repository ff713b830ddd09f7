"""Other libraries' arrays, as those libraries write them."""

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offrl
from offrl import Dataset, OffrlError
from tests.data.test_dataset import noted
from tests.data.test_readers import WRITERS, write_hdf5, write_npz

STATES = np.array([0, 1, 2, 10, 11, 20, 21, 22], np.float32)[:, None]
BARE = {"observations": STATES, "actions": np.linspace(0.1, 0.8, 8)[:, None], "rewards": np.arange(1.0, 9)}
ENDS, DONE = np.isin(np.arange(8), [2, 4, 7]), np.arange(8) == 4
STARTS, IDS, COUNTS = np.roll(ENDS, 1), np.array([7, 7, 7, 3, 3, 5, 5, 5]), np.array([0, 1, 2, 0, 1, 0, 1, 2])


@pytest.fixture(params=[*WRITERS, "keywords"])
def load(request, tmp_path):
    if request.param == "keywords":
        return lambda arrays, **options: Dataset.from_arrays(**arrays, **options)
    return lambda arrays, **options: offrl.load(WRITERS[request.param](tmp_path / request.param, arrays), **options)


def episodes_of(data):
    return data.returns.tolist(), np.flatnonzero(data.terminals).tolist()


@pytest.mark.parametrize(
    "marks",
    [
        {"terminals": ENDS, "masks": 1.0 - DONE},
        {"dones_float": 1.0 * ENDS, "masks": 1.0 - DONE, "next_observations": STATES + 1},
        {"terminals": DONE, "next_observations": STATES + 1},
        {"not_done": ~DONE[:, None], "next_obs": STATES + 1},
        {"terminated": DONE, "truncated": ENDS & ~DONE, "done": ENDS, "obs_next": STATES + 1},
        {"terminals": ENDS, "infos/TimeLimit.truncated": ENDS & ~DONE},
        {"done": ENDS, "info/TimeLimit.truncated": ENDS & ~DONE},
        {"is_first": STARTS, "is_last": ENDS, "is_terminal": DONE},
        {"episode_id": IDS, "discount": 0.99 * ~DONE},
        {"episode_id": IDS.astype("S"), "timeouts": ENDS & ~DONE},
        {"step": COUNTS + 1, "terminals": DONE},
        {"episode_lengths": [3, 2, 3], "terminated": [0, 1, 0]},
        {"episode_starts": [0, 3, 5], "terminals": DONE},
        {"terminals": ENDS, "terminated": DONE},
        {"episode_terminals": ENDS, "terminals": DONE},
    ],
    ids=" ".join,
)
def test_every_layout_holds_the_same_three_episodes(load, marks):
    assert episodes_of(load(BARE | marks)) == ([6, 9, 21], [4])


@pytest.mark.parametrize(
    "marks",
    [{"episode_starts": STARTS, "episode_returns": [6.0, 9, 21]}, {"dones": ENDS}, {"episode": IDS}, {"t": COUNTS}],
    ids=" ".join,
)
def test_a_file_that_does_not_say_how_episodes_end_is_asked(load, marks):
    with pytest.raises(OffrlError, match=r"time_limit=3 .* ending='terminal' .* ending='timeout'"):
        load(BARE | marks)
    assert episodes_of(load(BARE | marks, time_limit=3)) == ([6, 9, 21], [4])
    assert episodes_of(load(BARE | marks, time_limit=500)) == ([6, 9, 21], [2, 4, 7])
    assert episodes_of(load(BARE | marks, ending="terminal")) == ([6, 9, 21], [2, 4, 7])
    assert episodes_of(load(BARE | marks, ending="timeout")) == ([6, 9, 21], [])


def test_a_time_limit_that_marked_episodes_exceed_is_an_error(load):
    with pytest.raises(OffrlError, match="time_limit cannot be 2"):
        load(BARE | {"episode_starts": STARTS}, time_limit=2)


def test_stable_baselines_discrete_actions(load):
    arrays = {"obs": STATES, "actions": COUNTS[:, None] % 2, "rewards": BARE["rewards"], "episode_starts": STARTS}
    assert load(arrays, time_limit=3).action_space.labels == (0, 1)


@pytest.mark.parametrize("name", ["terminals", "dones"])
def test_a_time_limit_parts_episodes_that_no_flag_does(load, name):
    assert episodes_of(load(BARE | {name: DONE}, time_limit=3)) == ([6, 9, 21], [4])


def test_an_ogbench_task_can_be_done_before_its_trajectory_ends(load):
    assert episodes_of(load(BARE | {"terminals": ENDS, "masks": COUNTS != 1})) == ([6, 9, 21], [1, 4, 6])


def test_ogbench_raw_compact_and_regular_are_one_log(load):
    raw = {"observations": STATES, "actions": BARE["actions"], "terminals": ENDS, "qpos": STATES.repeat(2, 1)}
    before_end = np.roll(ENDS, -1)
    regular = {name: column[~ENDS] for name, column in (raw | {"terminals": before_end}).items()}
    regular["next_observations"] = STATES[~STARTS]
    logs = [load(arrays) for arrays in (raw, raw | {"terminals": ENDS | before_end, "valids": ~ENDS}, regular)]
    assert len({log.hash for log in logs}) == 1
    assert (logs[0].episode_lengths.tolist(), logs[0].terminals.any()) == ([2, 1, 2], False)
    assert logs[0].next_observations.ravel().tolist() == [1, 2, 11, 21, 22]


def test_trajectories_of_one_length_without_rewards_are_cut(load):
    arrays = {"observations": STATES, "actions": BARE["actions"], "terminals": np.arange(8) % 4 == 3}
    assert (load(arrays).timeouts.sum(), load(arrays, ending="terminal").terminals.sum()) == (2, 2)


def test_antmaze_transitions_end_only_at_breaks_when_declared(load):
    arrays = BARE | {"terminals": np.isin(np.arange(8), [1, 2, 6]), "next_observations": STATES + 1}
    assert episodes_of(load(arrays, episode_ends="timeouts")) == ([6, 9, 21], [1, 2, 6])
    assert noted(load(arrays), "runs of terminals")


def test_rounding_ends_no_episode():
    following = STATES + 1
    following[0] = np.nextafter(following[0], 2)
    assert Dataset.from_arrays(**BARE, next_observations=following).returns.tolist() == [6, 9, 21]


def test_shuffled_transitions_train_but_not_where_order_is_needed():
    states = np.random.default_rng(0).permutation(200).astype(float)
    data = Dataset.from_arrays(states, np.arange(200) % 2, np.ones(200), next_observations=states + 1)
    assert (data.episodes, len(data.transitions)) == (1, 200)
    assert offrl.train("dqn", data, steps=2, progress=False).step == 2
    with pytest.raises(OffrlError, match="needs steps in order"):
        offrl.train("sarsa", data, steps=2, progress=False)


def test_rows_are_ordered_by_id_and_counter_or_refused(load):
    order = [1, 3, 0, 5, 4, 7, 2, 6]
    arrays = {name: column[order] for name, column in (BARE | {"terminals": DONE, "episode_id": IDS}).items()}
    assert episodes_of(load(arrays | {"step": COUNTS[order]})) == ([6, 9, 21], [4])
    with pytest.raises(OffrlError, match="not together"):
        load(arrays)


@pytest.mark.parametrize("name", ["resets", "infos/life_lost", "bad_masks", "masks", "valids/left"])
def test_an_unused_array_that_could_end_an_episode_is_named(load, name):
    extra = np.ones((8, 3)) if name == "masks" else ENDS
    data = load(BARE | {"terminals": DONE, name: extra, "infos/qpos": np.ones((8, 2))})
    assert noted(data, f"not used: {name};")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"episode_lengths": [3, 2]}, "do not divide the 8 steps"),
        ({"episode_lengths": np.array([b"8"])}, "must be numbers"),
        ({"episode": np.where(DONE, np.nan, IDS)}, "episode, row 4"),
        ({"is_last": ENDS, "rewards": np.ones(5)}, "there are 8 actions"),
        ({"done": ENDS, "dones": DONE}, "keep one of them"),
        ({"masks": COUNTS}, "masks, row 2"),
    ],
)
def test_bad_marks_are_refused(load, change, message):
    with pytest.raises(OffrlError, match=message):
        load(BARE | change)


def test_a_pickled_array_is_named(tmp_path):
    pickled = {"infos": np.array([{}] * 8), "episode_id": IDS.astype(object)}
    assert noted(offrl.load(write_npz(tmp_path / "log.npz", BARE | pickled)), "not used: infos, episode_id;")


def test_padding_is_left_out(load):
    padded = {name: np.insert(column, [5, 5], 0, axis=0) for name, column in (BARE | {"terminals": DONE}).items()}
    marks = {"valids": ~np.isin(np.arange(10), [5, 6]), "timeouts": np.arange(10) == 2}
    assert episodes_of(load(padded | marks)) == ([6, 9, 21], [4])


def test_steps_that_rest_in_state_zero_are_no_padding(load):
    arrays = {"obs": [0, 0, 1, 0, 0], "act": [0, 1, 0, 0, 0], "rew": np.zeros(5), "obs_next": [0, 1, 0, 0, 0]}
    assert load(arrays).steps == 5


def test_text_in_a_dict_observation_is_named(load):
    arrays = {"obs/x": STATES, "obs/mission": np.array([b"go"] * 8), "act": BARE["actions"]}
    data = load(arrays)
    assert list(data.observations) == ["x"]
    assert noted(data, "'mission'")


def test_a_misspelt_option_is_not_taken_for_an_array():
    with pytest.raises(OffrlError, match="did you mean 'action_bounds'"):
        Dataset.from_arrays(**BARE, action_bound=(0, 1))


def test_equal_lengths_suggest_a_time_limit_only_where_no_timeouts_are_given():
    arrays = (range(6), np.zeros(6), range(6), [0, 1] * 3)
    assert noted(Dataset.from_arrays(*arrays), "time_limit=2")
    assert not noted(Dataset.from_arrays(*arrays, timeouts=np.zeros(6)), "time_limit")
    table = {"id": [0, 0, 1, 1, 2, 2], "x": list(range(6)), "a": ["u", "v"] * 3}
    roles = {"episode": "id", "observations": ["x"], "action": "a", "terminal": True}
    assert not noted(offrl.load(pd.DataFrame(table), roles), "time_limit")


def transitions(episodes):
    """Tianshou's arrays for (length, terminated) pairs. No value is 0, and no two states are the same."""
    lengths, terminated = map(np.array, zip(*episodes, strict=True))
    steps = np.arange(lengths.sum())
    ends = np.isin(steps, lengths.cumsum() - 1)
    states = (1.0 + steps + 10 * np.arange(len(lengths)).repeat(lengths))[:, None] * [1, -1]
    done = ends & terminated.repeat(lengths)
    content = {"obs": states, "act": 1.0 + steps[:, None], "rew": 1.0 + steps, "obs_next": states + np.array([1, -1])}
    return content | {"terminated": done, "truncated": ends & ~done, "done": ends}


def expected(arrays):
    names = ("obs", "act", "rew", "terminated", "truncated", "obs_next")
    return Dataset.from_arrays(*(arrays[name] for name in names)).hash


def in_every_layout(arrays):
    ends, done = arrays["done"], arrays["terminated"]
    content = {name: arrays[name] for name in ("obs", "act", "rew", "obs_next")}
    stops = np.flatnonzero(ends) + 1

    def with_last(column, final=0):
        return np.insert(column, stops, final, axis=0)

    def with_first(column):
        return np.insert(column, np.append(0, stops[:-1]), 0, axis=0)

    closed = {"obs": with_last(arrays["obs"], arrays["obs_next"][ends])}
    last = with_last(np.zeros_like(ends), True)
    rlds = {"is_first": np.roll(last, 1), "is_last": last, "is_terminal": with_first(done)}
    yield arrays
    yield {name: np.concatenate([column, np.zeros_like(column[:3])]) for name, column in arrays.items()}
    yield content | {"terminals": ends, "masks": ~done}
    yield content | {"dones_float": 1.0 * ends, "masks": 1.0 - done}
    yield content | {"episode_ends": stops, "discounts": 0.9 * ~done}
    yield {name: column[:, None] for name, column in (content | {"dones": ends, "timeouts": ends & ~done}).items()}
    padded = closed | {"act": with_last(arrays["act"], 7), "rew": with_last(arrays["rew"], 7)}
    yield padded | {"terminals": with_last(ends, True), "valids": ~last, "masks": with_last(~done)}
    for pad_actions, pad_rewards in ((with_last, with_last), (with_first, with_first), (with_last, with_first)):
        yield closed | rlds | {"action": pad_actions(arrays["act"]), "reward": pad_rewards(arrays["rew"])}
    if (~ends).sum() > (ends & ~done).sum() / 5:  # else nothing tells these rows from shuffled ones
        yield content | {"terminals": done}


EPISODES = st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=6)


@given(EPISODES, st.sampled_from(list(WRITERS)))
def test_any_episodes_come_back_from_every_layout(tmp_path_factory, episodes, name):
    arrays, path = transitions(episodes), tmp_path_factory.mktemp("logs") / name
    for layout in in_every_layout(arrays):
        assert offrl.load(WRITERS[name](path, layout)).hash == expected(arrays), list(layout)


def in_a_ring(column, capacity):
    """The memory of a buffer that was given these rows."""
    memory = np.zeros((capacity, *column.shape[1:]), column.dtype)
    for row, value in enumerate(column):
        memory[row % capacity] = value
    return memory


def newest(streams, capacity):
    kept = [{name: column[-capacity:].copy() for name, column in stream.items()} for stream in streams]
    for stream in kept:
        stream["truncated"][-1] = True
    return {name: np.concatenate([stream[name] for stream in kept]) for name in kept[0]}


def unfinished(episodes, steps=None):
    return {name: column[:-1][:steps] for name, column in transitions([*episodes, (4, True)]).items()}


@given(st.lists(EPISODES, min_size=1, max_size=3), st.integers(2, 30))
def test_tianshou_buffers_come_back_in_order(tmp_path_factory, environments, capacity):
    streams = list(map(unfinished, environments))
    counts, offsets = np.array([len(stream["act"]) for stream in streams]), capacity * np.arange(len(streams))
    saved = {
        f"_meta/{name}": np.concatenate([in_a_ring(stream[name], capacity) for stream in streams])
        for name in streams[0]
    }
    saved["last_index"] = offsets + (counts - 1) % capacity
    if len(streams) > 1:
        saved |= {"_lengths": np.minimum(counts, capacity), "_offset": offsets}
    path = write_hdf5(tmp_path_factory.mktemp("logs") / "buffer.hdf5", saved)
    with h5py.File(path, "a") as file:
        file.attrs.update(_size=min(counts[0], capacity), _insertion_idx=counts[0] % capacity)
    assert offrl.load(path).hash == expected(newest(streams, capacity))


def test_a_pickled_array_in_a_tianshou_buffer_is_refused(tmp_path):
    path = write_hdf5(tmp_path / "buffer.hdf5", {"_meta/obs": np.ones(8, np.int8), "_meta/act": np.ones(8)})
    with h5py.File(path, "a") as file:
        file.attrs["_size"], file["_meta/obs"].attrs["__data_type__"] = 8, "pickled_ndarray"
    with pytest.raises(OffrlError, match="'obs' is pickled"):
        offrl.load(path)


@given(st.lists(EPISODES, min_size=1, max_size=3), st.integers(3, 12), st.booleans())
def test_stable_baselines3_buffers_come_back_in_order(environments, capacity, counters):
    steps = min(len(unfinished(episodes)["act"]) for episodes in environments)
    streams = [unfinished(episodes, steps if counters else min(steps, capacity)) for episodes in environments]
    names = {"observations": "obs", "next_observations": "obs_next", "actions": "act", "rewards": "rew"}
    names |= {"dones": "done", "timeouts": "truncated"}
    saved = {name: np.stack([in_a_ring(stream[own], capacity) for stream in streams], 1) for name, own in names.items()}
    saved |= {"pos": steps % capacity, "full": steps >= capacity} if counters else {}
    assert Dataset.from_arrays(**saved).hash == expected(newest(streams, capacity))


def test_two_leading_axes_are_told_apart_or_refused(load):
    arrays = transitions([(3, True), (3, False)])
    stacked = {name: column.reshape(2, 3, *column.shape[1:]) for name, column in arrays.items()}
    assert load(stacked).hash == expected(arrays)
    with pytest.raises(OffrlError, match="which axis is time"):
        load({name: stacked[name] for name in ("obs", "act", "rew")})


@pytest.mark.parametrize(("name", "values"), [("t", [0, 1] * 4), ("discount", [0, 0.1, 0, 0.2, 0, 0, 0.1, 0.1])])
def test_a_namesake_that_contradicts_the_flags_is_named_and_not_used(name, values, tmp_path):
    rows = np.arange(8)
    flags = {"terminals": rows == 4, "timeouts": np.isin(rows, [2, 7])}
    np.savez(
        tmp_path / "log.npz",
        observations=rows[:, None] * 1.0,
        actions=rows % 2,
        rewards=rows + 1,
        **flags,
        **{name: values},
    )
    data = offrl.load(tmp_path / "log.npz")
    assert (data.returns.tolist(), np.flatnonzero(data.terminals).tolist()) == ([6, 9, 21], [4])
    assert any(f"not used: {name};" in note for note in data.notes)
