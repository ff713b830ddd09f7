"""Opens a table as named columns. The standard library finds a CSV file's delimiter, and Arrow parses it."""

import contextlib
import csv
import dataclasses
import fnmatch
import functools
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv
from pyarrow import parquet

from offrl.data.errors import OffrlError
from offrl.data.tabular import suffix_of
from offrl.data.tabular.cells import Column, as_numpy
from offrl.data.tabular.roles import Style

DELIMITERS = ",;\t|"
TITLE_LINES = 50  # the most that may stand above the header
BLOCK_BYTES = 2**24  # the longest row
RECORDS_AT_ONCE = 256


def plain(name: str) -> str:
    """A column's name without what differs from one save to the next."""
    return " ".join(name.split()).casefold()


@dataclasses.dataclass
class Sheet:
    """Columns are read when asked for. A nested field is the column `parent.child`, and a list's item `parent.0`."""

    readers: dict[str, Callable[[], Any]]
    rows: int
    style: Style
    numbers: np.ndarray | None = None  # of the rows, if they are not counted from 0
    nested: frozenset[str] = frozenset()  # the columns whose fields are columns too
    repeated: frozenset[str] = frozenset()
    remarks: tuple[str, ...] = ()

    @classmethod
    def of(cls, fields: Sequence[Any], read: Callable[[int], Any], rows: int, style: Style, **more: Any) -> Sheet:
        """From Arrow fields, and the function that reads the column at a position."""
        found: list[tuple[str, Callable[[], Any]]] = []
        nested = set()

        def add(name: str, kind: Any, reader: Callable[[], Any]) -> None:
            found.append((name, reader))
            for index, child in enumerate(kind if pa.types.is_struct(kind) else ()):
                nested.add(name)
                add(
                    f"{name}.{child.name}", child.type, functools.partial(lambda i: pc.struct_field(reader(), i), index)
                )

        for index, field in enumerate(fields):
            add(field.name.strip(), field.type, functools.partial(read, index))
        names, counts = np.unique([name for name, _ in found], return_counts=True)
        return cls(dict(found), rows, style, nested=frozenset(nested), repeated=frozenset(names[counts > 1]), **more)

    @property
    def names(self) -> list[str]:
        return [name for name in self.readers if name and name not in self.nested]

    def find(self, name: str) -> str | None:
        """The column of this name, whatever its letter case and spaces."""
        found = [name] if name in self.readers else [own for own in self.readers if plain(own) == plain(name)]
        if len(found) > 1 or (found and found[0] in self.repeated):
            raise OffrlError(f"several columns are named {name!r}; rename all but one.")
        parent, _, item = name.rpartition(".")
        if not found and item.isdigit() and (own := parent and self.find(parent)) and name in self.spread(own):
            return name
        return found[0] if found else None

    def matching(self, pattern: str) -> list[str]:
        """In the file's order. A column that has the very name wins, so that names may hold any character."""
        if (own := self.find(pattern)) is not None:
            return [own]
        return [name for name in self.names if fnmatch.fnmatchcase(plain(name), plain(pattern))]

    def spread(self, name: str) -> list[str]:
        """The columns that hold a nested column's fields or a list's items; or else just its own."""
        if name in self.nested:
            children = [each for each in self.names if each.startswith(f"{name}.")]
            return list(dict.fromkeys(leaf for child in children for leaf in self.spread(child)))
        values = self.readers[name]()
        column = Column(name, values, self.row_number, self.style)
        if not column.is_list:
            return [name]
        lengths = as_numpy(pc.list_value_length(values), -1)
        column.refuse((lengths >= 0) & (lengths != lengths.max()), f"has not {lengths.max()} items, as other rows do.")
        items = {f"{name}.{item}": functools.partial(pc.list_element, values, item) for item in range(lengths.max())}
        self.readers |= items
        return list(items)

    def frame(self) -> Any:
        """A DataFrame of the cells as they are."""
        for name in self.repeated - {""}:
            self.find(name)
        outer = [name for name in self.readers if not any(name.startswith(f"{own}.") for own in self.nested)]
        with _readable():
            return pa.table({name: self.readers[name]() for name in outer}).to_pandas()

    def row_number(self, row: int) -> int:
        return int(row if self.numbers is None else self.numbers[row])

    def column(self, name: str) -> Column:
        if (own := self.find(name)) is None:
            raise self.lacks(name)
        with _readable():
            return Column.of(own, self.readers[own](), self.row_number, self.style)

    def lacks(self, name: str) -> OffrlError:
        names = self.names
        listed = ", ".join(map(repr, names[:60])) + (", ..." if len(names) > 60 else "")
        cure = "set delimiter" if len(names) == 1 else "check the name"
        return OffrlError(f"there is no column {name!r}, only {listed or 'none'}; {cure}.")


