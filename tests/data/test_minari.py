import dataclasses
import json
import shutil
import warnings

import gymnasium
import h5py
import minari
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from minari.dataset.minari_storage import MinariStorage

import offrl
from offrl import Dataset, OffrlError
from offrl.data.readers import minari_hdf5
from tests.data.test_dataset import noted
from tests.data.test_readers import edit_metadata
from tests.helpers import seven_rows

CHANCES = np.arange(1, 8) / 10


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    return tmp_path / "root"


@pytest.fixture
def folder(tmp_path):
    arrays = seven_rows(successors=True) | {"actions": [0, 1, 0, 1, 0, 1, 0], "propensities": CHANCES}
    Dataset.from_arrays(**arrays).save(tmp_path / "log-v0")
    return tmp_path / "log-v0"


def edit_infos(folder, key, change, episodes=range(3)):
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        for infos in (file[f"episode_{episode}/infos"] for episode in episodes):
            entries = change(infos["action_probability"][()])
            infos.pop(key, None)
            if entries is not None:
                infos[key] = entries


@pytest.mark.parametrize("episodes", [[1], range(3)])
@pytest.mark.parametrize(("before", "after"), [([1.0], []), ([np.nan], []), ([0.0], []), ([], [np.nan]), ([], [0.0])])
def test_one_more_propensity_than_steps_is_aligned(folder, before, after, episodes):
    edit_infos(folder, "action_probability", lambda chances: [*before, *chances, *after], episodes)
    assert offrl.load(folder).propensities.tolist() == CHANCES.tolist()


@pytest.mark.parametrize("change", [lambda chances: chances[1:], lambda chances: [1, 1, *chances], lambda _: None])
def test_any_other_number_of_propensities_is_an_error(folder, change):
    edit_infos(folder, "action_probability", change, [1])
    with pytest.raises(OffrlError, match=r"episode 1 has 2 actions and \d entries in infos\['action_probability'\]"):
        offrl.load(folder)


def test_masks_are_one_for_each_observation_or_action(folder):
    edit_infos(folder, "action_mask", lambda chances: np.eye(2)[(chances * 10 + 1.5).astype(int) % 2])
    masks = offrl.load(folder).store.masks
    assert (masks[:7].argmax(1).tolist(), masks[:7].sum(), masks[7:].all()) == ([0, 1, 0, 1, 0, 1, 0], 7, True)
    edit_infos(folder, "action_mask", lambda chances: np.ones((len(chances) + 2, 2)))
    with pytest.raises(OffrlError, match="action_mask"):
        offrl.load(folder)


class Errand(gymnasium.Env):
    observation_space = spaces.Dict(direction=spaces.Discrete(4), mission=spaces.Text(20, charset="abcdefgo "))
    action_space = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.direction = 0
        return {"direction": 0, "mission": "go"}, {"action_probability": 1.0}

    def step(self, action):
        self.direction += 1
        observation = {"direction": self.direction, "mission": "go " * self.direction}
        return observation, 1.0, self.direction == 3, False, {"action_probability": self.direction / 10}


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_log_with_text_from_minaris_collector_loads_and_its_policy_runs(root, data_format):
    env = minari.DataCollector(Errand(), record_infos=True, data_format=data_format)
    for _ in range(2):
        env.reset()
        for action in (0, 1, 0):
            env.step(action)
    env.create_dataset("lab/errand-v0")
    data = offrl.load("lab/errand-v0")
    assert (list(data.observations), data.propensities.tolist()) == (["direction"], [0.1, 0.2, 0.3] * 2)
    assert noted(data, "'mission'")
    policy = offrl.train("bc", data, steps=2, progress=False).policies[0]
    assert policy.act(Errand().reset()[0]) in (0, 1)
    assert offrl.evaluate(policy, Errand, episodes=2).ravel().tolist() == [3, 3]
    assert list(offrl.collect(policy, Errand, episodes=2).observations) == ["direction"]


def test_the_environment_spec_is_plain_data_that_is_kept(folder, tmp_path):
    spec = {"id": "Maze-v1", "kwargs": {"size": [3, 4]}, "max_episode_steps": 50}
    assert offrl.load(folder).env_spec is None
    edit_metadata(folder, env_spec=json.dumps(spec | {"entry_point": "missing:Maze"}))
    offrl.load(folder).take([1]).save(tmp_path / "part")
    assert offrl.load(tmp_path / "part").env_spec == spec
    edit_metadata(folder, eval_env_spec=json.dumps(spec | {"id": "Maze-v2"}))
    assert offrl.load(folder).env_spec["id"] == "Maze-v2"
    for damaged in ("{", "[]", '{"id": 3}', '{"id": "Maze-v1", "kwargs": 3}'):
        edit_metadata(folder, eval_env_spec=damaged)
        assert offrl.load(folder).env_spec is None


def test_a_save_under_a_namespace_is_one_that_minari_lists(root, folder):
    offrl.load(folder).save(root / "lab" / "arm" / "log-v2")
    with warnings.catch_warnings(action="error"):
        assert list(minari.list_local_datasets()) == ["lab/arm/log-v2"]
    assert minari.namespace.list_local_namespaces() == ["lab", "lab/arm"]
    assert minari.load_dataset("lab/arm/log-v2").total_steps == offrl.load("lab/arm/log-v2").steps == 7


