"""Writes that leave either the old file or the whole new one, and versioned JSON."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from offrl.data.errors import OffrlError


def write_bytes(path: Path, content: bytes) -> None:
    """For a path that `writable` has allowed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    try:
        text = json.dumps(value, indent=2)
    except TypeError as error:
        raise OffrlError(f"Cannot write {path.name} ({error}); keep settings to numbers, text and lists.") from None
    write_bytes(path, f"{text}\n".encode())


def holds_keys(path: Path, *keys: str) -> bool:
    """Whether a file is a JSON object with these keys."""
    with path.open("rb") as file:
        return file.peek(1).startswith(b"{") and json.load(file).keys() >= set(keys)


def read_versioned(path: Path, what: str, newest: int) -> dict[str, Any]:
    """A JSON object whose `format` this release can read."""
    try:
        saved: dict[str, Any] = json.loads(path.read_bytes())
        too_new = saved["format"] > newest
    except FileNotFoundError, NotADirectoryError:
        raise OffrlError(f"{path.parent} is not a saved {what}: it has no {path.name}; check the path.") from None
    except ValueError, KeyError, TypeError:
        raise OffrlError(f"{path} is damaged, or not that of an offrl {what}; restore it or check the path.") from None
    if too_new:
        raise OffrlError(f"{path.parent} has format {saved['format']}, newer than this release's; upgrade offrl.")
    return saved