def open_sheet(source: Any, style: Style, wanted: Sequence[str] = ()) -> Sheet:
    """Opens a path, a DataFrame, an Arrow table or a dict of columns. A header is the line that names `wanted`."""
    with _readable():
        if not isinstance(source, Path):
            return _from_memory(source, style)
        if suffix_of(source) in (".parquet", ".pq"):
            file = parquet.ParquetFile(source, pre_buffer=False)
            fields = list(file.schema_arrow)
            return Sheet.of(
                fields, lambda i: file.read([fields[i].name], use_threads=False)[0], file.metadata.num_rows, style
            )
        if suffix_of(source) in (".json", ".jsonl", ".ndjson"):
            return _from_json(source, style)
        return _from_text(source, style, wanted)


@contextlib.contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except OffrlError:
        raise
    except (UnicodeError, pa.ArrowException, OSError, csv.Error) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            cure = 'set encoding, such as "cp1252" or "utf-16", or save it as UTF-8'
            raise OffrlError(f"its bytes are not in the expected encoding; {cure}.") from None
        raise OffrlError(
            f"it cannot be read as a table ({str(error).splitlines()[0]}); mend or copy it again."
        ) from None


def _from_memory(table: Any, style: Style, nan_is_empty: bool = True, **more: Any) -> Sheet:
    if isinstance(table, pa.Table):
        return Sheet.of(list(table.schema), table.column, table.num_rows, style)
    named = list(_flattened(table) if isinstance(table, Mapping) else table.items())
    if len(lengths := {len(cells) for _, cells in named}) > 1:
        raise OffrlError("its columns hold different numbers of rows; give each the same.")
    read = functools.cache(lambda index: _as_arrow(named[index][1], nan_is_empty))
    # Only a nested column has to be read to know its fields.
    fields = [
        pa.field(str(name), read(index).type if dict in map(type, itertools.islice(cells, 1000)) else pa.null())
        for index, (name, cells) in enumerate(named)
    ]
    return Sheet.of(fields, read, max(lengths, default=0), style, **more)


