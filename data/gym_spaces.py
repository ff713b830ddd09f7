"""What Gymnasium's spaces say about a log."""

import dataclasses
from collections.abc import Mapping
from typing import Any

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
    return columns.named_parts(_as_dicts(value))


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
    raise OffrlError(f"The actions are {space}, but only Box and Discrete actions are supported.")


def with_environment_bounds(data: Dataset, space: spaces.Space) -> Dataset:
    """The log with a Box's bounds in place of inferred ones. Actions beyond them are clipped when sampled."""
    if isinstance(data.action_space, ContinuousActions) and isinstance(space, spaces.Box):
        return dataclasses.replace(data, action_space=data.action_space.within(space.low, space.high))
    return data


def _as_dicts(value: Any) -> Any:
    if isinstance(value, tuple | spaces.Tuple):
        value = dict(enumerate(value))
    return {key: _as_dicts(item) for key, item in value.items()} if isinstance(value, Mapping | spaces.Dict) else value
