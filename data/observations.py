"""Checks what a policy is shown against the fields of its log."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from offrl.data import columns
from offrl.data.errors import OffrlError
from offrl.data.fields import Field, check_states

# Keeps an unscaled observation from overflowing to inf, and so to NaN, inside a network.
LARGEST_INPUT = 1e15


def parts_of(observation: Any, fields: Sequence[Field]) -> tuple[dict[str, np.ndarray], bool]:
    """Of an array, a tuple or a dict, with a batch axis; and whether it had one."""
    if _is_clean_vector(observation, fields[0]):
        return {"": observation.astype(np.float32)[None]}, False
    if isinstance(observation, tuple) and fields[0].name:
        observation = dict(enumerate(observation))
    given = columns.named_parts(columns.by_names(observation, fields[0].columns))
    parts, batched = {}, set()
    for field in fields:
        if field.name not in given:
            needed = f"a dict with the key {field.name!r}" if field.name else "an array"
            raise OffrlError(f"The observation must be {needed}, as in the policy's log: {field}.")
        parts[field.name], is_batch = _part(given[field.name], field)
        batched.add((is_batch, len(parts[field.name])))
    if len(batched) > 1:
        raise OffrlError("The parts of the observation hold different numbers of rows; give each the same.")
    return parts, batched.pop()[0]


def _is_clean_vector(value: Any, field: Field) -> bool:
    """What environments and servers mostly pass. The general checks would take longer than the network."""
    plain = type(value) is np.ndarray and value.dtype.kind == "f" and field.kind == "number" and not field.name
    return plain and value.shape == field.shape and value.ndim == 1 and math.hypot(*value.tolist()) < LARGEST_INPUT


def _part(value: Any, field: Field) -> tuple[np.ndarray, bool]:
    label = columns.part_label("observation", field.name)
    part = columns.as_column([value], label)[0]
    is_batch = part.shape != field.shape
    if is_batch and (part.ndim == 0 or part.shape[1:] != field.shape):
        raise OffrlError(f"{label} has shape {part.shape}; the policy takes shape {field.shape}, or a batch of those.")
    part = part if is_batch else part[None]
    if field.kind == "image":
        if part.dtype not in (np.uint8, np.bool_):
            raise OffrlError(f"{label} is {part.dtype}; the policy takes unscaled uint8 images, as in its log.")
        return part.astype(np.uint8, copy=False), is_batch
    part = columns.as_float32(part, label)
    if field.kind == "category":
        check_states(part, field.states, label)
    return part, is_batch
