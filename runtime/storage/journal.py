"""An expert's answers, written down as they are given, so that no question is asked twice after a kill."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.errors import OffrlError

FORMAT = 1


class Journal:
    """JSON Lines that are only ever appended to. An answer counts once its line is whole."""

    def __init__(self, path: Path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        whole = b"".join(path.read_bytes().rpartition(b"\n")[:2])
        try:
            entries = [json.loads(line) for line in whole.splitlines()]
            if any(entry["format"] > FORMAT for entry in entries):
                raise OffrlError(f"{path} has a newer format than this release's; upgrade offrl.")
            self._answers = {(entry["query"], json.dumps(entry["observation"])): entry["action"] for entry in entries}
        except OffrlError:
            raise
        except ValueError, KeyError, TypeError:
            raise OffrlError(f"A line of {path} is damaged; fix or delete that line.") from None
        self._file = path.open("ab", buffering=0)
        self._file.truncate(len(whole))

    def recall(self, query: int, parts: Mapping[str, np.ndarray]) -> Any:
        """The answer to this query if it was about this very observation, or None."""
        return self._answers.pop((query, json.dumps(_plain(parts))), None) if self._answers else None

    def record(self, query: int, parts: Mapping[str, np.ndarray], action: np.ndarray) -> None:
        entry = {"format": FORMAT, "query": query, "observation": _plain(parts), "action": action.tolist()}
        self._file.write(f"{json.dumps(entry)}\n".encode())

    def close(self) -> None:
        self._file.close()


def _plain(parts: Mapping[str, np.ndarray]) -> Any:
    listed = {name: part.tolist() for name, part in parts.items()}
    return listed.get("", listed)
