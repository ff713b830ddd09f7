"""Where episodes end, and whether they terminated there or were cut."""

from typing import Any, NamedTuple

import numpy as np

from offrl.data import columns
from offrl.data.arguments import whole_number
from offrl.data.errors import OffrlError, unknown
from offrl.data.store import Store, build_store

ROUNDING = 1e-6  # of a column's largest value
SHUFFLED_SHARE = 0.9
SAMPLE_ROWS = 1000
NO_TASK = "As in OGBench, these trajectories without rewards count as cut; if they terminated, pass ending='terminal'."


class Episodes(NamedTuple):
    store: Store
    terminals: np.ndarray
    ends: np.ndarray
    remarks: tuple[str, ...]


def find_episodes(
    steps: int,
    observations: Any,
    next_observations: Any,
    masks: tuple[Any, Any],
    terminals: Any,
    timeouts: Any,
    episode_ends: str,
    ending: str | None,
    time_limit: int | None,
    rewarded: bool,
) -> Episodes:
    """From the arguments of `Dataset.from_arrays`. A ready `Store` comes with its ends settled."""
    if episode_ends not in ("any", "timeouts"):
        raise unknown("episode_ends", episode_ends, ["any", "timeouts"])
    check_ending(ending)
    limit = None if time_limit is None else whole_number("time_limit", time_limit)
    terminals = columns.flags(terminals, "terminals", steps)
    ends = columns.flags(timeouts, "timeouts", steps) | (terminals & (episode_ends == "any"))
    flagged, ends[-1] = ends[-1] or terminals[-1], True
    if limit and timeouts is None and next_observations is None:
        ends |= (_positions(ends) + 1) % limit == 0

    store, remarks = observations, []
    if not isinstance(store, Store):
        store = build_store(observations, next_observations, masks[0], masks[1], ends)
        if next_observations is not None and (breaks := _breaks(store, ends)).size:
            ends[breaks] = True
            remarks.append(f"An episode ends after {columns.rows_in_words(breaks)}, where the next row starts anew.")
    if ending is not None:
        terminals = ends & (ending == "terminal") | terminals & ~ends
    if limit:
        terminals[_at_limit(ends, limit)] = False
    if not flagged and ending is None:
        remarks.append("The last row has no end flag, so its episode counts as cut by a timeout.")
    if timeouts is None and ending is None and not limit:
        lengths = lengths_of(ends)
        if not rewarded and terminals[ends].all() and len(lengths) > 1 and lengths.min() == lengths.max() > 1:
            terminals[ends] = False
            remarks.append(NO_TASK)
        remarks += time_limit_notes(terminals, ends)
    return Episodes(store, terminals, ends, tuple(remarks))


def check_ending(ending: str | None) -> None:
    if ending not in (None, "terminal", "timeout"):
        raise unknown("ending", ending, ["terminal", "timeout"])


def lengths_of(ends: np.ndarray) -> np.ndarray:
    return np.diff(np.flatnonzero(ends), prepend=-1)


def time_limit_notes(terminals: np.ndarray, ends: np.ndarray) -> list[str]:
    """For a log whose only flag is the terminal one, which some loggers set at the time limit too."""
    lengths = lengths_of(ends)
    limit, longest = lengths.max(), lengths == lengths.max()
    if limit == 1 or longest.sum() <= max(1, len(lengths) / 10) or not terminals[ends][longest].all():
        return []
    return [
        f"{longest.sum():,} episodes terminate after exactly {limit:,} steps and none is longer; "
        f"if that is a time limit, pass time_limit={limit}."
    ]


def _positions(ends: np.ndarray) -> np.ndarray:
    lengths = lengths_of(ends)
    return np.arange(len(ends)) - np.repeat(lengths.cumsum() - lengths, lengths)


def _at_limit(ends: np.ndarray, limit: int) -> np.ndarray:
    lengths = lengths_of(ends)
    if lengths.max() > limit:
        raise OffrlError(
            f"Episode {lengths.argmax()} has {lengths.max():,} steps, so time_limit cannot be {limit:,}; "
            "give the limit that the log was made with."
        )
    return np.flatnonzero(ends)[lengths == limit]


def _breaks(store: Store, ends: np.ndarray) -> np.ndarray:
    """The unflagged rows whose next observation is not the next row's. Shuffled transitions have none."""
    apart, inside = np.flatnonzero(~store.continues & ~ends), np.count_nonzero(~ends)
    if not apart.size:
        return apart
    if _differ(store, apart[:: len(apart) // SAMPLE_ROWS + 1]).mean() * len(apart) > SHUFFLED_SHARE * inside:
        return apart[:0]
    breaks = apart[_differ(store, apart)]
    # So many are either very short episodes, or shuffled rows that follow one another by chance.
    return breaks[:0] if len(breaks) > inside / 2 and _resumed(store, breaks) else breaks


def _differ(store: Store, rows: np.ndarray) -> np.ndarray:
    """Whether these rows' next observations differ from the following rows' own by more than rounding."""
    differ = np.zeros(len(rows), bool)
    for part in store.parts.values():
        flat = part.reshape(len(part), -1)
        for chunk in np.array_split(np.arange(len(rows)), min(len(rows), len(rows) * flat[0].nbytes // 2**22 + 1)):
            logged, following = flat[store.successors[rows[chunk]]].astype(np.float64), flat[rows[chunk] + 1]
            differ[chunk] |= (np.abs(logged - following) > ROUNDING * np.abs(logged).max(0)).any(1)
    return differ


def _resumed(store: Store, rows: np.ndarray) -> bool:
    """Whether some step starts where one of these arrived."""

    def key(row: int) -> int:
        return hash(tuple(part[row].tobytes() for part in store.parts.values()))

    return not set(map(key, store.successors[rows])).isdisjoint(map(key, range(len(store.successors))))
