"""Reads one column as numbers, flags, text or lists. A cell that is none of it is named."""

import ast
import contextlib
import dataclasses
import functools
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.errors import OffrlError
from offrl.data.tabular import numerals, privacy
from offrl.data.tabular.numerals import NUMBER, TWO_READINGS, Numerals
from offrl.data.tabular.roles import Style

WHOLE_NUMBER = r"^(0|-?[1-9]\d{0,17})$"
# Such as a date or a mistyped number: as a category it would lose its meaning without a word.
ALMOST_NUMBER = r"^[[:punct:] ]*\d[\dtz[:punct:] ]*$"
_BOUND = r"\p{Sc}?\d[\d.,]*[%\p{Sc}]?"
BAND = rf"^([<>≤≥]=? ?{_BOUND}|{_BOUND} ?\+|{_BOUND} ?[-\x{{2013}}] ?{_BOUND}|[\[(]-?{_BOUND}, -?{_BOUND}[\])])$"
SPREADSHEET_ERROR = r"^(#(n/a|nv|div/0!|value!|wert!|ref!|bezug!|name\?|num!|null!|spill!|calc!|error!|###+)|err:\d+)$"
NO_NUMBER = ["na", "n/a", "#n/a", "null"]
TRUE, FALSE = ["true", "yes", "y", "t"], ["false", "no", "n", "f"]
SAMPLE = 1000
FEW_NAMES = 8


def as_numpy(values: Any, fill: Any = None) -> np.ndarray:
    return np.asarray(values if fill is None else values.fill_null(fill))


def holds(texts: Any, characters: str) -> bool:
    """Whether some cell may have one of these ASCII characters."""
    return any(code in text for text in map(np.ndarray.tobytes, _bytes_of(texts)) for code in characters.encode())


def _bytes_of(texts: Any) -> Iterator[np.ndarray]:
    """The memory of a text column, which is far quicker to search whole than cell by cell."""
    for chunk in filter(len, getattr(texts, "chunks", [texts])):
        _, offsets, text = chunk.buffers()
        start, end = np.frombuffer(offsets, np.int32)[[chunk.offset, chunk.offset + len(chunk)]]
        yield np.frombuffer(text or b"", np.uint8)[start:end]


def label_text(value: Any) -> str:
    """One spelling for a label, whatever type a format gave it."""
    if isinstance(value, dict) and len(keys := [key for key, item in value.items() if item is not None]) == 1:
        return str(keys[0])
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = unicodedata.normalize("NFC", str(value).strip())
    return text.lower() if text.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def folded(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().removesuffix(".").split())


