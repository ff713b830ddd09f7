"""Replay buffers as they lie in memory: rings, partly filled, with one stream for each environment."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from offrl.data import columns
from offrl.data.errors import OffrlError
from offrl.data.readers.names import LISTS, Columns, each_part, shape_of

POSITIONS = ("pos", "insert_index", "ptr")
COUNTERS = frozenset({*POSITIONS, "size", "full"})
LONGEST_REST = 100  # steps at the origin with no action or reward; more are a buffer's unused rows


def ring(size: int, oldest: int, offset: int = 0) -> np.ndarray:
    """A ring's rows in the order of their writing."""
    return offset + np.roll(np.arange(size), -oldest)


def unroll(found: Columns, streams: list[np.ndarray] | None = None) -> None:
    """Puts the written rows in order, stream after stream, and marks each stream's last under `stream_ends`."""
    if streams is None:
        streams = _streams(found)
    if streams is None:
        return
    rows = np.concatenate(streams)
    if not rows.size:
        raise OffrlError("the buffer is empty.")
    if len(rows) < found.steps:
        found.remarks.append(f"The buffer's unused rows were left out: {found.steps - len(rows):,}.")
    if any((np.diff(stream) < 0).any() for stream in streams):
        found.remarks.append("The buffer had wrapped around, so its oldest episodes may lack their first steps.")
    found.keep(rows)
    found["stream_ends"] = np.isin(np.arange(len(rows)), np.cumsum(list(map(len, streams))) - 1)


def _streams(found: Columns) -> list[np.ndarray] | None:
    time_axis, shape = _time_axis(found), shape_of(found["actions"])
    if time_axis is None:
        grid = np.arange(found.steps)[None]
    else:
        for role in found.keys() - LISTS.keys():
            found[role] = each_part(found[role], lambda part, role=role: _merged(part, shape[:2], found.names[role]))
        grid = np.arange(found.steps).reshape(shape[:2])
        grid = grid if time_axis else grid.T
    if (rows := _counted(found, grid.shape[1])) is not None:
        return list(grid[:, rows])
    if (written := _written(found)) is not None:
        # The streams of a flat buffer lie one after another, each followed by its unused rows.
        return [run for stream in grid for run in _runs(stream, written) if written[run[0]]]
    return None if time_axis is None else list(grid)


def _runs(rows: np.ndarray, flags: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, np.flatnonzero(np.diff(flags[rows])) + 1)


def _counted(found: Columns, capacity: int) -> np.ndarray | None:
    """A stream's written rows in order, if the buffer's counters were saved with it."""
    position, size, full = found.scalar(*POSITIONS), found.scalar("size"), found.scalar("full")
    if full is not None:
        size = capacity if full else position
    if position is None or size is None:
        return None
    if not 0 <= size <= capacity:
        raise OffrlError(f"the buffer counts {size:,} steps, but has {capacity:,} rows; fix or remove its counters.")
    return ring(size, position if size == capacity else 0)


def _time_axis(found: Columns) -> int | None:
    """For arrays with two leading axes, as (steps, environments) or (episodes, steps); else None."""
    leading, observed = shape_of(found.get("rewards", [])), _first(found["observations"])
    if len(leading) < 2 or any(shape_of(each)[:2] != leading[:2] for each in (observed, found["actions"])):
        return None
    if leading[1] == 1:
        return 0 if len(shape_of(found["actions"])) == 3 <= len(shape_of(observed)) else None
    if "next_observations" in found and shape_of(following := _first(found["next_observations"])) == shape_of(observed):
        before, after = np.asarray(observed[:64]), np.asarray(following[:64])
        down, across = (
            np.count_nonzero(each) / max(each.size, 1)
            for each in (after[:-1] == before[1:], after[:, :-1] == before[:, 1:])
        )
        if down != across:
            return int(across > down)
    if "starts" in found or found.keys() >= {"dones", "timeouts"}:  # Stable-Baselines3's rollout and replay buffers
        return 0
    raise OffrlError(
        f"rewards have shape {leading}, and nothing says which axis is time; "
        "give one row for each step, episode after episode, with terminals and timeouts."
    )


def _first(column: object) -> np.ndarray:
    return next(iter(columns.named_parts(column).values()))


def _merged(part: object, leading: tuple[int, ...], name: str) -> np.ndarray:
    values = columns.as_array(part, name)
    if values.shape[:2] != leading:
        raise OffrlError(f"{name} have shape {values.shape}, but the actions' begins with {leading}; make them agree.")
    return values.reshape(-1, *values.shape[2:])


def _written(found: Columns) -> np.ndarray | None:
    """Which rows are steps, if the arrays end in the zeros that buffers are made with."""
    if "next_observations" not in found:
        return None
    parts = [part for role in found.keys() - LISTS.keys() for part in columns.named_parts(found[role]).values()]
    if any(len(part) != found.steps or np.asarray(part[-1:]).astype(object).any() for part in parts):
        return None
    written, away = _nonzero(parts), _nonzero(columns.named_parts(found["observations"]).values())
    rests = [run for run in _runs(np.arange(found.steps), written) if not written[run[0]]]
    # Where the origin is a real state, as in a grid, a step can be all zeros too.
    if (written & ~away).any() and (len(rests) > 1 or len(rests[0]) == 1):
        for run in rests:
            written[run] = len(run) <= LONGEST_REST
    return written if written.any() and not written.all() else None


def _nonzero(parts: Iterable[Any]) -> np.ndarray:
    return np.any([np.asarray(part).reshape(len(part), -1).any(1) for part in parts], axis=0)
