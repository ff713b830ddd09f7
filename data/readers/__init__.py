"""One reader per file format. None needs an environment, and none unpickles."""

import inspect
import os
import re
from pathlib import Path
from typing import Any

from offrl.data.dataset import Dataset
from offrl.data.errors import OffrlError, unknown
from offrl.data.readers.hdf5 import read_hdf5
from offrl.data.readers.npz import read_npz

READERS = {".h5": read_hdf5, ".hdf5": read_hdf5, ".hdf": read_hdf5, ".npz": read_npz}
MINARI_ID = re.compile(r"\w[-\w]*(/[-\w]+)*-v\d+")
OPTIONS = [
    name
    for name, parameter in inspect.signature(Dataset.from_arrays).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
]


def read(source: str | os.PathLike[str], **options: Any) -> Dataset:
    """Reads a file, a Minari folder or a Minari id. `options` are the keyword options of `Dataset.from_arrays`."""
    for option in options.keys() - OPTIONS:
        raise unknown("option", option, OPTIONS)
    name, path = os.fspath(source), Path(source).expanduser()
    options = {"name": name} | {option: value for option, value in options.items() if value is not None}
    try:
        if path.is_dir() or (not path.exists() and MINARI_ID.fullmatch(name)):
            from offrl.data.readers.minari import fetch_minari, read_minari

            return read_minari(path if path.is_dir() else fetch_minari(name), options)
        if not path.exists():
            raise OffrlError("there is no such file or folder; check the path, or give a Minari id.")
        if path.suffix.lower() not in READERS:
            raise OffrlError(f"cannot read this kind of file; give a Minari folder or one of {', '.join(READERS)}.")
        return READERS[path.suffix.lower()](path, options)
    except OffrlError as error:
        raise OffrlError(f"{name}: {error}") from None
