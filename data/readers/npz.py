"""NumPy archives. Arrays named like `observations/pos` or `observations.pos` make a dict observation."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.dataset import Dataset
from offrl.data.errors import OffrlError
from offrl.data.readers.flat import read_flat, whole_file


def read_npz(path: Path, options: dict[str, Any]) -> Dataset:
    with whole_file(), path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        return read_flat(_Archive(archive), options)


class _Archive(Mapping[str, Any]):
    """Groups an archive's arrays by prefix, and opens only those that are asked for."""

    def __init__(self, archive: Any):
        self._archive = archive
        self._groups: dict[str, dict[str, str]] = {}
        for name in archive:
            group, *part = re.split(r"[./]", name, maxsplit=1)
            self._groups.setdefault(group, {})["".join(part)] = name

    def __getitem__(self, group: str) -> Any:
        parts = {part: self._open(name) for part, name in self._groups[group].items()}
        return parts.get("", parts)

    def __contains__(self, group: object) -> bool:
        return group in self._groups

    def __iter__(self) -> Iterator[str]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def _open(self, name: str) -> np.ndarray:
        try:
            return self._archive[name]
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise OffrlError(
                f"{name!r} is pickled, and unpickling could run code; save it as a plain numeric or text array."
            ) from None
