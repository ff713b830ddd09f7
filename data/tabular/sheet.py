"""A table as named columns, whatever it was read from."""

import contextlib
import csv
import dataclasses
import fnmatch
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.errors import OffrlError
from offrl.data.tabular import privacy
from offrl.data.tabular.cells import SAMPLE, Column, as_numpy
from offrl.data.tabular.numerals import NUMBER, TWO_READINGS
from offrl.data.tabular.roles import Style

RECORDS_AT_ONCE, PARTS_AT_ONCE, MANY_ROWS = 256, 4, 20_000
MANY_AMOUNTS = 31
DATE_LIKE = r"^(0\d\.\d+|\d\d?\.(19|20)\d\d)$"
NOT_DECODED = 'its bytes are not in the expected encoding; set encoding, such as "cp1252", or save it as UTF-8.'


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
    numeric: frozenset[str] = frozenset()  # the columns that are known to be, without reading them
    remarks: tuple[str, ...] = ()
    delimiter: str | None = None  # of a text file
    of_records: bool = False  # whose rows may lack a field
    usual_marks: Mapping[str, str] = dataclasses.field(default_factory=dict)  # by column, as a policy's log had them

    @classmethod
    def of(cls, fields: Sequence[Any], read: Callable[[int], Any], rows: int, style: Style, **more: Any) -> Sheet:
        """From Arrow fields, and the function that reads the column at a position."""
        found: list[tuple[str, Callable[[], Any]]] = []
        nested, numeric = set(), set()

        def add(name: str, kind: Any, reader: Callable[[], Any]) -> None:
            found.append((name, reader))
            if pa.types.is_floating(kind) or pa.types.is_integer(kind):
                numeric.add(name)
            for index, child in enumerate(kind if pa.types.is_struct(kind) else ()):
                nested.add(name)
                add(
                    f"{name}.{child.name}", child.type, functools.partial(lambda i: pc.struct_field(reader(), i), index)
                )

        for index, field in enumerate(fields):
            add(field.name.strip(), field.type, functools.partial(read, index))
        names, counts = np.unique([name for name, _ in found], return_counts=True)
        more |= {"nested": frozenset(nested), "numeric": frozenset(numeric), "repeated": frozenset(names[counts > 1])}
        return cls(dict(found), rows, style, **more)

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
        if name in self.numeric:
            return [name]
        values = self.readers[name]()
        column = Column(name, values, self.row_number, self.style)
        if column.is_text and column.holding(values[:SAMPLE]).matches(r"^\[").any():
            column = _as_lists(column.cleaned())
            values = column.values
        if not column.is_list:
            return [name]
        lengths = as_numpy(pc.list_value_length(values), -1)
        column.refuse((lengths >= 0) & (lengths != lengths.max()), f"has not {lengths.max()} items, as other rows do.")
        items = {f"{name}.{item}": functools.partial(pc.list_element, values, item) for item in range(lengths.max())}
        self.readers |= items
        return list(items)

    def table(self) -> Any:
        """An Arrow table of the cells as they are."""
        for name in self.repeated - {""}:
            self.find(name)
        outer = [name for name in self.readers if not any(name.startswith(f"{own}.") for own in self.nested)]
        with readable():
            return pa.table({name: self.readers[name]() for name in outer})

    def row_number(self, row: int) -> int:
        return int(row if self.numbers is None else self.numbers[row])

    def column(self, name: str) -> Column:
        if (own := self.find(name)) is None:
            raise self.lacks(name)
        with readable():
            mark = functools.partial(self._mark_for, own)
            return Column(own, self.readers[own](), self.row_number, self.style, mark).cleaned()

    @functools.cached_property
    def marks(self) -> set[str]:
        """The decimal marks that some column of numbers needs."""
        return set(self.needed_marks())

    def needed_marks(self) -> Iterator[str]:
        for column in (Column(name, self.readers[name](), self.row_number, self.style) for name in self.names):
            if (column := column.cleaned()).is_text and column.sample.share_of_numbers() > 0.9:
                yield from (mark for mark in column.needed_marks() if mark == "," or self._has_decimal_points(column))

    def _has_decimal_points(self, column: Column) -> bool:
        """Dates have points too. So have versions, which matters between semicolons, where commas are the custom."""
        sample = column.sample
        amounts = self.delimiter != ";" or sample.matches(r"^-?0\.").any() or len(sample.values.unique()) > MANY_AMOUNTS
        return amounts and not sample.matches(DATE_LIKE).any()

    def _mark_for(self, name: str, seen: str) -> str | None:
        """Where a column's own cells leave it open. In a comma-separated file, 1.250 is never 1250 unasked."""
        if usual := self.usual_marks.get(plain(name)):
            return usual
        if self.delimiter == "," and seen == ".":
            return None if self.marks == {","} else "."
        return next(iter(self.marks)) if len(self.marks) == 1 else None

    @property
    def shown_names(self) -> list[str]:
        """For a message. A file without a header has somebody's row in its place."""
        numbers = sum(bool(re.match(NUMBER, name)) for name in self.names)
        recurs = (name in self.readers[name]()[:SAMPLE].to_pylist() for name in self.names)
        if self.delimiter and numbers and (3 * numbers >= len(self.names) or sum(recurs) > 1):
            raise OffrlError("its first row holds numbers; put a header with the columns' names above it.")
        return [name for name in self.names if not privacy.is_contact(name)]

    def lacks(self, name: str) -> OffrlError:
        names = self.shown_names
        listed = ", ".join(map(repr, names[:60])) + (", ..." if len(names) > 60 else "")
        cure = "set delimiter" if len(names) == 1 and self.delimiter else "check the name"
        return OffrlError(f"there is no column {name!r}, only {listed or 'none'}; {cure}.")


