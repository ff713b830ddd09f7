"""NumPy archives. Arrays named like `observations/pos` or `observations.pos` make a dict observation."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.dataset import Dataset
from offrl.data.readers.flat import read_flat, whole_file
from offrl.data.readers.names import Unopened


def read_npz(path: Path, options: dict[str, Any]) -> Dataset:
    with whole_file(), zipfile.ZipFile(path) as archive:
        members = [_Member(archive, name) for name in archive.namelist() if name.endswith(".npy")]
        return read_flat({member.name: member for member in members}, options)


class _Member(Unopened):
    """Only the header is read until the array is asked for."""

    def __init__(self, archive: zipfile.ZipFile, name: str):
        with archive.open(name) as file:
            first_version = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
            shape, _, dtype = read_header(file)
        self._archive, self.pickled = archive, dtype.hasobject
        # A pickled dict or list has no shape, but may hold a value for each step.
        super().__init__(name.removesuffix(".npy"), shape or ((1,) if self.pickled else ()))

    def open(self) -> np.ndarray:
        if self.pickled:
            return super().open()
        with self._archive.open(f"{self.name}.npy") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
