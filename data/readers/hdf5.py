"""HDF5 files in D4RL's layout and in both of d3rlpy's."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from offrl.data import columns
from offrl.data.dataset import Dataset
from offrl.data.errors import OffrlError
from offrl.data.readers.flat import find_columns, read_flat, whole_file, with_remarks


def read_hdf5(path: Path, options: dict[str, Any]) -> Dataset:
    with whole_file(), h5py.File(path, "r") as file:
        if "episode_0" in file:
            raise OffrlError(f"this is part of a Minari dataset; give its folder, {path.parent.parent}.")
        if "num_episodes" in file and "columns" in file:
            return _read_d3rlpy_2(file, options)
        if "episode_terminals" in file:
            return _read_d3rlpy_1(file, options)
        return read_flat(file, options)


def _read_d3rlpy_1(file: h5py.File, options: dict[str, Any]) -> Dataset:
    found, remarks = find_columns(file), []
    found.pop("dones", None)
    steps = len(found["actions"])
    ends = columns.flags(file["episode_terminals"], "episode_terminals", steps)
    terminals = columns.flags(found.get("terminals"), "terminals", steps)
    early = terminals & ~ends
    if early.any() and np.array_equal(early[:-1], (terminals & ends)[1:] & ~ends[:-1]):
        terminals &= ends
        remarks.append("The file flags the last two rows of each failure as terminal; only the last one counts.")
    found |= {"terminals": terminals, "timeouts": ends, "episode_ends": "timeouts"}
    if "discrete_action" in file and file["discrete_action"][()]:
        found["actions"] = _whole_numbers(found["actions"][()])
    return with_remarks(Dataset.from_arrays(**(found | options)), remarks)


def _read_d3rlpy_2(file: h5py.File, options: dict[str, Any]) -> Dataset:
    episodes = range(int(file["num_episodes"][()]))
    if not episodes:
        raise OffrlError("the file holds no episodes.")

    def pieces(pattern: str) -> list[np.ndarray]:
        return [file[pattern.format(episode)][()] for episode in episodes]

    # A tuple observation is saved as observations_<episode>_<position>.
    parts = [name.removeprefix("observations_0_") for name in file if name.startswith("observations_0_")]
    observations: Any = {part: columns.Pieces(pieces(f"observations_{{}}_{part}"), "observations") for part in parts}
    actions = pieces("actions_{}")
    ends = np.concatenate([np.arange(len(episode)) == len(episode) - 1 for episode in actions])
    terminals = ends.copy()
    terminals[ends] = pieces("terminated_{}")
    found: dict[str, Any] = {
        "observations": observations or columns.Pieces(pieces("observations_{}"), "observations"),
        "actions": np.concatenate(actions),
        "rewards": np.concatenate(pieces("rewards_{}")),
        "terminals": terminals,
        "timeouts": ends,
    }
    return Dataset.from_arrays(**(found | options))


def _whole_numbers(actions: np.ndarray) -> np.ndarray:
    if (strays := np.argwhere(columns.as_float32(actions, "actions") % 1 != 0)).size:
        raise OffrlError(f"actions, row {strays[0, 0]}: the file declares discrete actions, but this is a fraction.")
    return actions.astype(np.int64)