def in_parallel[T, U](function: Callable[[T], U], parts: Iterable[T], rows: int) -> list[U]:
    """The parts of a long table are done a few at a time, since Arrow and NumPy let other threads run."""
    if rows < MANY_ROWS:
        return list(map(function, parts))
    with ThreadPoolExecutor(min(pa.cpu_count(), PARTS_AT_ONCE)) as pool:
        return list(pool.map(function, parts))


def _as_lists(column: Column) -> Column:
    """Text such as [1, 2] as lists, if every cell is a list of numbers."""
    with contextlib.suppress(OffrlError, pa.ArrowException):
        if (column.matches(r"^\[[-+\d\s.,e]*\]$") | column.empty).all():
            lists, places = column.lists()
            return column.holding(pa.array(lists, pa.list_(pa.float64())).take(pa.array(places, mask=places < 0)))
    return column


@contextlib.contextmanager
def readable() -> Iterator[None]:
    try:
        yield
    except OffrlError:
        raise
    except (UnicodeError, pa.ArrowException, OSError, csv.Error) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise OffrlError(NOT_DECODED) from None
        # Arrow quotes the cells after a colon.
        cause = getattr(error, "strerror", None) or re.split(r"[:\n]", str(error))[0]
        raise OffrlError(f"it cannot be read as a table ({cause}); fix or copy it again.") from None


def from_memory(table: Any, style: Style, nan_is_empty: bool = True, **more: Any) -> Sheet:
    if isinstance(table, pa.Table):
        return Sheet.of(list(table.schema), table.column, table.num_rows, style)
    named = list(flattened(table) if isinstance(table, Mapping) else table.items())
    if len(lengths := {len(cells) for _, cells in named}) > 1:
        raise OffrlError("its columns hold different numbers of rows; give each the same.")
    read = functools.cache(lambda index: as_arrow(named[index][1], nan_is_empty))
    # Only a nested column has to be read to know its fields.
    fields = [
        pa.field(str(name), read(index).type if dict in map(type, itertools.islice(cells, 1000)) else pa.null())
        for index, (name, cells) in enumerate(named)
    ]
    return Sheet.of(fields, read, max(lengths, default=0), style, **more)


def as_arrow(cells: Any, nan_is_empty: bool) -> Any:
    """A column of mixed types is read as a text file's would be, which names the odd cell."""
    with contextlib.suppress(pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        return pa.array(cells, from_pandas=nan_is_empty)
    if all(cell is None or isinstance(cell, dict) for cell in cells):
        fields = columns_of([cell or {} for cell in cells])
        return pa.StructArray.from_arrays(
            [as_arrow(each, nan_is_empty) for each in fields.values()], [*map(str, fields)]
        )
    import pandas as pd

    return pa.array(
        [None if cell is None or (nan_is_empty and pd.isna(cell) is True) else cell_text(cell) for cell in cells]
    )


def cell_text(cell: Any) -> str:
    """A typed cell among text. A fourth decimal keeps a true 1.125 from being read as thousands."""
    text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    return f"{text}0" if isinstance(cell, float) and re.match(TWO_READINGS, text) else text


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


def flattened(table: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, cells in table.items():
        if isinstance(cells, Mapping):
            yield from flattened(cells, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", list(cells) if getattr(cells, "ndim", 1) > 1 else cells
