"""What text files and workbooks have around their rows: titles, repeated headers, totals and footers."""

import contextlib
import fnmatch
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.errors import OffrlError
from offrl.data.tabular import numerals
from offrl.data.tabular.cells import Column, as_numpy
from offrl.data.tabular.numerals import Numerals
from offrl.data.tabular.roles import Style
from offrl.data.tabular.sheet import Sheet, plain

TITLE_LINES = 50  # the most that may stand above the header
FOOTER_LINES = 20
SEARCHED_ROWS = 100_000  # a longer table is searched for subtotals only if it ends in a total
_TOTAL = "(sub-?)?tota(ls?|le|al|lt|ux)|sum|summe|gesamt(summe|ergebnis)?|suma|somme|average|avg|mean|итого|合计|合計"
TOTAL = rf"^\s*((.+ )?total|total general|total général|(grand )?({_TOTAL}))( \(.*\))? ?:?\s*$"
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
        ("Rows of totals", lambda rows, _: _totals(rows)),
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


def _totals(table: Any) -> np.ndarray:
    """Rows that open with a word such as Total and are unlike the others. A brand of that name stays."""
    labels = table.columns[:3]
    found = np.zeros(table.num_rows, bool)
    if table.num_rows <= SEARCHED_ROWS or any(numerals.matches(each[-FOOTER_LINES:], TOTAL).any() for each in labels):
        opening = np.ones(table.num_rows, bool)
        for column in labels:
            found |= opening & numerals.matches(column, TOTAL)
            opening &= as_numpy(pc.equal(column, ""))
    if not found.any():
        found[-1] = table.num_rows > 2 and _is_unnamed_total(_row(table, -1), table[:-1])
        return found
    others = table.filter(~found)
    if not others.num_rows:
        return ~found
    full = np.array([numerals.matches(column, r"\S").all() for column in others.columns])
    worded = np.array([numerals.matches(column, numerals.LETTER * 2).any() for column in others.columns])
    verdicts: dict[str, bool] = {}
    for row in (rows := np.flatnonzero(found)):
        if verdicts.get(label := _label(table, row), True):
            cells = _row(table, row)
            empty, own = np.array([not cell for cell in cells]), cells.index(label)
            worded_cells = sum(bool(re.search(r"[^\W\d]{2}", cell)) and not re.search(r"\d", cell) for cell in cells)
            unlike = (empty & full).any() or not worded[own] or (worded_cells <= 1 and _sums_up(cells, others))
            verdicts[label] = bool(unlike or (worded_cells <= 1 and (empty & worded).any() and len(rows) == 1))
    found[rows] = [verdicts[_label(table, row)] for row in rows]
    return found


def _is_unnamed_total(cells: Sequence[str], others: Any) -> bool:
    """A last row under a label of its own or none, which holds a sum and leaves out what every other row has."""
    if re.search(r"\d", cells[0]) or pc.any(pc.equal(others[0], cells[0])).as_py():
        return False
    blanks = (column for cell, column in zip(cells, others.columns, strict=True) if not cell)
    unlike = "total" in cells[0].lower() or any(pc.all(pc.not_equal(column, "")).as_py() for column in blanks)
    return unlike and _sums_up(cells, others)


def _label(table: Any, row: int) -> str:
    return next(cell for cell in _row(table, row) if cell)


def _sums_up(cells: Sequence[str], others: Any) -> bool:
    """Whether one of the cells is the sum of two or more above it."""
    for cell, above in zip(cells, others.columns, strict=True):
        if Numerals.of(pa.array([cell])).readable[0]:
            with contextlib.suppress(OffrlError):
                column = Column("", pa.chunked_array([*above.chunks, [cell]]), int, Style(), lambda seen: seen)
                values = np.nan_to_num(column.cleaned().numbers(np.float64))
                if np.count_nonzero(values[:-1]) > 1 and values[-1] and np.isclose(values[:-1].sum(), values[-1]):
                    return True
    return False
