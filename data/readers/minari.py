"""Minari datasets, through minari's storage classes.

`minari.load_dataset` is avoided: it parses the environment's spec, and runs the entry point named there when
the metadata lacks the spaces.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import minari
import numpy as np
from gymnasium import spaces
from minari.dataset._storages import get_minari_storage
from minari.dataset.minari_storage import MinariStorage
from minari.serialization import deserialize_space
from minari.storage.datasets_root_dir import get_dataset_path

from offrl.data import columns
from offrl.data.dataset import Dataset
from offrl.data.errors import OffrlError
from offrl.data.gym_spaces import action_options, observation_categories, observation_parts, with_environment_bounds
from offrl.data.minari_writer import ACTION_MASK, ACTION_PROBABILITY, OWN_METADATA
from offrl.data.readers.flat import whole_file, with_remarks
from offrl.data.schema import Schema


def fetch_minari(dataset_id: str) -> Path:
    """The local folder of a Minari id, downloaded first if it is not there."""
    folder = get_dataset_path(dataset_id)
    if not folder.exists():
        try:
            with contextlib.redirect_stdout(sys.stderr):
                minari.download_dataset(dataset_id)
        except Exception as error:
            raise OffrlError(
                f"this is no local path, and Minari could not download it ({error}); check the id and the network."
            ) from error
    return folder


def read_minari(folder: Path, options: dict[str, Any]) -> Dataset:
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if not (folder / "metadata.json").exists():
        raise OffrlError("the folder holds no data/metadata.json, so it is not a Minari dataset.")
    with whole_file():
        metadata = MinariStorage.read_raw_metadata(folder)
        observation_space, action_space = (_space(metadata, role, folder) for role in ("observation", "action"))
        declared = action_options(action_space) if "action_space" in metadata else {}
        storage = get_minari_storage(metadata.get("data_format", "hdf5"))(
            folder, observation_space, action_space, jpeg_encoding=metadata.get("jpeg_encoding", True)
        )
        episodes = list(storage.get_episodes(range(storage.total_episodes)))
    if not episodes:
        raise OffrlError("the dataset holds no episodes.")

    found, remarks = _join(episodes)
    found["observation_categories"] = observation_categories(observation_space)
    if "ref_min_score" in metadata and metadata["ref_min_score"] < metadata.get("ref_max_score", -np.inf):
        found["reference_scores"] = metadata["ref_min_score"], metadata["ref_max_score"]
    own = metadata.get(OWN_METADATA, {})
    if own.get("point_mass"):
        found.pop("propensities", None)
        remarks.append("A deterministic policy logged these continuous actions, so they have no densities.")
    if labels := own.get("action_labels"):
        found["actions"], declared = np.array(labels)[found["actions"]], {"action_labels": labels}
    data = with_remarks(Dataset.from_arrays(**(found | declared | options)), remarks)
    if "schema" in own:
        schema = Schema.from_json(own["schema"])
        data = dataclasses.replace(data, schema=schema, column_names=schema.plain_columns)
    return with_environment_bounds(data, action_space)


def _space(metadata: Mapping[str, Any], role: str, folder: Path) -> spaces.Space:
    if f"{role}_space" in metadata:
        return deserialize_space(metadata[f"{role}_space"])

    def unbounded(node: Any) -> spaces.Space:
        if isinstance(node, h5py.Group):
            return spaces.Dict({name: unbounded(child) for name, child in node.items()})
        return spaces.Box(-np.inf, np.inf, node.shape[1:])

    with h5py.File(folder / "main_data.hdf5", "r") as file:
        return unbounded(file["episode_0"][f"{role}s"])


def _join(episodes: list[dict[str, Any]]) -> tuple[dict[str, Any], list[str]]:
    """Joins episodes into the arguments of `Dataset.from_arrays`."""
    lengths = np.array([len(episode["actions"]) for episode in episodes])
    parts = [observation_parts(episode.pop("observations")) for episode in episodes]
    surplus = np.array([len(next(iter(episode.values()))) for episode in parts]) - lengths
    for number, episode in enumerate(episodes):
        if surplus[number] != surplus[0] or surplus[0] not in (0, 1) or len(episode["rewards"]) != lengths[number]:
            raise OffrlError(
                f"episode {number} has {lengths[number]} actions, {len(episode['rewards'])} rewards and "
                f"{lengths[number] + surplus[number]} observations; give every episode one observation more."
            )
    found: dict[str, Any] = {
        "observations": {
            name: columns.Pieces([np.asarray(episode.pop(name)) for episode in parts], "observations")
            for name in list(parts[0])
        },
        "actions": np.concatenate([episode["actions"] for episode in episodes]),
        "rewards": np.concatenate([episode["rewards"] for episode in episodes]),
        "terminals": np.concatenate([episode["terminations"] for episode in episodes]),
        "timeouts": np.isin(np.arange(lengths.sum()), lengths.cumsum() - 1),
        "episode_ends": "timeouts",
    }
    for role, key, more in (("propensities", ACTION_PROBABILITY, 0), ("action_masks", ACTION_MASK, surplus[0])):
        logged = [(episode.get("infos") or {}).get(key, ()) for episode in episodes]
        if np.array_equal(list(map(len, logged)), lengths + more):
            found[role] = np.concatenate(logged)
    short = "Episodes have as many observations as actions, where Minari expects one more, so their last is unknown."
    return found, [] if surplus[0] else [short]
