"""Excel and OpenDocument workbooks, which calamine reads."""

import dataclasses
import datetime
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import python_calamine as calamine

from offrl.data.errors import OffrlError, unknown
from offrl.data.tabular import grids
from offrl.data.tabular.roles import Style
from offrl.data.tabular.sheet import Sheet, cell_text


def from_workbook(path: Path, style: Style, wanted: Sequence[str]) -> Sheet:
    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            page = _chosen_sheet(book, style.sheet, wanted)
            rows = page.to_python(preserve_errors=True)
    except calamine.CalamineError as error:
        raise OffrlError(f"it cannot be read as a workbook ({error}); save it again, without a password.") from None
    if not rows:
        raise OffrlError("the sheet is empty.")
    header, (top, left) = grids.find_header(_fits(rows, wanted)), page.start or (0, 0)
    for (start, column), (end, _) in page.merged_cell_ranges or ():
        # A label that is merged down a column holds for each row. A number may be their sum, and is not repeated.
        merged, place = rows[start - top : end - top + 1] if start > top + header else [], column - left
        if merged and 0 <= place < len(merged[0]) and not isinstance(merged[0][place], int | float):
            for row in merged:
                row[place] = merged[0][place]
    names, body = list(map(_text, rows[header])), rows[header + 1 :]
    texts = [pa.array([_text(row[column]) for row in body], pa.string()) for column in range(len(names))]
    first = top + header + 2
    table, skipped = pa.table(texts, list(map(str, range(len(names))))), {"Lines above the header": header}
    sheet = grids.sheet_of_grid(names, table, np.arange(len(body)) + first, style, skipped)

    def typed(column: int, text: Any) -> Any:
        """A column of true numbers has no marks to misread."""
        cells = [body[sheet.row_number(row) - first][column] for row in range(sheet.rows)]
        if not all(type(cell) in (int, float) or cell == "" for cell in cells):
            return text()
        whole = all(cell == "" or (cell % 1 == 0 and abs(cell) < 2**63) for cell in cells)
        return pa.array([None if cell == "" else int(cell) if whole else float(cell) for cell in cells])

    places = {name.strip(): column for column, name in enumerate(names)}
    readers = {name: functools.partial(typed, places[name], text) for name, text in sheet.readers.items()}
    return dataclasses.replace(sheet, readers={name: functools.cache(read) for name, read in readers.items()})


def _chosen_sheet(book: Any, name: str | None, wanted: Sequence[str]) -> Any:
    """The one that is named, or else the only one that has the wanted columns."""
    if name is not None:
        if name not in book.sheet_names:
            raise unknown("sheet", name, book.sheet_names)
        return book.get_sheet_by_name(name, load_merged_cells=True)
    names = [each.name for each in book.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
    pages = [book.get_sheet_by_name(each, load_merged_cells=True) for each in names]
    hits = [max(_fits(page.to_python(nrows=grids.TITLE_LINES), wanted), default=(-1, 0))[0] for page in pages]
    best = [page for page, own in zip(pages, hits, strict=True) if own == max(hits)]
    if len(best) > 1 and max(hits) >= 0:
        listed = ", ".join(repr(page.name) for page in best)
        raise OffrlError(f'the sheets {listed} could each be the log; choose one, as in sheet = "{best[0].name}".')
    return best[0]


def _fits(rows: Sequence[Sequence[Any]], wanted: Sequence[str]) -> list[tuple[int, int]]:
    return [grids.header_fit(list(map(_text, row)), wanted) for row in rows[: grids.TITLE_LINES]]


def _text(cell: Any) -> str:
    if isinstance(cell, calamine.CellError):
        return cell.value
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
    return cell_text(cell)