@pytest.mark.parametrize("name", ["main_data.hdf5", "metadata.json"])
@pytest.mark.parametrize("missing", [True, False])
def test_an_interrupted_download_is_repeated(root, folder, monkeypatch, name, missing):
    local = shutil.copytree(folder, root / "lab" / "log-v0")
    (local / "notes.txt").write_text("mine")
    file = local / "data" / name
    file.unlink() if missing else file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    before = sorted(root.rglob("*"))

    def fail(dataset_id):
        (root / dataset_id / "data").mkdir(parents=True)
        raise ConnectionError

    monkeypatch.setattr(minari, "download_dataset", fail)
    with pytest.raises(OffrlError, match="is incomplete, and Minari could not download it"):
        offrl.load("lab/log-v0")
    assert sorted(root.rglob("*")) == before
    monkeypatch.setattr(minari, "download_dataset", lambda dataset_id: shutil.copytree(folder, root / dataset_id))
    assert offrl.load("lab/log-v0").steps == 7
    assert ((local / "notes.txt").read_text(), list(local.parent.iterdir())) == ("mine", [local])


NAMES = st.lists(st.text("abé .-_1", min_size=1, max_size=4), min_size=2, max_size=2, unique=True)
LABELS = st.one_of(
    *(
        st.lists(kind, min_size=1, max_size=4, unique=True)
        for kind in (st.integers(-3, 3), st.booleans(), st.text("a1 é-", max_size=3), st.floats(-9, 9, width=32))
    )
)


@st.composite
def logs(draw):
    lengths = np.array(draw(st.lists(st.integers(1, 4), min_size=1, max_size=4)))
    rng, steps = np.random.default_rng(draw(st.integers(0, 99))), lengths.sum()
    rows, ends = steps + len(lengths), np.isin(np.arange(steps), lengths.cumsum() - 1)
    numbers, (first, second) = rng.normal(size=(rows, 2)), draw(NAMES)
    states = rng.integers(1, 4, size=(rows, *draw(st.sampled_from([(), (2,)]))), dtype=draw(st.sampled_from("Bl")))
    image = rng.integers(256, size=(rows, 32, 32, 3), dtype=np.uint8)
    observations, categories = draw(
        st.sampled_from(
            [
                (numbers[:, 0], None),
                (image, None),
                (states, range(1, 5)),
                (pd.DataFrame(numbers, columns=[first, second]), None),
                ({first: states, second: {"x": numbers, "on": numbers > 0}}, {first: 4}),
            ]
        )
    )
    if draw(st.booleans()):
        labels = draw(LABELS)
        options = {"actions": np.array(labels)[rng.integers(len(labels), size=steps)], "action_kind": "discrete"}
        if draw(st.booleans()):
            masks = rng.random((rows, len(labels))) < 0.5
            masks[np.arange(steps) + np.arange(len(lengths)).repeat(lengths), rng.integers(len(labels))] = True
            masks[~masks.any(1)] = True
            allowed = masks[np.arange(steps) + np.arange(len(lengths)).repeat(lengths)]
            options = {"actions": np.array(labels)[allowed.argmax(1)], "action_labels": labels, "action_masks": masks}
    else:
        shape, bounds = draw(st.sampled_from([(), (1,), (2, 2)])), draw(st.sampled_from([None, (-1, 2.1)]))
        options = {"actions": rng.random((steps, *shape)), "action_bounds": bounds}
    return Dataset.from_arrays(
        observations,
        rewards=rng.normal(size=steps),
        terminals=rng.random(steps) < 0.3,
        timeouts=ends,
        propensities=rng.random(steps) if draw(st.booleans()) else None,
        observation_categories=categories,
        episode_ends="timeouts",
        reference_scores=draw(st.sampled_from([None, (-1.5, 3)])),
        **options,
    )


@settings(max_examples=100)
@given(logs())
def test_whatever_is_saved_reads_back_the_same(tmp_path_factory, data):
    data.save(folder := tmp_path_factory.mktemp("logs") / "log-v0")
    read = offrl.load(folder)
    assert read.hash == data.hash
    for name in ("action_space", "categories", "column_names", "reference_scores"):
        assert repr(getattr(read, name)) == repr(getattr(data, name))
    assert read.actions.tolist() == data.actions.tolist()
    assert dataclasses.replace(read, remarks=data.remarks).notes == data.notes


def test_plain_episodes_are_read_as_minari_reads_them(folder):
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        del file["episode_0/rewards"]
        file["episode_0/rewards"] = np.array([1, 2, 3], ">i2")  # another type than the later episodes have
    theirs = list(MinariStorage.read(folder / "data").get_episodes(range(3)))
    ours = minari_hdf5.read_episodes(folder / "data" / "main_data.hdf5", 3, theirs[0]["infos"])
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_equal({"id": other["id"], "infos": {}} | own, other)
        assert own["rewards"].dtype == other["rewards"].dtype


def test_many_episodes_are_cached_until_their_file_changes(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(minari_hdf5, "CACHED_EPISODES", 3)
    first = offrl.load(folder)
    (copy,) = (tmp_path / "offrl" / "minari").iterdir()
    assert copy.stat().st_mode & 0o077 == 0
    with monkeypatch.context() as patch:
        patch.setattr(minari_hdf5, "_read", None)
        assert offrl.load(folder).hash == first.hash
    copy.write_bytes(copy.read_bytes()[:-100])
    assert offrl.load(folder).hash == first.hash

    monkeypatch.setattr(minari_hdf5, "CACHE_BYTES", copy.stat().st_size)
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        file["episode_0/rewards"][0] = 100
    assert offrl.load(folder).rewards[0] == 100
    assert [path == copy for path in copy.parent.iterdir()] == [False]


def test_an_episode_without_a_column_is_damage(folder):
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        del file["episode_1/truncations"]
    with pytest.raises(OffrlError, match="incomplete or damaged"):
        offrl.load(folder)