def _no_mark(seen: str) -> str | None:
    return None


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    values: Any  # an Arrow array; null where a cell is empty
    row_number: Callable[[int], int]  # as the user counts rows
    style: Style
    # The decimal mark by the rest of the table, given the mark in a cell such as 1.250.
    mark_elsewhere: Callable[[str], str | None] = _no_mark

    def cleaned(self) -> Column:
        """With text trimmed, and null in place of whatever means empty."""
        values, missing = self.values, self.style.missing
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        if values.type in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
            values = values.cast(pa.string())
            if any(text.view(np.int8).min(initial=127) <= ord(" ") for text in _bytes_of(values)):  # or not ASCII
                values = pc.utf8_trim_whitespace(values)
            blank = pc.is_in(values, pa.array(["", *missing])) if missing else pc.equal(values, "")
            values = pc.if_else(blank, None, values) if pc.any(blank).as_py() else values
        elif missing and (pa.types.is_floating(values.type) or pa.types.is_integer(values.type)):
            markers = pa.array([label_text(marker).lower() for marker in missing])
            values = pc.if_else(pc.is_in(values.cast(pa.string()), markers), None, values)
        return self.holding(values)

    def holding(self, values: Any) -> Column:
        return dataclasses.replace(self, values=values)

    def take(self, rows: np.ndarray) -> Column:
        values = self.values.take(rows)
        return dataclasses.replace(self, values=values, row_number=lambda row: self.row_number(rows[row]))

    @property
    def is_text(self) -> bool:
        return bool(self.values.type == pa.string())

    @property
    def is_list(self) -> bool:
        return isinstance(self.values.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)

    @property
    def empty(self) -> np.ndarray:
        return as_numpy(self.values.is_null())

    @property
    def sample(self) -> Column:
        """The first filled cells."""
        return self.holding((self.values.drop_null() if self.values[:SAMPLE].null_count else self.values)[:SAMPLE])

    def error(self, row: int, problem: str) -> OffrlError:
        return OffrlError(f"row {self.row_number(row)}, column {self.name!r}: {problem}")

    def refuse(self, bad: np.ndarray, problem: str, rows: np.ndarray | None = None) -> None:
        """Raises for the first `bad` cell, of all or of these `rows`. The cell opens the sentence."""
        if bad.any():
            row = int(bad.argmax() if rows is None else rows[bad.argmax()])
            raise self.error(row, f"{privacy.quoted(self.values[row].as_py())} {problem}")

    def filled(self, cure: str = "fill it in") -> Column:
        self.refuse(self.empty, f"is empty; {cure}.")
        return self

    def matches(self, pattern: str) -> np.ndarray:
        return numerals.matches(self.values, pattern)

    def refuse_errors(self, but: str = "") -> None:
        """Raises for a formula's error, such as #REF!."""
        if self.is_text and pc.any(pc.or_(*(pc.starts_with(self.values, start) for start in ("#", "Err:")))).as_py():
            errors = self.matches(SPREADSHEET_ERROR) & as_numpy(pc.not_equal(self.values, but), False)
            self.refuse(errors, "is a spreadsheet's error; fix the cell, or list it under missing.")

    @functools.cached_property
    def _plain(self) -> Any:
        """The numbers, if Arrow reads every cell as one."""
        with contextlib.suppress(pa.ArrowInvalid):
            self.values[:SAMPLE].cast(pa.float64())  # a cast fails only after its last cell
            return self.values.cast(pa.float64())
        return None

    @functools.cached_property
    def _known(self) -> Any:
        """The text, with null for what stands for no number."""
        return pc.if_else(pc.is_in(pc.utf8_lower(self.values), pa.array(NO_NUMBER)), None, self.values)

    @functools.cached_property
    def numerals(self) -> Numerals:
        return Numerals.of(self._known)

    @property
    def holds_codes(self) -> bool:
        """Whether it is digits alone, and some start with a zero that a number would lose."""
        if not (self.is_text and self.sample.matches(r"^(\d+|#?n/?a|null)$").all()):
            return False
        padded = pc.and_(pc.starts_with(self.values, "0"), pc.not_equal(self.values, "0"))
        return bool(pc.any(padded).as_py() and self.holding(self._known.drop_null()).matches(r"^\d+$").all())

    @property
    def opens_with_numbers(self) -> bool:
        return self.is_text and self.sample._plain is not None

    def share_of_numbers(self) -> float:
        """Of the distinct values, those that are numbers or flags."""
        if not self.is_text:
            return float(not pa.types.is_temporal(self.values.type))
        if self._plain is not None:
            return 1.0
        known = self.holding(self._known.unique().drop_null())
        if known.matches(f"^({'|'.join(TRUE + FALSE)})$").all() and not known._mixes_letters:
            return 1.0
        if not known.matches(r"\d").any():
            return float(known.matches(NUMBER).mean())
        bare, readable = known.matches(NUMBER), known.numerals.readable
        # A few names that recur, such as "1 year", "6 months" and "never", are no amounts.
        recurring = len(bare) <= min(FEW_NAMES, len(self.values) / 3) and (known.numerals.units[readable] != "").all()
        if recurring and not (readable.all() and len(set(known.numerals.units)) == 1):
            return 0.0
        return float((bare | readable).mean())

    @property
    def _mixes_letters(self) -> bool:
        """Y and N are flags, and so are T and F, but N beside F is a category."""
        return bool(self.matches("^[yn]$").any() and self.matches("^[tf]$").any())

    @property
    def holds_words(self) -> bool:
        """Whether no cell is a number, or even looks like one. A band such as 18-24 is a word."""
        if not self.is_text:
            return False
        known = self.holding(self._known.unique().drop_null())
        if not known.matches(rf"\d|{NUMBER}").any():
            return self.share_of_numbers() < 1
        bands, numeral = known.matches(BAND), known.numerals.readable
        bare = known.matches(f"{NUMBER}|{ALMOST_NUMBER}") & (numeral | ~bands)
        return not bare.any() and self.share_of_numbers() <= 0.5

    def numbers(self, dtype: type = np.float32, cure: str = "fix the cell") -> np.ndarray:
        """Finite numbers, with NaN in empty cells."""
        values = self._parsed(cure) if self.is_text else self.values
        if pa.types.is_nested(values.type) or pa.types.is_temporal(values.type) or values.type == pa.binary():
            self.refuse(~self.empty, "is not a number; give a column of numbers.")
        values = values.cast(pa.float64()) if pa.types.is_decimal(values.type) else values
        numbers = as_numpy(values.cast(pa.from_numpy_dtype(dtype), safe=False))
        self.refuse(
            ~np.isfinite(numbers) & as_numpy(values.is_valid()),
            f"is not a finite {numbers.dtype} number; fix the cell, or list it under missing.",
        )
        return numbers

    def needed_marks(self) -> dict[str, int]:
        """The decimal marks that some cells are numbers only with, and roughly how many are."""
        if self._plain is None:
            return {mark: int(cells.sum()) for mark, cells in self.numerals.settled().items()}
        for cells in (self.values[:SAMPLE], self.values):
            if (~numerals.matches(cells.filter(pc.match_substring(cells, ".")), TWO_READINGS)).any():
                return {".": 1}
        return {}

    @functools.cached_property
    def mark(self) -> str | None:
        """The decimal mark, unless the cells read the same with either."""
        if not self.is_text or self.style.decimal:
            return self.style.decimal
        if needed := self.needed_marks():
            return max(needed, key=needed.__getitem__)
        if self._plain is not None and not pc.any(pc.match_substring(self.values, ".")).as_py():
            return None
        if not (unclear := numerals.matches(self.numerals.digits, TWO_READINGS)).any():
            return None
        digits = self.numerals.digits[row := int(unclear.argmax())].as_py()
        seen, other = (".", ",") if "." in digits else (",", ".")
        if mark := self.mark_elsewhere(seen):
            return mark
        whole, fraction = digits.replace(seen, ""), float(digits.replace(",", "."))
        raise self.error(
            row,
            f'{digits!r} may be {whole} or {fraction:g}; set decimal = "{other}" for {whole}, or '
            f'decimal = "{seen}" for {fraction:g}.',
        )

    @property
    def unit(self) -> str:
        """What the numbers are written with, such as % or a currency."""
        return "" if not self.is_text or self._plain is not None else max(self.numerals.units, key=len)

    def _parsed(self, cure: str) -> Any:
        if self._plain is not None and self.mark != ",":
            return self._plain
        lower = pc.utf8_lower(self._known)
        if as_numpy(pc.is_in(lower.drop_null(), pa.array([*TRUE, *FALSE, "0", "1"]))).all() and not self._mixes_letters:
            return pc.if_else(lower.is_valid(), pc.is_in(lower, pa.array([*TRUE, "1"])), None)
        found, known = self.numerals, as_numpy(lower.is_valid())
        self.refuse_errors(but="#N/A")
        self.refuse(known & ~found.readable, f"is not a number; {cure}.")
        mark = self.mark or "."
        source = "decimal is" if self.style.decimal else "the column's decimal mark is"
        self.refuse(known & ~found.fit(mark), f'is not a number where {source} "{mark}"; write all alike.')
        values = found.values(mark)
        # People leave the sign off a zero, and a currency off any amount; 40 beside 40% could be either.
        telling = known & (values != 0) & ((found.units != "") | ~numerals.is_currency(found.units).any())
        if len(units := pa.array(found.units[telling]).value_counts()) > 1:
            usual = max(units.to_pylist(), key=lambda each: each["counts"])["values"]
            self.refuse(telling & (found.units != usual), f"has another unit than the column's other numbers; {cure}.")
        return pa.array(values, mask=~known)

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
        """Labels that differ only in case, width, spacing or a full stop are more often one thing than two."""
        seen: dict[str, str] = {}
        for label in (label for label in labels if not privacy.is_contact(label)):
            if (other := seen.setdefault(folded(label), label)) != label:
                raise OffrlError(
                    f"the column {self.name!r} has both {other!r} and {label!r}; spell them alike or, if they are "
                    f"two things, {option}."
                )

    def lists(self) -> tuple[list[list[Any]], np.ndarray]:
        """The distinct lists, and each cell's place among them. Text holds "a|b" or "[1, 2]"."""
        column = self
        if self.is_list:
            column = self.holding(pa.array([str(cell or []) for cell in self.values.to_pylist()]))
        values, places = column.distinct()
        found = []
        for place, text in enumerate(map(str, values.to_pylist())):
            try:
                found.append(_literal(text) if text.startswith("[") else text.split("|"))
            except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
                self.refuse(places == place, 'is not a list; write it as a|b or as ["a", "b"].')
        return [*found, []], places


def _literal(text: str) -> list[Any]:
    """A list as JSON, Python or NumPy prints it."""
    with contextlib.suppress(ValueError):
        return list(json.loads(text))
    return list(ast.literal_eval(text if "," in text else re.sub(r"(?<=[\d'.])\s+(?=[-\d'])", ",", text)))
