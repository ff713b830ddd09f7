"""What tables that people save have around their rows: titles, repeated headers, totals and footers."""

import dataclasses
import fnmatch
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.tabular import totals
from offrl.data.tabular.cells import as_numpy
from offrl.data.tabular.roles import Style
from offrl.data.tabular.sheet import Sheet, plain

TITLE_LINES = 50  # the most that may stand above the header
FOOTER_LINES = 20
PROSE = r"^\s*(#|```|\(\d+ rows?\)|.*[^\W\d][:.,]? +\S|.*\d +[^\W\d])"


def header_fit(cells: Sequence[str], wanted: Sequence[str]) -> tuple[int, int]:
    """How many of the wanted names a line has, and how many cells."""
    names = [plain(cell) for cell in cells if cell.strip()]
    return sum(plain(name) in names or bool(fnmatch.filter(names, plain(name))) for name in wanted), len(names)


def find_header(fits: Sequence[tuple[int, int]]) -> int:
    """The first of the lines that have the most wanted names, and are not much narrower than the table."""
    widest = max(width for _, width in fits)
    return max(range(len(fits)), key=lambda line: (fits[line][0], fits[line][1] > max(1, widest / 2)))


def is_footer(cells: Sequence[str], set_apart: bool) -> bool:
    """For a line after the last row: a remark in one cell, or in several after an empty line."""
    filled = [cell for cell in cells if cell.strip()]
    return bool(re.match(PROSE, cells[0])) and (len(filled) == 1 or (set_apart and 2 * len(filled) <= len(cells)))


def sheet_of_grid(
    names: Sequence[str], table: Any, numbers: np.ndarray, style: Style, skipped: dict[str, int], **more: Any
) -> Sheet:
    """From the text below a header, and each row's number. `skipped` counts the lines that are already left out."""
    skipped = dict(skipped)
    for what, find in (
        ("Empty rows", lambda rows, _: _rows_of([""] * len(names), rows)),
        ("Repeats of the header", lambda rows, _: _rows_of(names, rows)),
        ("Lines below the table", _footers),
        ("Rows of totals", lambda rows, _: totals.find_totals(rows)),
    ):
        if table.num_rows and (found := find(table, numbers)).any():
            table, numbers = table.filter(~found), numbers[~found]
            skipped[what] = skipped.get(what, 0) + int(found.sum())
    remarks = tuple(f"{what} were left out: {count:,}." for what, count in skipped.items() if count)
    fields = [pa.field(name, pa.string()) for name in names]
    return Sheet.of(fields, table.column, table.num_rows, style, numbers=numbers, remarks=remarks, **more)


def _rows_of(cells: Sequence[str], table: Any) -> np.ndarray:
    same = np.ones(table.num_rows, bool)
    for cell, column in zip(cells, table.columns, strict=True):
        if same.any():  # a file that was appended to another brings its byte-order mark
            same &= as_numpy(pc.equal(pc.utf8_trim(column, characters=" \t\xa0\ufeff"), cell.strip()))
    return same


def _row(table: Any, row: int) -> list[str]:
    return [column[row].as_py().strip() for column in table.columns]


def _footers(table: Any, numbers: np.ndarray) -> np.ndarray:
    found = np.zeros(table.num_rows, bool)
    for row in range(table.num_rows - 1, 0, -1)[: FOOTER_LINES if table.num_columns > 2 else 0]:
        if not is_footer(_row(table, row), numbers[row] > numbers[row - 1] + 1):
            break
        found[row] = True
    return found


def without_totals(sheet: Sheet) -> Sheet:
    """For a typed table that was made from a spreadsheet, and ends in its row of totals."""
    labels = (sheet.readers[name]()[-1].as_py() for name in sheet.names[: totals.LABEL_COLUMNS])
    if not re.match(totals.TOTAL, str(next(filter(None, labels), "")), re.IGNORECASE):
        return sheet
    texts = [totals.as_text(sheet.readers[name]()) for name in sheet.names]
    if (kept := ~totals.find_totals(pa.table(texts, sheet.names))).all():
        return sheet
    return dataclasses.replace(
        sheet,
        readers={name: lambda read=read: read().filter(kept) for name, read in sheet.readers.items()},  # type: ignore[misc]
        rows=int(kept.sum()),
        numbers=(np.arange(sheet.rows) if sheet.numbers is None else sheet.numbers)[kept],
        remarks=(*sheet.remarks, f"Rows of totals were left out: {np.count_nonzero(~kept):,}."),
    )
