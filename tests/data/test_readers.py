import json
import shutil

import h5py
import minari
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offrl
from offrl import Dataset, OffrlError
from tests.helpers import seven_rows


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def write_npz(path, arrays):
    np.savez(path, **arrays)
    return path


WRITERS = {"log.h5": write_hdf5, "log.npz": write_npz}


@pytest.fixture
def minari_folder(tmp_path):
    Dataset.from_arrays(**seven_rows(successors=True)).save(tmp_path / "log-v0")
    return tmp_path / "log-v0"


def edit_metadata(folder, drop=(), **changes):
    path = folder / "data" / "metadata.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | changes))


@given(st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=6), st.booleans())
def test_any_episodes_come_back_from_every_format(tmp_path_factory, episodes, discrete):
    lengths, terminated = map(np.array, zip(*episodes, strict=True))
    rng, steps, folder = np.random.default_rng(0), lengths.sum(), tmp_path_factory.mktemp("logs")
    ends = np.isin(np.arange(steps), lengths.cumsum() - 1)
    arrays = {
        "observations": rng.standard_normal((steps + len(lengths), 2), np.float32),
        "actions": rng.integers(3, size=steps) if discrete else rng.standard_normal((steps, 2), np.float32),
        "rewards": rng.standard_normal(steps, np.float32),
        "terminals": ends & terminated.repeat(lengths),
        "timeouts": ends & ~terminated.repeat(lengths),
    }
    data = Dataset.from_arrays(**arrays)
    data.save(folder / "log-v0")
    for source in (folder / "log-v0", *(write(folder / name, arrays) for name, write in WRITERS.items())):
        read = offrl.load(source)
        assert read.episode_lengths.tolist() == lengths.tolist()
        assert read.terminals[read.ends].tolist() == terminated.tolist()
        assert read.hash == data.hash


def test_every_format_gives_the_same_log(tmp_path, minari_folder):
    arrays = seven_rows(successors=True)
    paths = [write(tmp_path / name, arrays | {"metadata/version": 3}) for name, write in WRITERS.items()]
    assert {offrl.load(path).hash for path in [*paths, minari_folder]} == {Dataset.from_arrays(**arrays).hash}


@pytest.mark.parametrize("name", WRITERS)
def test_dict_observations(tmp_path, name):
    arrays = seven_rows()
    arrays["observations/pos"], arrays["observations/goal"] = arrays.pop("observations"), np.ones((7, 2))
    assert list(offrl.load(WRITERS[name](tmp_path / name, arrays)).observations) == ["goal", "pos"]