def _as_arrow(cells: Any, nan_is_empty: bool) -> Any:
    """A column of mixed types is read as a text file's would be, which names the odd cell."""
    with contextlib.suppress(pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        return pa.array(cells, from_pandas=nan_is_empty)
    if all(cell is None or isinstance(cell, dict) for cell in cells):
        fields = columns_of([cell or {} for cell in cells])
        return pa.StructArray.from_arrays(
            [_as_arrow(each, nan_is_empty) for each in fields.values()], [*map(str, fields)]
        )
    import pandas as pd

    return pa.array([None if cell is None or (nan_is_empty and pd.isna(cell) is True) else str(cell) for cell in cells])


def columns_of(records: Iterable[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    """Few records are held at once, since each repeats the names."""
    columns: dict[Any, list[Any]] = {}
    remaining, rows = iter(records), 0
    while batch := list(itertools.islice(remaining, RECORDS_AT_ONCE)):
        for name in dict.fromkeys(itertools.chain(columns, *batch)):
            if name not in columns:
                columns[name] = [None] * rows
            columns[name] += [record.get(name) for record in batch]
        rows += len(batch)
    return columns


def _flattened(table: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, cells in table.items():
        if isinstance(cells, Mapping):
            yield from _flattened(cells, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", list(cells) if getattr(cells, "ndim", 1) > 1 else cells


def _text(path: Path, style: Style) -> io.TextIOWrapper:
    encoding = "utf-8-sig" if style.encoding == "utf-8" else style.encoding
    return io.TextIOWrapper(pa.input_stream(str(path)), encoding)


def _from_json(path: Path, style: Style) -> Sheet:
    numbers: list[int] = []

    def record(number: int, line: str) -> dict[str, Any]:
        numbers.append(number)
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(line), dict):
                return parsed
        raise OffrlError(f"row {number} is not a JSON object: {line[:60]!r}; write one on each line.")

    with _text(path, style) as file:
        columns = columns_of(record(number, line) for number, line in enumerate(file, 1) if line.strip())
    return _from_memory(columns, style, False, numbers=np.array(numbers))


def _from_text(path: Path, style: Style, wanted: Sequence[str]) -> Sheet:
    with _text(path, style) as file:
        lines = [_split(line, style) for line in itertools.islice(file, TITLE_LINES)]
    if not lines:
        raise OffrlError("the file is empty.")

    def fit(line: int) -> tuple[int, bool]:
        cells = [plain(cell) for cell in lines[line][0] if cell.strip()]
        return sum(plain(name) in cells or bool(fnmatch.filter(cells, plain(name))) for name in wanted), len(cells) > 1

    header = max(range(len(lines)), key=fit)
    names, delimiter = lines[header]
    blank: list[Any] = []
    ragged: list[Any] = []

    def odd_row(row: Any) -> str:
        (ragged if row.text.strip(f" \t{delimiter}") else blank).append(row)
        return "error" if ragged else "skip"

    keys = list(map(str, range(len(names))))
    try:
        table = arrow_csv.read_csv(
            pa.input_stream(str(path)),
            # Only one thread knows the rows' numbers.
            arrow_csv.ReadOptions(
                use_threads=False,
                block_size=BLOCK_BYTES,
                skip_rows=header + 1,
                column_names=keys,
                encoding=style.encoding,
            ),
            arrow_csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=odd_row
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        )
    except pa.ArrowInvalid:
        if not ragged:
            raise
        raise OffrlError(
            f"row {ragged[0].number} has {ragged[0].actual_columns} cells, and the header in row {header + 1} has "
            f"{len(names)}: {ragged[0].text[:60]!r}; mend the row, or set delimiter if it is not {delimiter!r}."
        ) from None
    numbers = np.setdiff1d(np.arange(table.num_rows + len(blank)) + header + 2, [row.number for row in blank], True)
    empty = np.ones(table.num_rows, bool)
    for column in table.columns:
        if empty.any():
            empty &= as_numpy(pc.equal(pc.utf8_trim_whitespace(column), ""))
    if empty.any():
        table, numbers = table.filter(~empty), numbers[~empty]
    skipped = {"Lines above the header": header, "Empty rows": len(blank) + int(empty.sum())}
    remarks = tuple(f"{what} were left out: {count:,}." for what, count in skipped.items() if count)
    fields = [pa.field(name, pa.string()) for name in names]
    return Sheet.of(fields, table.column, table.num_rows, style, numbers=numbers, remarks=remarks)


def _split(line: str, style: Style) -> tuple[list[str], str]:
    """A line's cells and their delimiter. Headers are sniffed, since the rows' decimal commas would mislead."""
    delimiter = style.delimiter or DELIMITERS[0]
    if style.delimiter is None:
        with contextlib.suppress(csv.Error):  # a line of one cell
            delimiter = csv.Sniffer().sniff(line[:2000], DELIMITERS).delimiter
    return next(csv.reader([line], delimiter=delimiter), []), delimiter
