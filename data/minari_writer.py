"""Writes a dataset as a Minari folder that minari itself opens."""

import dataclasses
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import minari
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from offrl.data.actions import ContinuousActions
from offrl.data.dataset import Dataset
from offrl.data.errors import OffrlError
from offrl.data.outputs import is_empty_folder, writable

ACTION_PROBABILITY = "action_probability"  # in `infos`, one for each action
ACTION_MASK = "action_mask"  # in `infos`, one for each observation
OWN_METADATA = "offrl"


def check_unused(path: str | os.PathLike[str]) -> Path:
    return writable(path, "dataset", is_empty_folder).absolute()


def write_minari(
    data: Dataset, path: str | os.PathLike[str], env_spec: EnvSpec | None = None, point_mass: bool = False
) -> None:
    """The folder appears whole or not at all. `point_mass` marks continuous actions whose probability is 1."""
    folder = check_unused(path)
    if data.rewards is None or not (data.has_successor & (data.store.continues | data.ends)).all():
        raise OffrlError("Minari needs rewards and unbroken episodes with their final observations; this log has not.")
    for part in (part for part in data.store.parts if "/" in part):
        raise OffrlError(f"Minari cannot store the observation key {part!r}; rename it without the slash.")
    name = re.sub(r"[^-\w]", "_", folder.name)
    metadata: dict[str, Any] = {
        "dataset_id": name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0",
        "minari_version": minari.__version__,
        OWN_METADATA: {"point_mass": point_mass},
    }
    if data.schema:
        metadata[OWN_METADATA]["schema"] = dataclasses.asdict(data.schema)
    if data.reference_scores:
        metadata["ref_min_score"], metadata["ref_max_score"] = data.reference_scores

    space, actions = data.action_space, data.actions
    action_space: spaces.Space
    if isinstance(space, ContinuousActions):
        low, high = (bound.reshape(space.shape) for bound in space.bounds)
        action_space = spaces.Box(low, high)
    elif type(first := space.labels[0]) is int and space.labels == tuple(range(first, first + space.size)):
        action_space, actions = spaces.Discrete(space.size, start=first), actions.astype(np.int64)
    else:
        action_space, actions = spaces.Discrete(space.size), space.indices(actions).astype(np.int64)
        metadata[OWN_METADATA]["action_labels"] = list(space.labels)

    parts = {name: _part_space(part, data.categories.get(name)) for name, part in data.store.parts.items()}
    observation_space = parts[""] if "" in parts else spaces.Dict(parts)
    try:
        if env_spec is not None:
            env_spec.to_json()
    except TypeError, ValueError:  # a spec that holds classes or functions cannot be written down
        env_spec = None
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as scratch:
        draft = Path(scratch, "dataset")
        draft.mkdir()
        storage = MinariStorage.new(draft / "data", observation_space, action_space, env_spec, jpeg_encoding=False)
        storage.update_metadata(metadata)
        storage.update_episodes(_episodes(data, actions, data.rewards, parts))
        draft.replace(folder)


def _part_space(part: np.ndarray, states: range | None) -> spaces.Space:
    if states is not None and part.ndim == 1:
        return spaces.Discrete(len(states), start=states.start)
    if part.dtype == np.uint8:
        return spaces.Box(0, 255, part.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, part.shape[1:])


def _episodes(
    data: Dataset, actions: np.ndarray, rewards: np.ndarray, parts: dict[str, spaces.Space]
) -> Iterator[EpisodeBuffer]:
    timeouts = data.timeouts
    for start, length in zip(data.episode_starts, data.episode_lengths, strict=True):
        steps = slice(start, start + length)
        rows = np.append(start, data.store.successors[steps])
        observations = {name: part[rows].astype(parts[name].dtype) for name, part in data.store.parts.items()}
        infos = {}
        if data.propensities is not None:
            infos[ACTION_PROBABILITY] = data.propensities[steps]
        if data.store.masks is not None:
            infos[ACTION_MASK] = data.store.masks[rows]
        episode: dict[str, Any] = {
            "observations": observations.get("", observations),
            "actions": actions[steps],
            "rewards": rewards[steps],
            "terminations": data.terminals[steps],
            "truncations": timeouts[steps],
            "infos": infos,
        }
        yield EpisodeBuffer(**episode)
