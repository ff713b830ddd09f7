"""Keeps the suite's logs in the user's cache folder, under a digest of all that decides them."""

import contextlib
import hashlib
import io
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from offrl.data import Dataset
from offrl.data.outputs import cache_folder, made_cache_folder
from offrl.envs.pool import make_env
from offrl.envs.recording import dataset_in
from offrl.runtime.storage import files, releases

DECIDED_BY = ("offrl", "gymnasium", "mujoco")


def cached(name: str, seed: int, env: str, make: Callable[[], Dataset]) -> Dataset:
    """A copy that is damaged is made again, and a cache that cannot be written costs only time."""
    versions = hashlib.sha256(repr([releases.versions().get(each) for each in DECIDED_BY]).encode()).hexdigest()
    path = cache_folder() / "suite" / f"{name}-{seed}-{versions[:12]}.npz"
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return _read(path, env)
    data = make()
    with contextlib.suppress(OSError):
        made_cache_folder()
        files.write_bytes(path, _packed(data))
    return data


def _packed(data: Dataset) -> bytes:
    columns = ("observations", "next_observations", "actions", "rewards", "terminals", "timeouts")
    np.savez(archive := io.BytesIO(), **{column: getattr(data, column) for column in columns})
    return archive.getvalue()


def _read(path: Path, env: str) -> Dataset:
    with path.open("rb") as file, contextlib.closing(make_env(env)) as instance:
        return dataset_in(instance, **np.lib.npyio.NpzFile(file, allow_pickle=False))
