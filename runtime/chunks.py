"""Asks a compiled function about many rows, in bounded memory."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from offrl.data.actions import ActionSpace

CELLS, ROWS = 2**22, (64, 8192)


def in_chunks(
    function: Callable[[np.ndarray], Any], rows: np.ndarray, parts: Mapping[str, np.ndarray], space: ActionSpace
) -> Any:
    """`function` of all `rows`, whose width is that of the parts and actions. Padding keeps the shapes few."""
    width = sum(part[0].size for part in parts.values()) + space.size
    size = 2 ** int(np.ceil(np.log2(np.clip(min(CELLS / width, len(rows)), *ROWS))))
    answers = map(function, np.pad(rows, (0, -len(rows) % size), "edge").reshape(-1, size))
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[: len(rows)], *answers)
