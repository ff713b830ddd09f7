"""The one rule for writing: only an earlier output of the same kind is ever replaced."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from offrl.data.errors import OffrlError

URL = re.compile(r"[a-zA-Z][\w+.-]+:/")  # one slash, since `Path` drops the second
SPARE_BYTES = 2**21


def writable(
    path: str | os.PathLike[str], kind: str, is_earlier: Callable[[Path], object] = lambda path: False
) -> Path:
    """`path` as a local path, if nothing is there or `is_earlier` recognises what is. Every writer asks this first.

    `is_earlier` goes by content, never by name. It may raise on content that it cannot parse.
    """
    if URL.match(name := os.fspath(path)):
        raise OffrlError(
            f"{name} is a URL, which only a workdir may be, at gs:// or s3://; write to a local path, and copy it."
        )
    if not name.strip():
        raise OffrlError(f"The path for the {kind} is empty; give one.")
    local = Path(name).expanduser()
    for parent in (parent for parent in local.parents if os.path.lexists(parent) and not parent.is_dir()):
        raise OffrlError(f"{parent} is a file, so it cannot hold the {kind}; choose another path.")
    if os.path.lexists(local) and not _recognised(local, is_earlier):
        raise OffrlError(f"{local} already exists, and writing the {kind} would replace it; choose another path.")
    return local


def check_room(folder: Path, size: int, kind: str) -> None:
    """For libraries that fill the screen with errors, or crash, when a write fails halfway."""
    if shutil.disk_usage(folder).free < (needed := size + SPARE_BYTES):
        raise OffrlError(f"The {kind} needs {needed / 1e6:,.0f} MB in {folder}; free some disk space, and try again.")


def is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _recognised(path: Path, is_earlier: Callable[[Path], object]) -> bool:
    try:
        return (path.is_file() or path.is_dir()) and bool(is_earlier(path))
    except Exception:  # each format's parser has errors of its own
        return False


def cache_folder() -> Path:
    """For what can be made again: compiled programs and the suite's logs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "offrl")


def made_cache_folder() -> Path:
    """Compiled programs in it are run, so nobody else may write to it."""
    (folder := cache_folder()).mkdir(0o700, parents=True, exist_ok=True)
    return folder
