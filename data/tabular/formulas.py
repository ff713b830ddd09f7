"""The apostrophe that keeps a spreadsheet from running a CSV cell, put on and taken off again."""

import contextlib
import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.tabular.cells import SAMPLE, holds

# Text that already has such apostrophes gets one more, so that taking one off is always right.
_FORMULA = re.compile(r"'*(?![-+](\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\Z)(\s*[=+\-@]|[\t\r])")


def escaped(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def escaped_column(cells: Any) -> Any:
    """Numbers, which may start with a sign, need none."""
    with contextlib.suppress(pa.ArrowInvalid):
        numbers = pc.replace_substring(cells, ",", ".") if holds(cells, ",") else cells
        # A cast fails only after its last cell.
        if all(pc.all(pc.is_finite(each.cast(pa.float64()))).as_py() for each in (numbers[:SAMPLE], numbers)):
            return cells
    coded = pa.chunked_array(cells).dictionary_encode().combine_chunks()
    return pa.array(list(map(escaped, coded.dictionary.to_pylist())), pa.string()).take(coded.indices)


def unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def unescaped_column(cells: Any) -> Any:
    if not (holds(cells, "'") and pc.any(pc.starts_with(cells, "'")).as_py()):
        return cells
    return pa.array(list(map(unescaped, cells.to_pylist())), pa.string())
