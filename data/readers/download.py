"""Fetches a Minari dataset by its id, and again if an earlier download was interrupted."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import h5py
import minari
from minari.storage.datasets_root_dir import get_dataset_path

from offrl.data.errors import OffrlError


def fetch_minari(dataset_id: str) -> Path:
    """The local folder of a Minari id, downloaded first unless it is there whole."""
    folder = get_dataset_path(dataset_id)
    if not folder.exists():
        _download(dataset_id, "this is no local path")
    elif _is_partial(folder / "data"):
        # Minari skips a folder that exists. What it held comes back, unless the download replaces it.
        aside = Path(tempfile.mkdtemp(dir=folder.parent, prefix=f".{folder.name}."))
        earlier = folder.replace(aside / "earlier")
        try:
            _download(dataset_id, f"the copy in {folder} is incomplete")
        finally:
            _restore(earlier, folder)
            aside.rmdir()
    return folder


def _download(dataset_id: str, reason: str) -> None:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            minari.download_dataset(dataset_id)
    except Exception as error:
        raise OffrlError(
            f"{reason}, and Minari could not download it ({error}); check the id and the network."
        ) from error


def _restore(earlier: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=earlier.parent) as discarded:
        if _is_partial(folder / "data"):
            if folder.exists():
                folder.replace(Path(discarded, "attempt"))
            earlier.replace(folder)
            return
        for entry in list(earlier.iterdir()):
            if not (folder / entry.name).exists():
                entry.replace(folder / entry.name)
        earlier.replace(Path(discarded, "earlier"))


def _is_partial(data: Path) -> bool:
    try:
        metadata = json.loads((data / "metadata.json").read_bytes())
        if metadata.get("data_format", "hdf5") == "hdf5":
            h5py.File(data / "main_data.hdf5", "r").close()  # which checks the file's length
            return False
        folders = (data / str(episode) for episode in range(metadata.get("total_episodes", 0)))
        return not all(any(file.suffix != ".json" for file in folder.iterdir()) for folder in folders)
    except PermissionError, BlockingIOError:  # the copy may be whole
        return False
    except OSError, ValueError:
        return True
