"""Minari datasets, through minari's storage classes.

`minari.load_dataset` is avoided: it parses the environment's spec, and runs the entry point named there when
the metadata lacks the spaces.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from gymnasium import spaces
from minari.dataset._storages import get_minari_storage
from minari.dataset.minari_storage import MinariStorage
from minari.serialization import deserialize_space

from offrl.data import columns
from offrl.data.dataset import Dataset
from offrl.data.errors import OffrlError, unknown
from offrl.data.gym_spaces import action_options, all_parts, observation_categories, with_environment_bounds
from offrl.data.minari_writer import ACTION_MASK, ACTION_PROBABILITY, EXTRA, OWN_METADATA
from offrl.data.mixed_actions import MixedActions
from offrl.data.readers import minari_hdf5
from offrl.data.readers.flat import whole_file, with_remarks
from offrl.data.schema import Schema, with_tuples

TRUNCATED = "TimeLimit.truncated"  # in `infos`, where Gym flagged a cut as terminal
ACTION_OPTIONS = {"action_kind", "action_bounds", "action_labels", "discrete_columns"}


def read_minari(folder: Path, options: dict[str, Any]) -> Dataset:
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if not (folder / "metadata.json").exists():
        raise OffrlError("the folder holds no data/metadata.json, so it is not a Minari dataset.")
    with whole_file():
        metadata = MinariStorage.read_raw_metadata(folder)
        observation_space, action_space = (_space(metadata, role, folder) for role in ("observation", "action"))
        declared = action_options(action_space) if "action_space" in metadata else {}
        own, asked = metadata.get(OWN_METADATA, {}), options.get("extras") or ()
        stored = {name: f"{EXTRA}{number}" for number, name in enumerate(own.get("extras", ()))}
        keys = {name: name for name in ([asked] if isinstance(asked, str) else asked)} | stored
        episodes = _episodes(folder, metadata, observation_space, action_space, keys.values())
    if not episodes:
        raise OffrlError("the dataset holds no episodes.")

    found, remarks = _join(episodes)
    states = {name: range(*ends) for name, ends in own.get("categories", {}).items()}
    found["observation_categories"] = observation_categories(observation_space) | states
    if "ref_min_score" in metadata and metadata["ref_min_score"] < metadata.get("ref_max_score", -np.inf):
        found["reference_scores"] = metadata["ref_min_score"], metadata["ref_max_score"]
    if own.get("point_mass"):
        found.pop("propensities", None)
        remarks.append("A deterministic policy logged these continuous actions, so they have no densities.")
    if labels := own.get("action_labels"):
        found["actions"], declared = np.array(labels)[found["actions"]], {"action_labels": labels}
    found["depth"] = own.get("depth")
    options = options | {"extras": {name: _extra(episodes, key) for name, key in keys.items()}}
    if "discrete_columns" in options:
        declared = {}
    data = with_remarks(Dataset.from_arrays(**(found | declared | options)), remarks)
    if "mixed_actions" in own and not options.keys() & ACTION_OPTIONS:
        mixed = MixedActions(**with_tuples(own["mixed_actions"]))
        data = dataclasses.replace(data, action_space=mixed, actions=mixed.rows(data.actions))
    subsets = {
        name: np.array(mask, bool) for name, mask in own.get("subsets", {}).items() if len(mask) == data.episodes
    }
    data = dataclasses.replace(data, subsets=subsets)
    data = data.weighted(own["weights"]) if own.get("weights") else data
    # The spec limits where the file's reference scores apply, and says nothing of the user's own.
    spec = None if "reference_scores" in options else _env_spec(metadata)
    data = dataclasses.replace(data, column_names=tuple(own.get("columns", ())), env_spec=spec)
    for name in (name for name in ("groups", "times") if len(own.get(name, ())) == data.episodes):
        data = dataclasses.replace(data, **{name: np.array(own[name], int)})
    if "schema" in own:
        schema = Schema.from_json(own["schema"])
        data = dataclasses.replace(data, schema=schema, column_names=schema.plain_columns)
    data = with_environment_bounds(data, action_space)
    if "action_origin" in own and not options.keys() & ACTION_OPTIONS:
        space = dataclasses.replace(data.action_space, origin=own["action_origin"])
        data = dataclasses.replace(data, action_space=space)
    return data


def _episodes(
    folder: Path, metadata: Mapping[str, Any], observations: spaces.Space, actions: spaces.Space, extras: Iterable[str]
) -> list[dict[str, Any]]:
    kind = metadata.get("data_format", "hdf5")
    storage = get_minari_storage(kind)(folder, observations, actions, jpeg_encoding=metadata.get("jpeg_encoding", True))
    if kind == "hdf5" and minari_hdf5.is_plain(observations) and minari_hdf5.is_plain(actions):
        infos = {ACTION_PROBABILITY, ACTION_MASK, TRUNCATED, *extras}
        return minari_hdf5.read_episodes(folder / "main_data.hdf5", storage.total_episodes, infos)
    return list(storage.get_episodes(range(storage.total_episodes)))


def _env_spec(metadata: Mapping[str, Any]) -> dict[str, Any] | None:
    """The environment that the log's policies are scored in, as plain data."""
    spec = metadata.get("eval_env_spec") or metadata.get("env_spec") or metadata.get(OWN_METADATA, {}).get("env_spec")
    try:
        spec = json.loads(spec) if isinstance(spec, str) else spec
    except ValueError:
        return None
    if not isinstance(spec, dict):
        return None
    name, kwargs, limit = spec.get("id"), spec.get("kwargs") or {}, spec.get("max_episode_steps")
    if not (isinstance(name, str) and isinstance(kwargs, dict) and isinstance(limit, int | None)):
        return None
    return {"id": name, "kwargs": kwargs, "max_episode_steps": limit}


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
    actions = [all_parts(episode["actions"]) for episode in episodes]
    for episode, own in zip(episodes, actions, strict=True):
        episode["actions"] = next(iter(own.values()))
    lengths = np.array([len(episode["actions"]) for episode in episodes])
    joined = {name: np.concatenate([each[name] for each in actions]) for name in actions[0]}
    parts, notes = zip(*(columns.without_text(all_parts(each.pop("observations"))) for each in episodes), strict=True)
    remarks = list(notes[0])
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
        "actions": joined.get("", joined),
        "rewards": np.concatenate([episode["rewards"] for episode in episodes]),
        "terminals": np.concatenate([episode["terminations"] for episode in episodes]),
        "timeouts": np.isin(np.arange(lengths.sum()), lengths.cumsum() - 1),
        "episode_ends": "timeouts",
    }
    if (logged := _infos(episodes, ACTION_PROBABILITY)) is not None:
        found["propensities"] = _for_actions(logged, lengths, remarks)
    if (logged := _infos(episodes, ACTION_MASK)) is not None:
        found["action_masks"] = _for_observations(logged, lengths + surplus, remarks)
    if (logged := _infos(episodes, TRUNCATED, required=False)) is not None:
        cut = np.concatenate([flags[-length:] for flags, length in zip(logged, lengths, strict=True)])
        found["terminals"] = found["terminals"].astype(bool) & ~cut.astype(bool)
    if early := sum(bool(np.count_nonzero(episode["truncations"][:-1])) for episode in episodes):
        remarks.append(f"Truncations before an episode's last step do not end it; episodes with some: {early:,}.")
    if not surplus[0]:
        remarks.append(
            "Episodes have as many observations as actions, where Minari expects one more, so their last is unknown."
        )
    return found, remarks


