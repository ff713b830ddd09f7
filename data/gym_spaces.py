"""What Gymnasium's spaces say about a log."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from offrl.data import columns
from offrl.data.actions import ContinuousActions
from offrl.data.dataset import Dataset
from offrl.data.errors import OffrlError


def values_of(space: Any) -> range:
    """The numbers that a Discrete space holds."""
    return range(int(space.start), int(space.start) + int(space.n))


def all_parts(value: Any) -> dict[str, Any]:
    """The leaves of a nested observation or space by dotted name. A tuple's parts are named by position."""
    return {"": value} if type(value) is np.ndarray else columns.named_parts(_as_dicts(value))


def observation_parts(value: Any) -> dict[str, Any]:
    """`all_parts` but text, which policies do not see."""
    return columns.without_text(all_parts(value))[0]


def observation_categories(space: spaces.Space) -> dict[str, range]:
    """The parts that are a state's number, with the numbers they can take."""
    return {
        name: values_of(part) for name, part in observation_parts(space).items() if isinstance(part, spaces.Discrete)
    }


def action_options(space: spaces.Space) -> dict[str, Any]:
    """The options of `Dataset.from_arrays` that an action space settles."""
    if isinstance(space, spaces.Discrete):
        return {"action_labels": values_of(space)}
    if isinstance(space, spaces.Box):
        return {"action_kind": "continuous"}
    return {"discrete_columns": choices_of(space)}


def choices_of(space: spaces.Space) -> dict[int, range]:
    """The columns of a flat row of actions that are choices, with their labels."""
    box, widths = flat_box(space), [(part, math.prod(part.shape)) for part in all_parts(space).values()]
    chosen = np.repeat([not isinstance(part, spaces.Box) for part, _ in widths], [width for _, width in widths])
    return {int(at): range(int(box.low[at]), int(box.high[at]) + 1) for at in np.flatnonzero(chosen)}


def flat_box(space: spaces.Space) -> spaces.Box:
    """The bounds of an action's columns. The parts of a Dict or a Tuple are in the order of their names."""
    lows, highs = zip(*map(_bounds, all_parts(space).values()), strict=True)
    return spaces.Box(*(np.concatenate([np.ravel(each) for each in side], dtype=np.float32) for side in (lows, highs)))


def flat_action(action: Any) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in all_parts(action).values()], dtype=np.float32)


def split_actions(rows: np.ndarray, space: spaces.Space) -> dict[str, np.ndarray]:
    """Flat rows as the space's parts, by name."""
    parts = all_parts(space)
    pieces = np.split(rows.reshape(len(rows), -1), np.cumsum([math.prod(part.shape) for part in parts.values()]), 1)
    pairs = zip(parts.items(), pieces, strict=False)
    return {name: piece.reshape(-1, *part.shape).astype(part.dtype) for (name, part), piece in pairs}


def env_action(action: Any, space: spaces.Space) -> Any:
    """What `step` takes. The actions of a Dict or a Tuple are flat rows until then."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return action
    parts = split_actions(np.asarray(action)[None], space)

    def nested(space: spaces.Space, prefix: str) -> Any:
        if not isinstance(space, spaces.Dict | spaces.Tuple):
            return parts[prefix[:-1]][0]
        found = {key: nested(space[key], f"{prefix}{key}.") for key in _as_dicts(space)}
        return tuple(found.values()) if isinstance(space, spaces.Tuple) else found

    return nested(space, "")


def _bounds(part: spaces.Space) -> tuple[Any, Any]:
    match part:
        case spaces.Box():
            return part.low, part.high
        case spaces.Discrete():
            return part.start, part.start + part.n - 1
        case spaces.MultiDiscrete():
            return part.start, part.start + part.nvec - 1
        case spaces.MultiBinary():
            return np.zeros(part.shape), np.ones(part.shape)
    raise OffrlError(f"The actions hold {part}; use Box, Discrete, MultiDiscrete or MultiBinary, or nest those.")


def with_environment_bounds(data: Dataset, space: spaces.Space) -> Dataset:
    """The log with a Box's bounds in place of inferred ones. Actions beyond them are clipped when sampled."""
    if isinstance(data.action_space, ContinuousActions) and not isinstance(space, spaces.Discrete):
        box = flat_box(space)
        return dataclasses.replace(data, action_space=data.action_space.within(box.low, box.high))
    return data


def _as_dicts(value: Any) -> Any:
    if isinstance(value, tuple | spaces.Tuple):
        value = dict(enumerate(value))
    return {key: _as_dicts(item) for key, item in value.items()} if isinstance(value, Mapping | spaces.Dict) else value
