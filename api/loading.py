"""`offrl.load`."""

import os
from typing import Any

from offrl.data import Dataset
from offrl.data.errors import OffrlError
from offrl.data.readers import read
from offrl.envs import DEMO_PREFIX


def load(source: str | os.PathLike[str], **options: Any) -> Dataset:
    """Opens a built-in log ("demo/pendulum"), a Minari id or folder, an HDF5 file or an .npz file.

    `options` are the keyword options of `Dataset.from_arrays`, such as `action_bounds` or `episode_ends`.
    """
    if not isinstance(source, str | os.PathLike):
        raise OffrlError(f"Cannot load a {type(source).__name__}; give a path or an id, or use Dataset.from_arrays.")
    if isinstance(source, str) and source.startswith(DEMO_PREFIX) and not os.path.exists(source):
        from offrl.envs.demo import demo_log

        if given := [option for option, value in options.items() if value is not None]:
            raise OffrlError(f"Built-in logs take no options; drop {', '.join(given)}.")
        return demo_log(source)
    return read(source, **options)
