"""Finds the rows that sum up others. A brand or a category that is called Total stays."""

import contextlib
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.errors import OffrlError
from offrl.data.tabular import numerals
from offrl.data.tabular.cells import Column, as_numpy
from offrl.data.tabular.roles import Style

LABEL_COLUMNS, LAST_ROWS = 3, 20
SEARCHED_ROWS = 100_000  # a longer table is searched for subtotals only if it ends in a total
_WORDS = "(sub-?)?tota(ls?|le|al|lt|ux)|sum|summe|gesamt(summe|ergebnis)?|suma|somme|average|avg|mean|итого|合计|合計"
TOTAL = rf"^\s*(.+ total|(grand )?({_WORDS})([ :].*)?):?\s*$"
STATISTIC = r"^\s*(min(imum)?|max(imum)?|median|count|std?\.? ?(dev)?)\.?:?\s*$"


def find_totals(table: Any) -> np.ndarray:
    """In a table of text. They open with a word such as Total, or stand last under a label of their own."""
    labelled, labels = np.zeros(table.num_rows, bool), table.columns[:LABEL_COLUMNS]
    if table.num_rows <= SEARCHED_ROWS or any(numerals.matches(each[-LAST_ROWS:], TOTAL).any() for each in labels):
        opening = np.ones(table.num_rows, bool)
        for column in labels:
            labelled |= opening & numerals.matches(column, TOTAL)
            opening &= as_numpy(pc.equal(column, ""))
    found = _labelled_totals(table, labelled) if labelled.any() and not labelled.all() else np.zeros_like(labelled)
    if found[-LAST_ROWS:].any():  # other statistics count only beside a total
        below = slice(max(0, table.num_rows - LAST_ROWS), None)
        summary = found[below] | numerals.matches(labels[0][below], STATISTIC)
        block = np.logical_and.accumulate(summary[::-1])[::-1]
        found[below] |= block & (found[below] & block).any()
    if not (labelled[-1] or found[-1]) and table.num_rows > 2:
        found[-1] = _is_unlabelled_total(table.filter(~found) if found.any() else table)
    return found


def _labelled_totals(table: Any, labelled: np.ndarray) -> np.ndarray:
    """A label that recurs must sum the same column each time. A single one may be off, if its row is unlike others."""
    rows, own, others = np.flatnonzero(labelled), table.filter(labelled), table.filter(~labelled)
    cells = np.array([pc.utf8_trim_whitespace(column).to_pylist() for column in own.columns], object).T
    places = (cells != "").argmax(1)
    labels = cells[np.arange(len(rows)), places]
    sums = _sums(table, labelled, fewest=1)
    full = np.array([numerals.matches(column, r"\S").all() for column in others.columns])
    worded = np.array([numerals.matches(column, numerals.LETTER * 2).any() for column in others.columns])
    found, last = np.zeros_like(labelled), rows > np.flatnonzero(~labelled)[-1]
    for label in set(labels):
        if len(alike := np.flatnonzero(labels == label)) > 1:
            found[rows[alike]] = sums[alike].all(0).any()
            continue
        blank, (index,) = cells[alike[0]] == "", alike
        ordinary = _has_known_text(cells[index], others)
        unlike = (blank & full).any() or (last[index] and (not worded[places[index]] or (blank & worded).any()))
        found[rows[index]] = not ordinary and (unlike or 2 * sums[index].sum() > _count_numbers(cells[index]))
    return found


def _is_unlabelled_total(table: Any) -> bool:
    cells, others = [column[-1].as_py().strip() for column in table.columns], table[:-1]
    if re.search(r"\d", cells[0]) or pc.any(pc.equal(others[0], cells[0])).as_py() or _has_known_text(cells, others):
        return False
    last = np.arange(table.num_rows) == table.num_rows - 1
    if (sums := _sums(table, last, fewest=2).sum()) > 1:
        return bool(2 * sums > _count_numbers(cells))
    blanks = (column for cell, column in zip(cells, others.columns, strict=True) if not cell)
    unlike = "total" in cells[0].lower() or any(pc.all(pc.not_equal(column, "")).as_py() for column in blanks)
    return bool(unlike and sums and (not cells[0] or _sums(table, last, fewest=3).any()))


def _count_numbers(cells: Any) -> int:
    return sum(bool(re.match(r"\W*\d", cell)) for cell in cells)


def _has_known_text(cells: Any, others: Any) -> bool:
    """Whether the row has a category or an action of the other rows, after its label."""
    pairs = [(cell, column) for cell, column in zip(cells, others.columns, strict=True) if cell][1:]
    return any(re.match(r"[^\W\d]", cell) and pc.any(pc.equal(column, cell)).as_py() for cell, column in pairs)


def _sums(table: Any, summing: np.ndarray, fewest: int) -> np.ndarray:
    """For each of these rows and each column, whether it sums all other rows above, or those since the last such row.

    The sum must have `fewest` terms. For a labelled row, which needs only one, their mean counts too.
    """
    rows = np.flatnonzero(summing)
    found = np.zeros((len(rows), table.num_columns), bool)
    for index, text in enumerate(table.columns):
        if not numerals.matches(text.take(rows), r"\d").any():
            continue
        with contextlib.suppress(OffrlError):
            values = Column("", text, int, Style(), lambda seen: seen).cleaned().numbers(np.float64)
            terms = np.where(summing, 0, np.nan_to_num(values))
            above = np.cumsum([terms, terms != 0, ~summing & ~np.isnan(values)], 1)[:, rows]
            for total, count, filled in (above, np.diff(above, axis=1, prepend=0)):
                fits = np.isclose(total, values[rows], 1e-4)
                if fewest == 1 and np.ptp(terms[~summing]):
                    fits |= (filled > 2) & np.isclose(total / np.maximum(filled, 1), values[rows], 1e-3, 5e-3)
                found[:, index] |= fits & (count >= fewest) & (values[rows] != 0)
    return found


def as_text(column: Any) -> Any:
    """A typed column as `find_totals` takes it."""
    if pa.types.is_nested(column.type):
        return pc.if_else(column.is_valid(), "-", "")
    return column.cast(pa.string()).fill_null("")
