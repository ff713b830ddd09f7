"""Who is in a population: every seed at every point of a sweep."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offrl.algos.settings import is_traced, with_settings
from offrl.data.arguments import whole_number
from offrl.data.errors import OffrlError

MAX_MEMBERS = 4096


@dataclasses.dataclass(frozen=True)
class Member:
    seed: int
    settings: dict[str, Any]  # its values of the swept settings
    stopped_at: int | None = None  # the step of its last good state, if it diverged


def make_members(config: Any, seeds: int | Sequence[int], seed: int, sweep: Mapping[str, Any] | None) -> list[Member]:
    """Seeds vary fastest. `seeds` is a count that starts at `seed`, or the seeds themselves."""
    if np.ndim(seeds) == 0:
        first = whole_number("seed", seed, least=0)
        listed: Sequence[int] = range(first, first + whole_number("seeds", seeds))
    elif seed != 0:
        raise OffrlError("seed is where a count of seeds starts, and these are listed; drop seed.")
    else:
        listed = [whole_number("Each seed", each, least=0) for each in np.ravel(seeds).tolist()]
    if sweep is not None and not hasattr(sweep, "items"):
        raise OffrlError(f"sweep must be a dict of lists, like {{'expectile': [0.7, 0.9]}}, not {sweep!r}.")
    axes = {name: _swept_values(config, name, values) for name, values in (sweep or {}).items()}
    count = len(listed) * int(np.prod([len(values) for values in axes.values()]))
    if not 0 < count <= MAX_MEMBERS or len(set(listed)) < len(listed):
        raise OffrlError(f"A run takes 1 to {MAX_MEMBERS} members with distinct seeds; these make {count:,}.")
    points = [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    return [Member(each, point) for point in points for each in listed]


def _swept_values(config: Any, name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not np.iterable(values) or not (values := list(values)):
        raise OffrlError(f"A sweep needs a list of values for {name}, not {values!r}.")
    checked = [getattr(with_settings(config, {name: value}), name) for value in values]
    if any(map(callable, checked)) or not any(
        field.name == name and is_traced(field) for field in dataclasses.fields(config)
    ):
        raise OffrlError(f"{name} shapes the program or the data, so it cannot be swept; train once for each value.")
    if len(set(checked)) < len(checked):
        raise OffrlError(f"The sweep of {name} repeats a value; list each once.")
    return checked
