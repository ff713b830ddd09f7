"""Settings that algorithms share, and the checked way from a user's values to a `Config`."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import struct

from offrl.data.errors import OffrlError, unknown
from offrl.data.scalers import REWARD_SCALINGS
from offrl.nets.encoders import ENCODERS
from offrl.nets.precision import PRECISIONS

ANY, POSITIVE, NON_NEGATIVE = "(-inf, inf)", "(0, inf)", "[0, inf)"


def traced[T](default: T, doc: str, within: str = NON_NEGATIVE) -> T:
    """A number that jit traces, so that a sweep over it is one program. `within` is an interval like "(0, 1]"."""
    return struct.field(default=default, metadata={"doc": doc, "within": within})


def static[T](default: T, doc: str, within: str | tuple[str, ...] = POSITIVE) -> T:
    """A setting that fixes shapes, switches code or prepares data. `within` is an interval or the choices."""
    return struct.field(pytree_node=False, default=default, metadata={"doc": doc, "within": within})


def redefault[T](config: type, name: str, default: T) -> T:
    """An inherited setting with another default."""
    field = next(field for field in dataclasses.fields(config) if field.name == name)
    return dataclasses.field(default=default, metadata=field.metadata)


@struct.dataclass
class NetworkConfig:
    """For any algorithm that trains networks on batches."""

    batch_size: int = static(256, "samples in each update")
    hidden_sizes: tuple[int, ...] = static((256, 256), "widths of each network's hidden layers")
    precision: str = static("auto", "of wide layers in training; auto is bfloat16 where it is native", PRECISIONS)
    encoder: str = static("auto", "convolutions for image observations", ENCODERS)
    frame_stack: int = static(1, "how many of the latest observations the networks see")
    observation_scaling: str = static("standard", "'standard' is zero mean and unit deviation", ("standard", "none"))
    return_weight: float = static(0.0, "how strongly batches favour the episodes that were played well", "[0, 100]")
    total_steps: int = traced(1_000_000, "what schedules span; the run's steps unless given", POSITIVE)


@struct.dataclass
class ValueConfig(NetworkConfig):
    """For those that also learn from rewards."""

    discount: float = traced(0.99, "weight of the next step's value", "[0, 1]")
    n_step: int = static(1, "logged rewards summed before the backup; over 1 leans towards the logged policy")
    reward_scaling: str = static(
        "standard", "'rms' is size 1, and 'standard' also centres where it may", REWARD_SCALINGS
    )
    reward_scale: float = static(1.0, "multiplies rewards after `reward_scaling`")
    reward_shift: float = static(0.0, "is added to rewards last", ANY)


@struct.dataclass
class SolverConfig:
    """For solvers, which work in the log's own reward units."""

    discount: float = traced(0.99, "weight of the next step's value", "[0, 1]")
    observation_scaling: str = redefault(NetworkConfig, "observation_scaling", "none")
    state_encoding: str = static("number", "of an observation that is a state's number", ("number", "one_hot"))


def is_traced(field: dataclasses.Field[Any]) -> bool:
    return bool(field.metadata.get("pytree_node", True))


def settings_of(config: Any) -> dict[str, Any]:
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}


def changed_settings(before: Any, after: Any) -> dict[str, Any]:
    """What they were before. Only settings that offrl declares are known to be plain values."""
    declared = (field.name for field in dataclasses.fields(before) if "doc" in field.metadata)
    return {name: getattr(before, name) for name in declared if getattr(before, name) != getattr(after, name)}


def with_settings[T](config: T, values: Mapping[str, Any]) -> T:
    """`config` with these values, each checked against its field's type and range."""
    fields = {field.name: field for field in dataclasses.fields(config)}  # type: ignore[arg-type]
    checked = {}
    for name, value in values.items():
        if name not in fields:
            raise unknown("setting", name, fields)
        # A setting of ours whose default is None takes a number, or None to derive it from the data.
        optional = fields[name].default is None and "within" in fields[name].metadata
        like = 0.0 if optional else getattr(config, name)
        within = fields[name].metadata.get("within")
        checked[name] = None if optional and value is None else _checked(name, value, like, within)
    return dataclasses.replace(config, **checked)  # type: ignore[type-var]


def _checked(name: str, value: Any, like: Any, within: str | tuple[str, ...] | None) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(like, tuple):
        if not isinstance(value, list | tuple):
            raise OffrlError(f"The setting {name} must be a list like {like}, not {value!r}.")
        return tuple(_checked(name, item, like[0] if like else None, within) for item in value)
    if isinstance(like, bool | str):
        if not isinstance(value, type(like)):
            raise OffrlError(f"The setting {name} must be a {type(like).__name__} like {like!r}, not {value!r}.")
        if isinstance(within, tuple) and value not in within:
            raise unknown(name, value, within)
    elif isinstance(like, numbers.Real):
        whole = isinstance(like, int)
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or (whole and value % 1 != 0):
            raise OffrlError(f"The setting {name} must be {'a whole' if whole else 'a'} number, not {value!r}.")
        if math.isnan(value) or (isinstance(within, str) and not _inside(float(value), within)):
            raise OffrlError(f"The setting {name} must lie in {within or ANY}, not {value!r}.")
        return int(value) if whole else float(value)  # type: ignore[call-overload]
    return value


def _inside(value: float, interval: str) -> bool:
    low, high = map(float, interval[1:-1].split(","))
    return (low <= value if interval[0] == "[" else low < value) and (
        value <= high if interval[-1] == "]" else value < high
    )