def _infos(episodes: list[dict[str, Any]], key: str, required: bool = True) -> list[np.ndarray] | None:
    """Each episode's entries under this key, which are one for each action or one more. None if no episode has any."""
    logged = [np.atleast_1d((episode.get("infos") or {}).get(key, ())) for episode in episodes]
    if not any(map(len, logged)):
        return None
    for number, (entries, episode) in enumerate(zip(logged, episodes, strict=True)):
        if len(entries) - (steps := len(episode["actions"])) not in (0, 1):
            if not required:
                return None
            raise OffrlError(
                f"episode {number} has {steps} actions and {len(entries)} entries in infos[{key!r}]; "
                "give one for each action, or one more for the reset."
            )
    return logged


def _extra(episodes: list[dict[str, Any]], key: str) -> np.ndarray:
    """An entry of `infos` for each step. Where there is one more, the first is the reset's."""
    if (logged := _infos(episodes, key)) is None:
        raise unknown("entry of infos in extras", key, episodes[0].get("infos") or ())
    return np.concatenate([entries[-len(each["actions"]) :] for entries, each in zip(logged, episodes, strict=True)])


def _for_actions(logged: list[np.ndarray], lengths: np.ndarray, remarks: list[str]) -> np.ndarray:
    """Minari's collector records an info at the reset, before any action, and then one with each step."""
    longer = [entries for entries, length in zip(logged, lengths, strict=True) if len(entries) > length]
    if not longer:
        return np.concatenate(logged)
    # A logger that writes each propensity beside its observation pads the end instead, with what none can be.
    padded = all(each.dtype.kind in "iuf" and (each[0] > 0).all() and not (each[-1] > 0).any() for each in longer)
    which = "last, which is padding" if padded else "first, which is the reset's"
    remarks.append(f"Episodes have one more propensity than actions; the {which}, was left out.")
    pairs = zip(logged, lengths, strict=True)
    return np.concatenate([entries[:length] if padded else entries[-length:] for entries, length in pairs])


def _for_observations(logged: list[np.ndarray], rows: np.ndarray, remarks: list[str]) -> np.ndarray:
    """The reset's info holds the first observation's mask, so it is the last that can be missing."""
    if any(len(masks) < count for masks, count in zip(logged, rows, strict=True)):
        remarks.append("Final observations have no action mask, so they allow every action.")
    padded = (np.concatenate([masks, np.ones_like(masks[:1])]) for masks in logged)
    return np.concatenate([masks[:count] for masks, count in zip(padded, rows, strict=True)])
