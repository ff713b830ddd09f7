"""The apostrophe that keeps a spreadsheet from running a CSV cell, put on and taken off again."""

import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

# Text that already has such apostrophes gets one more, so that taking one off is always right.
_FORMULA = re.compile(r"'*(?![-+](\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\Z)(\s*[=+\-@]|[\t\r])")


def escaped(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def unescaped_column(cells: Any) -> Any:
    if not pc.any(pc.starts_with(cells, "'")).as_py():
        return cells
    return pa.array(list(map(unescaped, cells.to_pylist())), pa.string())
