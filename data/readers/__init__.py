"""One reader per file format. None needs an environment, and none unpickles."""

import inspect
import os
import re
from pathlib import Path
from typing import Any

from offrl.data import stores
from offrl.data.dataset import Dataset
from offrl.data.errors import OffrlError, unknown
from offrl.data.readers.hdf5 import read_hdf5
from offrl.data.readers.npz import read_npz
from offrl.data.readers.robots import ROBOT_OPTIONS, refuse_robot_options
from offrl.data.tabular import SUFFIXES, is_table
from offrl.data.tabular.roles import STYLE_OPTIONS, Columns

READERS = {".h5": read_hdf5, ".hdf5": read_hdf5, ".hdf": read_hdf5, ".npz": read_npz}
MINARI_ID = re.compile(r"\w[-\w]*(/[-\w]+)*-v\d+")
OPTIONS = [
    name
    for name, parameter in inspect.signature(Dataset.from_arrays).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
] + list(ROBOT_OPTIONS)


def read(source: Any, columns: Columns | None = None, **options: Any) -> Dataset:
    """Reads a file, a DataFrame, a LeRobot or Minari folder, or a Minari id. `options` are as for `offrl.load`."""
    in_memory = not isinstance(source, str | os.PathLike)
    name, path = ("the table", Path()) if in_memory else (os.fspath(source), stores.local(source))
    options = {"name": name} | {option: value for option, value in options.items() if value is not None}
    for option in options.keys() - {*OPTIONS, *STYLE_OPTIONS}:
        raise unknown("option", option, [*OPTIONS, *STYLE_OPTIONS])
    try:
        if not (path.exists() or MINARI_ID.fullmatch(name)):
            raise OffrlError("there is no such file or folder; check the path, or give a Minari id.")
        lerobot = not in_memory and (path / "meta" / "info.json").is_file()
        if not lerobot and READERS.get(path.suffix.lower()) is not read_hdf5:
            refuse_robot_options(options)
        if in_memory or (not lerobot and is_table(path)):
            from offrl.data.tabular.reader import read_table

            return read_table(source if in_memory else path, columns, options)
        if path.is_file() and path.suffix.lower() not in READERS:
            kinds = ", ".join([*READERS, *SUFFIXES])
            raise OffrlError(
                f"cannot read this kind of file; give a Minari, LeRobot or Parquet folder, or one of {kinds}."
            )
        for option in (options.keys() - OPTIONS) | ({"columns"} if columns else set()):
            raise OffrlError(f"{option} is for tables, and this is none; drop it.")
        if lerobot:
            from offrl.data.readers.lerobot import read_lerobot

            return read_lerobot(path, options)
        if path.is_file():
            return READERS[path.suffix.lower()](path, options)
        from offrl.data.readers.download import fetch_minari
        from offrl.data.readers.minari import read_minari

        return read_minari(path if path.is_dir() else fetch_minari(name), options)
    except OffrlError as error:
        raise OffrlError(f"{name}: {error.line}", error.example) from None
