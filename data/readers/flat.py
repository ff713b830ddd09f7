"""The layout that D4RL made common: one named array per column, episode after episode."""

import contextlib
import dataclasses
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from offrl.data import columns
from offrl.data.dataset import Dataset
from offrl.data.errors import OffrlError

SPELLINGS = {
    "observations": ("observations", "observation", "obs"),
    "actions": ("actions", "action", "acts"),
    "rewards": ("rewards", "reward", "rews"),
    "terminals": ("terminals", "terminal", "terminations", "terminated"),
    "dones": ("dones", "done"),
    "timeouts": ("timeouts", "timeout", "truncations", "truncated"),
    "next_observations": ("next_observations", "next_observation", "next_obs"),
    "propensities": ("propensities", "propensity"),
    "action_masks": ("action_masks", "action_mask"),
    "next_action_masks": ("next_action_masks", "next_action_mask"),
}
EPISODE_COLUMNS = ("episode_lengths", "indices", "episode_starts")


@contextlib.contextmanager
def whole_file() -> Iterator[None]:
    """Turns the many ways in which a damaged file fails into one message."""
    try:
        yield
    except OffrlError:
        raise
    except PermissionError:
        raise OffrlError("permission to read it is denied.") from None
    except (OSError, EOFError, KeyError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise OffrlError(f"the file is incomplete or damaged ({error}); copy or download it again.") from None


def find_columns(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays by role. Those that fill no role are never opened."""
    found = {}
    for role, spellings in SPELLINGS.items():
        present = [name for name in spellings if name in arrays]
        if len(present) > 1:
            raise OffrlError(f"both {present[0]!r} and {present[1]!r} could be the {role}; keep one of them.")
        if present:
            found[role] = arrays[present[0]]
    for role in ("observations", "actions"):
        if role not in found:
            raise OffrlError(f"there is no array named {role!r}, only {', '.join(list(arrays)[:20]) or 'nothing'}.")
    return found


def read_flat(arrays: Mapping[str, Any], options: dict[str, Any]) -> Dataset:
    found, remarks = find_columns(arrays), []
    steps = columns.as_column(found["actions"], "actions").shape[0]
    if "dones" in found:
        # "Done" means that the episode ended, so it is what the other flag leaves over.
        done = columns.flags(found.pop("dones"), "dones", steps)
        if "terminals" not in found:
            found["terminals"] = done & ~columns.flags(found.get("timeouts"), "timeouts", steps)
        elif "timeouts" not in found:
            found["timeouts"] = done
    if any(name in arrays for name in EPISODE_COLUMNS):
        last_steps = _last_steps(arrays, steps)
        lengths, ends = np.diff(last_steps, prepend=-1), np.isin(np.arange(steps), last_steps)
        if len(found.get("terminals", ())) == len(lengths):
            terminals = ends.copy()
            terminals[ends] = columns.flags(found["terminals"], "terminals", len(lengths))
            found["terminals"] = terminals
        if "terminal" in arrays and "timeouts" not in found and lengths.max() > 1:
            # The `imitation` library and Berkeley's CS285 set this flag at the time limit too.
            found["time_limit"] = int(options.get("time_limit", lengths.max()))
            remarks.append(f"Episodes of {found['time_limit']} steps count as cut by a time limit, not as terminated.")
        found["timeouts"] = ends | columns.flags(found.get("timeouts"), "timeouts", steps)
    elif "timeouts" not in found:
        remarks.append("The file has no timeouts, so any episode that a time limit cut is not marked as cut.")
    return with_remarks(Dataset.from_arrays(**(found | options)), remarks)


def with_remarks(data: Dataset, remarks: list[str]) -> Dataset:
    return dataclasses.replace(data, remarks=(*data.remarks, *remarks))


def _last_steps(arrays: Mapping[str, Any], steps: int) -> np.ndarray:
    name = next(name for name in EPISODE_COLUMNS if name in arrays)
    values = np.asarray(arrays[name]).ravel()
    if name == "episode_starts":  # flags, as Stable-Baselines writes them
        values = np.flatnonzero(columns.flags(values, name, steps)[1:]) + 1
    stops = np.cumsum(values) if name == "episode_lengths" else np.append(values, steps)
    if not stops.size or stops[-1] != steps or (np.diff(stops, prepend=0) < 1).any():
        raise OffrlError(f"{name} do not divide the {steps} steps into episodes; mend or remove that array.")
    return stops.astype(int) - 1
