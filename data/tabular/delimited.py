"""CSV and its kin. The header settles the delimiter, and Arrow parses the rows."""

import codecs
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from offrl.data.errors import OffrlError
from offrl.data.tabular import formulas, grids, totals
from offrl.data.tabular.cells import as_numpy, holds
from offrl.data.tabular.roles import Style
from offrl.data.tabular.sheet import NOT_DECODED, Sheet

DELIMITERS = ",;\t|"
BLOCK_BYTES = 2**24  # the longest row
BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    first_line: int  # from 0
    end_line: int
    spaced: bool = False  # whether a space may stand before a cell's opening quote
    loose: bool = False  # whether a space follows most lines' delimiters


def encoding_of(path: Path, style: Style) -> str:
    with pa.input_stream(str(path)) as file:
        start = file.read(4)
    return next((name for name, marks in BYTE_ORDER_MARKS.items() if start.startswith(marks)), style.encoding)


def open_text(path: Path, style: Style) -> io.TextIOWrapper:
    encoding = encoding_of(path, style)
    return io.TextIOWrapper(pa.input_stream(str(path)), "utf-8-sig" if encoding == "utf-8" else encoding)


def from_delimited(path: Path, style: Style, wanted: Sequence[str]) -> Sheet:
    header = _find_header(path, style, wanted)
    table, odd = _read_rows(path, style, header)
    numbers = np.arange(table.num_rows + len(odd)) + header.end_line + 1
    numbers = np.delete(numbers, [row.number - header.end_line - 1 for row in odd])
    broken = [column for column in table.columns if holds(column, "\n\r")]
    if broken or any("\n" in row.text or "\r" in row.text for row in odd):
        _check_quotes(path, style, header)
    for column in broken:
        _check_swallowed_rows(column, numbers, header)
    skipped = {"Lines above the header": header.first_line} | _count_odd_rows(odd, table, numbers, header)
    table = pa.table(list(map(formulas.unescaped_column, table.columns)), table.column_names)
    names = list(map(formulas.unescaped, header.names))
    return grids.sheet_of_grid(names, table, numbers, style, skipped, delimiter=header.delimiter)


def _read_rows(path: Path, style: Style, header: Header) -> tuple[Any, list[Any]]:
    """A table of text, and the rows that have another number of cells than the header."""
    odd: list[Any] = []
    keys = list(map(str, range(len(header.names))))
    encoding = "utf-8" if header.spaced else encoding_of(path, style)

    def odd_row(row: Any) -> str:
        odd.append(row)
        return "skip"

    def read(threads: bool) -> Any:
        return arrow_csv.read_csv(
            _without_spaces(path, style, header) if header.spaced else pa.input_stream(str(path)),
            arrow_csv.ReadOptions(
                use_threads=threads,
                block_size=BLOCK_BYTES // 8 if threads else BLOCK_BYTES,
                skip_rows=header.end_line,
                column_names=keys,
                encoding=encoding,
            ),
            arrow_csv.ParseOptions(
                delimiter=header.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=None if threads else odd_row,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        )

    # Only a single thread knows an odd row's number, or may call into Python.
    if encoding == "utf-8" and not header.spaced:
        with contextlib.suppress(pa.ArrowInvalid):
            return read(threads=True), []
    try:
        return read(threads=False), odd
    except pa.ArrowInvalid:
        _check_quotes(path, style, header)
        raise


def _find_header(path: Path, style: Style, wanted: Sequence[str]) -> Header:
    """The rows' own cells are no guide to the delimiter, since decimal commas outnumber semicolons."""
    with open_text(path, style) as file:
        lines = list(itertools.islice(file, grids.TITLE_LINES))
    if not any(map(str.strip, lines)):
        raise OffrlError("the file is empty.")
    if "\0" in lines[0]:
        raise OffrlError(NOT_DECODED.replace("cp1252", "utf-16-le"))
    stated = re.fullmatch(r'(?i)"?sep=([ -~\t])"?\n', lines[0])
    delimiters = style.delimiter or (stated[1] if stated else DELIMITERS)

    def record(start: int, delimiter: str) -> Header:
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=delimiter != " ")
        with contextlib.suppress(csv.Error):
            return Header(next(reader), delimiter, start, start + reader.line_num)
        return Header([], delimiter, start, start + 1)

    def fit(header: Header) -> tuple[int, int]:
        return grids.header_fit(header.names, wanted)

    candidates = [max((record(start, each) for each in delimiters), key=fit) for start in range(len(lines))]
    header = candidates[grids.find_header(list(map(fit, candidates)))]
    spaced = any(f'{header.delimiter} "' in line for line in lines[header.first_line :])
    loose = [line.count(f"{header.delimiter} ") >= len(header.names) - 1 for line in lines[header.first_line :]]
    return header._replace(spaced=spaced, loose=2 * sum(loose) > len(loose))