@pytest.mark.parametrize("name", WRITERS)
def test_a_cut_off_file_and_a_bad_cell_are_named(tmp_path, name):
    path = WRITERS[name](tmp_path / name, seven_rows() | {"rewards": [1, 2, np.nan, 4, 5, 6, 7]})
    with pytest.raises(OffrlError, match=f"{name}: rewards, row 2, column 0"):
        offrl.load(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(OffrlError, match=f"{name}: the file is incomplete"):
        offrl.load(path)


@pytest.mark.parametrize(
    ("dropped", "added"),
    [
        ("terminals", {"dones": [0, 0, 1, 0, 1, 0, 0]}),
        ("timeouts", {"dones": [0, 0, 1, 0, 1, 0, 0]}),
        ("timeouts", {"episode_starts": [1, 0, 0, 1, 0, 1, 0]}),
        ("timeouts", {"episode_lengths": [3, 2, 2]}),
        ("nothing", {"indices": [5]}),
    ],
)
def test_every_way_to_mark_episodes_gives_the_same_log(tmp_path, dropped, added):
    arrays = {name: column for name, column in seven_rows().items() if name != dropped} | added
    assert offrl.load(write_npz(tmp_path / "log.npz", arrays)).hash == Dataset.from_arrays(**seven_rows()).hash


def test_nothing_is_unpickled(tmp_path):
    pickled = np.array([{}] * 7)
    assert offrl.load(write_npz(tmp_path / "unused.npz", seven_rows() | {"infos": pickled})).steps == 7
    with pytest.raises(OffrlError, match="'rewards' is pickled"):
        offrl.load(write_npz(tmp_path / "needed.npz", seven_rows() | {"rewards": pickled}))


def test_d3rlpy_1_ends_episodes_at_episode_terminals(tmp_path):
    arrays = {"observations": np.arange(6.0), "actions": [0.0, 1, 0, 1, 0, 1], "rewards": np.ones(6)}
    flags = {"terminals": [0, 1, 1, 0, 0, 0], "episode_terminals": [0, 0, 1, 0, 0, 1], "discrete_action": True}
    data = offrl.load(write_hdf5(tmp_path / "log.h5", arrays | flags))
    assert data.episode_lengths.tolist() == [3, 3]
    assert np.flatnonzero(data.terminals).tolist() == [2]
    assert data.action_space.labels == (0, 1)


def test_d3rlpy_2(tmp_path):
    arrays = {"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": 11, "version": "2.1"}
    for episode in range(11):
        arrays[f"observations_{episode}"], arrays[f"actions_{episode}"] = np.ones((2, 3)), [[0], [1]]
        arrays[f"rewards_{episode}"], arrays[f"terminated_{episode}"] = [[0.0], [episode]], episode == 2
    data = offrl.load(write_hdf5(tmp_path / "log.h5", arrays))
    assert data.returns.tolist() == list(range(11))
    assert np.flatnonzero(data.terminals).tolist() == [5]


def test_minari_keeps_order_labels_masks_images_and_propensities(tmp_path):
    rng = np.random.default_rng(0)
    observations = {"screen": rng.integers(256, size=(24, 40, 40, 3), dtype=np.uint8), "room": np.arange(24) % 3}
    data = Dataset.from_arrays(
        observations,
        ["low", "high"] * 6,
        range(12),
        terminals=np.ones(12),
        propensities=np.full(12, 0.25),
        action_masks=np.ones((24, 2)),
        observation_categories={"room": 3},
    )
    data.save(tmp_path / "log")
    assert offrl.load(tmp_path / "log").hash == data.hash
    assert minari.MinariDataset(tmp_path / "log" / "data").total_steps == 12
    with pytest.raises(OffrlError, match="already exists"):
        data.save(tmp_path / "log")


@pytest.mark.parametrize("drop", [(), ("observation_space", "action_space")])
def test_minari_never_reads_the_environment_spec(minari_folder, drop):
    edit_metadata(minari_folder, drop, env_spec="{unreadable", ref_min_score=-20, ref_max_score=3180)
    data = offrl.load(minari_folder)
    assert (data.steps, data.env, data.reference_scores) == (7, None, (-20, 3180))


def test_minari_episodes_without_their_last_observation_are_reported(minari_folder):
    with h5py.File(minari_folder / "data" / "main_data.hdf5", "a") as file:
        for episode in file.values():
            episode["observations"].resize(len(episode["actions"]), axis=0)
    data = offrl.load(minari_folder)
    assert data.hash == Dataset.from_arrays(**seven_rows()).hash
    assert "as many observations as actions" in data.notes[0]


def test_an_id_is_downloaded_once(minari_folder, tmp_path, monkeypatch):
    downloads = []
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    monkeypatch.setattr(
        minari,
        "download_dataset",
        lambda name: downloads.append(shutil.copytree(minari_folder, tmp_path / "root" / name)),
    )
    assert [offrl.load("lab/log-v0").steps for _ in range(2)] == [7, 7]
    assert len(downloads) == 1
    monkeypatch.setattr(minari, "download_dataset", lambda name: int(name))
    with pytest.raises(OffrlError, match="could not download"):
        offrl.load("lab/other-v0")


def test_wrong_paths_and_options(tmp_path):
    for source, message in [
        (tmp_path / "log.h5", "no such file"),
        (tmp_path, "not a Minari"),
        (__file__, "kind of file"),
    ]:
        with pytest.raises(OffrlError, match=message):
            offrl.load(source)
    with pytest.raises(OffrlError, match="did you mean 'action_bounds'"):
        offrl.load(tmp_path, action_bound=(0, 1))


@pytest.mark.parametrize(
    ("path", "episodes", "steps", "mean_return"),
    [
        ("minari/D4RL/door/human-v2", 25, 6729, 802.81),
        ("d3rlpy/cartpole_v1.1.0.h5", 1582, 99866, 63.13),
        ("d3rlpy/cartpole_random_v1.1.0.h5", 4512, 99999, 22.16),
        ("d3rlpy/pendulum_v1.1.0.h5", 500, 99500, -180.48),
        ("d3rlpy/pendulum_random_v1.1.0.h5", 500, 99500, -1223.62),
        ("guda/maze2d-umaze-v1.hdf5", 137, 10000, 0),
        ("guda/physical_trajectories.hdf5", 10, 20000, 23.28),
        ("imitation/cartpole_final.npz", 57, 26964, 473.05),
        ("imitation/pendulum_final.npz", 56, 11200, -189.40),
        ("cs285/expert_data_Hopper-v4.npz", 2, 2000, 3717.51),
    ],
)
def test_public_files(public_data, path, episodes, steps, mean_return):
    data = offrl.load(public_data / path)
    assert (data.episodes, data.steps) == (episodes, steps)
    assert data.returns.mean() == pytest.approx(mean_return, abs=0.005)


def test_a_flag_at_the_time_limit_of_public_demonstrations_is_a_timeout(public_data):
    assert offrl.load(public_data / "cs285/expert_data_Hopper-v4.npz").timeouts.sum() == 2
