"""The policy format: a folder with policy.json and one .npz of parameters.

The arrays' file is named by its content and policy.json is replaced last, so an interrupted save leaves the
previous policy whole.
"""

import io
import json
import os
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data import stores
from offrl.data.errors import OffrlError
from offrl.data.outputs import writable
from offrl.runtime.devices import trees
from offrl.runtime.storage import files

FORMAT = 4
KINDS = {"policy", "model", "reward"}  # dynamics models and learned rewards are stored in the same way
REQUIRED = {"arrays", "mode", "epsilon", "algorithm", "builtin", "config", "spec", "codec"}


def _arrays_path(folder: Path, digest: str) -> Path:
    return folder / f"params-{digest[:16]}.npz"


def checked(path: str | os.PathLike[str], what: str = "policy") -> Path:
    """A folder in which saving would replace nothing but an earlier one of this kind."""
    folder = writable(path, f"{what}'s folder", Path.is_dir)
    writable(folder / f"{what}.json", what, _is_own)
    for other in (other for other in KINDS - {what} if (folder / f"{other}.json").exists()):
        raise OffrlError(f"{folder} holds a {other}; save the {what} in a folder of its own.")
    return folder


def _is_own(description: Path) -> bool:
    return files.holds_keys(description, "format", "arrays", "config", "codec")


def write(
    path: str | os.PathLike[str], description: dict[str, Any], arrays: dict[str, np.ndarray], what: str = "policy"
) -> None:
    folder = checked(path, what)
    digest, archive, named = trees.digest(arrays), io.BytesIO(), folder / f"{what}.json"
    earlier = json.loads(named.read_bytes())["arrays"] if named.exists() else digest
    np.savez(archive, **arrays)  # type: ignore[arg-type]
    files.write_bytes(_arrays_path(folder, digest), archive.getvalue())
    files.write_json(named, {"format": FORMAT, "arrays": digest, **description})
    if earlier != digest and re.fullmatch("[0-9a-f]{64}", str(earlier)):
        _arrays_path(folder, earlier).unlink(missing_ok=True)


def read(
    path: str | os.PathLike[str], what: str = "policy", required: set[str] = REQUIRED
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    folder = stores.local(path)
    if what == "policy" and (folder / "policies").is_dir() and not (folder / f"{what}.json").exists():
        raise OffrlError(f"{folder} is a run; give one of its policies, such as {folder / 'policies' / '0'}.")
    description = files.read_versioned(folder / f"{what}.json", what, FORMAT)
    try:
        with _arrays_path(folder, description["arrays"]).open("rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        whole = description.keys() >= required and trees.digest(arrays) == description["arrays"]
    except FileNotFoundError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile:
        whole = False
    if not whole:
        raise OffrlError(f"The {what} in {folder} is incomplete or damaged; copy the whole folder again.")
    return description, arrays