def _unclosed(row: int) -> OffrlError:
    return OffrlError(f'row {row} opens a quote (") that it does not close; close it, or remove it.')


def _check_quotes(path: Path, style: Style, header: Header) -> None:
    """Arrow reads an unclosed quote as one cell that holds the rest of the file."""
    with open_text(path, style) as file:
        for _ in _records(itertools.islice(file, header.end_line, None), header):
            pass


def _records(lines: Iterable[str], header: Header) -> Iterator[list[str]]:
    row = header.end_line + 1
    try:
        for cells in csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True):
            yield cells
            row += 1
    except csv.Error:
        raise _unclosed(row) from None


def _without_spaces(path: Path, style: Style, header: Header) -> io.BytesIO:
    """Arrow takes a quote that follows a space for part of the text."""
    tight = io.StringIO()
    with open_text(path, style) as file:
        tight.writelines(itertools.islice(file, header.end_line))
        csv.writer(tight, delimiter=header.delimiter).writerows(_records(file, header))
    return io.BytesIO(tight.getvalue().encode())


def _check_swallowed_rows(column: Any, numbers: np.ndarray, header: Header) -> None:
    """A second stray quote closes the first. The cell between them has about a row's delimiters for each line.

    Those before a space are prose, unless the file writes its own that way.
    """
    expected = as_numpy(pc.count_substring_regex(column, r"[\r\n]\s*")) * (len(header.names) - 1)
    counts = as_numpy(pc.count_substring(column, header.delimiter))
    tight = counts if header.loose else counts - as_numpy(pc.count_substring(column, f"{header.delimiter} "))
    alike = (np.abs(tight - expected) <= expected / 4) | ((counts == expected) & (2 * tight >= counts))
    if (rows := np.flatnonzero((expected > 0) & alike)).size:
        raise _unclosed(numbers[rows[0]])


def _count_odd_rows(odd: Sequence[Any], table: Any, numbers: np.ndarray, header: Header) -> dict[str, int]:
    """Rows with another number of cells than the header must be empty, or stand below the table."""
    written = [row for row in odd if row.text.strip(f" \t\x1a{header.delimiter}")]
    if written:
        counts = np.sum([as_numpy(pc.not_equal(column, "")) for column in table.columns], 0)
        filled = numbers[counts > (len(header.names) > 2)]  # a remark may be padded to the table's width
        last = filled[-1] if filled.size else header.end_line
    for row in written:
        cells = next(csv.reader(row.text.splitlines()[:1], delimiter=header.delimiter), [""])
        padded = cells + [""] * (len(header.names) - len(cells))
        total = re.match(totals.TOTAL, cells[0], re.IGNORECASE)
        if not (filled.size and row.number > last and (total or grids.is_footer(padded, row.number > last + 1))):
            raise OffrlError(
                f"row {row.number} has {row.actual_columns} cells, and the header in row {header.first_line + 1} has "
                f"{len(header.names)}; fix the row, or set delimiter if it is not {header.delimiter!r}."
            )
    return {"Empty rows": len(odd) - len(written), "Lines below the table": len(written)}
