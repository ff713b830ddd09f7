"""Numbers as people write them: `1.250,5`, `1 250`, `(12)`, `$5`, `40%` and `30 yrs`."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MARKS = (".", ",")
NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
TWO_READINGS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"

_CURRENCY = r"(?:[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|BRL|SEK|NOK|DKK|PLN|Rs\.?|kr\.?)"
LETTER = r"[A-Za-zµ\x{C0}-\x{52F}\x{3040}-\x{9FFF}]"  # Arrow compiles \pL anew in each call, and slowly
# One letter that touches the digits makes a code, such as ward 3B.
_UNIT = rf" ?[%\p{{Sc}}]| ?°[CF]?|(?: {LETTER}+|{LETTER}{LETTER}+|m[²³])(?:/{LETTER}+)?[²³.]?"
_WRITTEN = (
    rf"^(?P<open>\()?(?P<sign>[-+])? ?(?P<currency>{_CURRENCY})? ?(?P<inner>[-+(])?"
    rf"(?P<digits>(?:\d(?:[\d.,' ]*\d)?[.,]?|[.,]\d+)(?:[eE][-+]?\d+)?)"
    rf"(?P<shut>\))?(?P<unit>{_UNIT})?(?P<close>[-)])?$"
)
# These change what the digits mean.
_NO_UNIT = r"^(st|nd|rd|th|k|mn|mio|bn|thousand|million|billion|lakh|crore|cr|dr|am|pm|plus)$"


def matches(text: Any, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern, ignore_case=True).fill_null(False))


class Numerals(NamedTuple):
    """Cells taken apart. Where a cell is no numeral, `digits` is null."""

    digits: Any  # with their marks
    negative: np.ndarray
    units: np.ndarray  # a currency, % or a word; empty for a bare number

    @classmethod
    def of(cls, text: Any) -> Numerals:
        text = pc.replace_substring_regex(text, r"\p{Zs}+", " ")
        for typographic, plain in (("[\u2212\u2013]", "-"), ("\u2019", "'")):
            text = pc.replace_substring_regex(text, typographic, plain)
        found = pc.extract_regex(text, _WRITTEN)

        def piece(name: str) -> Any:
            return pc.struct_field(found, name).fill_null("")

        signs = pc.binary_join_element_wise(*map(piece, ("open", "sign", "inner", "shut", "close")), "")
        units = pc.utf8_lower(
            pc.utf8_trim(pc.binary_join_element_wise(piece("currency"), piece("unit"), ""), characters=" .")
        )
        sound = matches(signs, r"^([-+]?|\(\))$") & ~matches(units, _NO_UNIT) & ~matches(text, r"(?-i)\d M$")
        singular = pc.replace_substring_regex(units, r"^(..+)s$", r"\1")
        digits = pc.if_else(sound, pc.struct_field(found, "digits"), None)
        return cls(digits, matches(signs, r"[-(]"), np.asarray(singular, object))

    def fit(self, mark: str) -> np.ndarray:
        """Which cells are numbers if this is the decimal mark."""
        groups = (_other(mark), "'", " ")
        grouped = "|".join(rf"[1-9]\d{{0,2}}([{group}]\d{{3}})+" for group in groups)
        lakh = r"|[1-9]\d?(,\d\d)+,\d{3}" if mark == "." else ""
        return matches(self.digits, rf"^(\d*|{grouped}{lakh})([{mark}]\d*)?(e[-+]?\d+)?$")

    @property
    def readable(self) -> np.ndarray:
        return self.fit(".") | self.fit(",")

    def settled(self) -> dict[str, np.ndarray]:
        """For each decimal mark that some cells need, those cells."""
        fits = {mark: self.fit(mark) for mark in MARKS}
        return {mark: only for mark in MARKS if (only := fits[mark] & ~fits[_other(mark)]).any()}

    def values(self, mark: str) -> np.ndarray:
        """In float64. The cells must fit the mark."""
        plain = pc.replace_substring(pc.replace_substring_regex(self.digits, f"[{_other(mark)}' ]", ""), ",", ".")
        values = np.asarray(plain.cast(pa.float64()))
        return np.where(self.negative, -values, values) / np.where(self.units == "%", 100, 1)


def is_currency(units: np.ndarray) -> np.ndarray:
    return matches(pa.array(units, pa.string()), f"^{_CURRENCY}$")


def _other(mark: str) -> str:
    return "," if mark == "." else "."
