"""A DataFrame as CSV that a spreadsheet opens safely, and that offrl reads back the same."""

import json
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.tabular import formulas
from offrl.data.tabular.cells import holds
from offrl.data.tabular.sheet import flattened, in_parallel

ROWS_AT_ONCE = 2**16
EXPONENTS_FROM = 1e10  # in Arrow, which would so respell a long id


def as_csv(table: pd.DataFrame, delimiter: str = ",", decimal: str = ".") -> bytes:
    """A nested field gets a column, a list becomes JSON, and text that a spreadsheet would run gets an apostrophe."""
    columns = _flat(table)

    def lines(texts: list[Any]) -> bytes:
        cells = [_quoted(each, delimiter) for each in texts]
        rows = pc.binary_join_element_wise(*cells, delimiter, null_handling="replace")
        whole = pa.ListArray.from_arrays([0, len(rows)], pa.chunked_array(rows).combine_chunks())
        return bytes(pc.binary_join(whole, "\r\n")[0].as_buffer()) + b"\r\n"

    def block(start: int) -> bytes:
        return lines([_texts(cells.iloc[start : start + ROWS_AT_ONCE], decimal) for cells in columns.values()])

    header = lines([pa.array([formulas.escaped(str(name))]) for name in columns])
    return b"".join([header, *in_parallel(block, range(0, len(table), ROWS_AT_ONCE), len(table))])


def _flat(table: pd.DataFrame) -> dict[Any, pd.Series]:
    columns: dict[Any, pd.Series] = {}
    for name, cells in table.items():
        if cells.dtype == object and any(isinstance(cell, dict) for cell in cells):
            fields = pd.DataFrame([dict(flattened({name: cell})) for cell in cells], table.index, dtype=object)
            # Where a parent is null, so are its fields.
            columns |= {key: fields[key] for key in fields if not fields.columns.str.startswith(f"{key}.").any()}
        else:
            columns[name] = cells
    return columns


def _texts(cells: pd.Series, decimal: str) -> Any:
    if isinstance(cells.dtype, pd.StringDtype):
        return formulas.escaped_column(pa.array(cells).cast(pa.string()))
    if cells.dtype.kind in "iu":
        return pa.array(cells).cast(pa.string())
    if cells.dtype.kind == "f" and cells.dtype.itemsize > 2 and not (cells.abs() >= EXPONENTS_FROM).any():
        numbers = pa.array(cells)
        texts = numbers.cast(pa.string())
        if pc.any(pc.equal(pc.floor(numbers), numbers)).as_py():  # without a fraction, 2.0 would be read as a code
            texts = pc.replace_substring_regex(texts, r"^(-?\d+)$", r"\1.0")
        return texts if decimal == "." else pc.replace_substring(texts, ".", decimal)
    return pa.array([_text(cell, decimal) for cell in cells.tolist()], pa.string())


def _text(cell: Any, decimal: str) -> str | None:
    if isinstance(cell, list | np.ndarray):
        return json.dumps(cell, ensure_ascii=False, default=lambda item: getattr(item, "tolist", item.__str__)())
    if pd.isna(cell):
        return None
    return str(cell).replace(".", decimal) if isinstance(cell, float) else str(formulas.escaped(cell))


def _quoted(texts: Any, delimiter: str) -> Any:
    """Arrow's own writer would quote all text, numbers that were read as text included."""
    if not holds(texts, special := f'{delimiter}"\r\n'):
        return texts
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(texts, f"[{special}]"), quoted, texts)
