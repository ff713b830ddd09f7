"""Reads one column as numbers, flags, text, times or lists. A cell that is none of it is named."""

import ast
import dataclasses
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.errors import OffrlError
from offrl.data.tabular.roles import Style

NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
WHOLE_NUMBER = r"^(0|-?[1-9]\d{0,17})$"
# Such as 1,5 or 12 % or a date: as a category it would lose its meaning without a word.
ALMOST_NUMBER = r"^[^\pL\d]*\d[\dtz\PL]*$"
NO_NUMBER = ["na", "n/a", "#n/a", "null"]
TRUE, FALSE = ["true", "yes"], ["false", "no"]


def as_numpy(values: Any, fill: Any = None) -> np.ndarray:
    return np.asarray(values if fill is None else values.fill_null(fill))


def label_text(value: Any) -> str:
    """One spelling for a label, whatever type a format gave it."""
    if isinstance(value, dict) and len(keys := [key for key, item in value.items() if item is not None]) == 1:
        return str(keys[0])
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = unicodedata.normalize("NFC", str(value).strip())
    return text.lower() if text.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0+$", r"\1", text)


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    values: Any  # an Arrow array; null where a cell is empty
    row_number: Callable[[int], int]  # as the user counts rows
    style: Style

    @classmethod
    def of(cls, name: str, values: Any, row_number: Callable[[int], int], style: Style) -> Column:
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        if values.type in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
            values = pc.utf8_trim_whitespace(values.cast(pa.string()))
            values = pc.if_else(pc.is_in(values, pa.array(["", *style.missing])), None, values)
        elif style.missing and (pa.types.is_floating(values.type) or pa.types.is_integer(values.type)):
            markers = pa.array([label_text(marker).lower() for marker in style.missing])
            values = pc.if_else(pc.is_in(values.cast(pa.string()), markers), None, values)
        return cls(name, values, row_number, style)

    def take(self, rows: np.ndarray) -> Column:
        return Column(self.name, self.values.take(rows), lambda row: self.row_number(rows[row]), self.style)

    @property
    def is_text(self) -> bool:
        return bool(self.values.type == pa.string())

    @property
    def is_list(self) -> bool:
        return isinstance(self.values.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)

    @property
    def empty(self) -> np.ndarray:
        return as_numpy(self.values.is_null())

    def error(self, row: int, problem: str) -> OffrlError:
        return OffrlError(f"row {self.row_number(row)}, column {self.name!r}: {problem}")

    def refuse(self, bad: np.ndarray, problem: str, rows: np.ndarray | None = None) -> None:
        """Raises for the first `bad` cell, of all or of these `rows`. Its value opens the sentence."""
        if bad.any():
            row = int(bad.argmax() if rows is None else rows[bad.argmax()])
            value = self.values[row].as_py()
            raise self.error(row, f"{'the cell' if value is None else repr(value)[:80]} {problem}")

    def filled(self, cure: str = "fill it in") -> Column:
        self.refuse(self.empty, f"is empty; {cure}.")
        return self

    def matches(self, pattern: str) -> np.ndarray:
        return as_numpy(pc.match_substring_regex(self.values, pattern, ignore_case=True), False)

    @property
    def holds_words(self) -> bool:
        """Whether no cell is a number, or even looks like one."""
        if not self.is_text:
            return False
        distinct = dataclasses.replace(self, values=pc.utf8_lower(self.values.unique().drop_null()))
        if as_numpy(pc.is_in(distinct.values, pa.array([*TRUE, *FALSE, *NO_NUMBER]))).all():
            return False
        return not distinct.matches(f"{NUMBER}|{ALMOST_NUMBER}").any()

    def numbers(self, dtype: type = np.float32, cure: str = "mend the cell") -> np.ndarray:
        """Finite numbers, with NaN in empty cells."""
        values = self._parsed(cure) if self.is_text else self.values
        if pa.types.is_nested(values.type) or pa.types.is_temporal(values.type) or values.type == pa.binary():
            self.refuse(~self.empty, "is not a number; give a column of numbers.")
        values = values.cast(pa.float64()) if pa.types.is_decimal(values.type) else values
        numbers = as_numpy(values.cast(pa.from_numpy_dtype(dtype), safe=False))
        self.refuse(
            ~np.isfinite(numbers) & as_numpy(values.is_valid()),
            f"is not a finite {numbers.dtype} number; mend the cell, or list it under missing.",
        )
        return numbers

    def _parsed(self, cure: str) -> Any:
        text = self.values
        if self.style.decimal == ",":
            self.refuse(self.matches(r"\d\.|\.\d"), 'has a point, but decimal is ","; remove thousands separators.')
            text = pc.replace_substring(text, ",", ".")
        try:
            return text.cast(pa.float64())
        except pa.ArrowInvalid:
            text = pc.utf8_lower(text)
        for words, number in ((TRUE, "1"), (FALSE, "0"), (NO_NUMBER, None)):
            text = pc.if_else(pc.is_in(text, pa.array(words)), pa.scalar(number, pa.string()), text)
        bad = ~as_numpy(pc.match_substring_regex(text, NUMBER), True)
        if bad.any() and re.fullmatch(r"[-+]?\d*,\d+(e[-+]?\d+)?", text[bad.argmax()].as_py()):
            cure = 'if its comma is a decimal mark, set decimal = ","'
        self.refuse(bad, f"is not a number; {cure}.")
        return text.cast(pa.float64())

    def flags(self) -> np.ndarray:
        """An empty cell is not set."""
        cure = "use 0 and 1, false and true, or no and yes"
        numbers = np.nan_to_num(self.numbers(cure=cure))
        self.refuse((numbers != 0) & (numbers != 1), f"is not a flag; {cure}.")
        return numbers > 0

    def distinct(self) -> tuple[Any, np.ndarray]:
        """An array of the distinct values, and each cell's place in it, which is -1 if it is empty."""
        if pa.types.is_nested(self.values.type):
            self.refuse(~self.empty, "is not a single value; name one of its fields.")
        encoded = pa.chunked_array(self.values).dictionary_encode().combine_chunks()
        return encoded.dictionary, as_numpy(encoded.indices, -1)

    def refuse_twins(self, labels: Iterable[str], option: str) -> None:
        """Labels that differ only in letter case are more often one thing than two."""
        seen: dict[str, str] = {}
        for label in labels:
            if (other := seen.setdefault(label.casefold(), label)) != label:
                raise OffrlError(
                    f"the column {self.name!r} has both {other!r} and {label!r}; spell them alike or, if they are "
                    f"two things, {option}."
                )

    def times(self) -> np.ndarray:
        """Numbers that sort as the cells do, exactly."""
        column = self.filled()
        if self.is_text and (self.style.date_format or column.matches(r"^\d+[-/.:]\d+[-/.:]|[a-df-z]").any()):
            import pandas as pd

            form = self.style.date_format or "ISO8601"
            dates = pd.to_datetime(self.values.to_pandas(), format=form, utc=True, errors="coerce")
            cure = 'set date_format, such as "%d/%m/%Y" or "%m/%d/%Y %H:%M"'
            self.refuse(dates.isna().to_numpy(), f"is neither a number nor a date in the form {form}; {cure}.")
            return np.asarray(dates.dt.tz_localize(None)).astype(np.int64)
        if pa.types.is_temporal(self.values.type) or pa.types.is_integer(self.values.type):
            return as_numpy(self.values.cast(pa.int32()) if self.values.type.bit_width == 32 else self.values).astype(
                int
            )
        if self.is_text and column.matches(WHOLE_NUMBER).all():
            return as_numpy(self.values.cast(pa.int64()))
        times = self.numbers(np.float64)
        self.refuse(np.isnan(times), "is no time; fill it in.")
        return times

    def lists(self) -> tuple[list[list[Any]], np.ndarray]:
        """The distinct lists, and each cell's place among them. Text holds "a|b" or "[1, 2]"."""
        column = self
        if self.is_list:
            column = dataclasses.replace(self, values=pa.array([str(cell or []) for cell in self.values.to_pylist()]))
        values, places = column.distinct()
        found = []
        for place, text in enumerate(map(str, values.to_pylist())):
            try:
                found.append(list(ast.literal_eval(text)) if text.startswith("[") else text.split("|"))
            except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
                self.refuse(places == place, 'is not a list; write it as a|b or as ["a", "b"].')
        return [*found, []], places
