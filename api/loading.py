"""`offrl.load`."""

import os
from typing import Any

from offrl.data import Dataset
from offrl.data.errors import OffrlError
from offrl.data.readers import read
from offrl.data.tabular.roles import Columns
from offrl.envs import BUILT_IN


def load(source: Any, columns: Columns | None = None, **options: Any) -> Dataset:
    """Opens a built-in log, a Minari id or folder, a LeRobot folder, an HDF5 or .npz file, or a table.

    A path may be a gs:// or s3:// URL. Built-in logs are named like "demo/pendulum" or "suite/hopper-medium",
    and "suite/hopper-medium:2" has the seed 2.

    A table is a CSV, TSV, Excel, Parquet or JSON file, a folder of Parquet parts, or a DataFrame. `columns`, a dict
    or a TOML file, gives its columns' roles. `options` are the keyword options of `Dataset.from_arrays`, such as
    `action_bounds`, and for tables `delimiter`, `decimal`, `encoding`, `missing`, `date_format` and `sheet`.

    robomimic files and LeRobot folders also take `keys`, the names of the observations; `extras`, those of further
    arrays; `subset`, a mask or a split; and `image_size`, the height and width to which frames are resized.
    """
    if not isinstance(source, str | os.PathLike) and not hasattr(source, "columns"):
        raise OffrlError(
            f"Cannot load a {type(source).__name__}; give a path, an id or a DataFrame, or use Dataset.from_arrays."
        )
    if isinstance(source, str) and source.startswith(BUILT_IN) and not os.path.exists(source):
        from offrl.runtime.suite import built_in_log

        if given := [option for option, value in {"columns": columns, **options}.items() if value is not None]:
            raise OffrlError(f"Built-in logs take no options; drop {', '.join(given)}.")
        return built_in_log(source)
    return read(source, columns, **options)
