"""What a table's columns became. It travels with the log and with every policy trained on it.

A table of complete numbers is one plain array. Any other has the parts `numbers`, `missing`, with a flag for each
column that had gaps, and `category_0`, `category_1` and so on, whose code 0 stands for an empty cell.
"""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

MAX_CATEGORIES = 10_000  # over all columns
NUMBERS, MISSING = "numbers", "missing"
ALLOWED_NAMES = ("allowed", "allowed_actions")  # a policy obeys such a column even if its log had none
_ALLOWED_SPELLINGS = [spell(name) for name in ALLOWED_NAMES for spell in (str.lower, str.capitalize, str.upper)]
LARGEST = float(np.finfo(np.float32).max)


@dataclasses.dataclass(frozen=True)
class Feature:
    name: str
    categories: tuple[str, ...] | None = None  # None for a number
    fill: float = 0.0  # stands in for a missing number
    flagged: bool = False  # whether the learner is told that it does
    pooled: bool = False  # whether rare categories were left out, so that any other text counts as empty

    @functools.cached_property
    def codes(self) -> dict[str, int]:
        return {category: code for code, category in enumerate(self.categories or (), 1)}


type Pairs = tuple[tuple[str, str], ...]


@dataclasses.dataclass(frozen=True)
class Written:
    """How the log's file was written, which one row of it no longer shows."""

    options: Pairs = ()  # those that the user gave, such as its encoding
    missing: tuple[str, ...] = ()
    delimiter: str | None = None
    marks: Pairs = ()  # each column's decimal mark
    units: Pairs = ()
    sparse: tuple[str, ...] = ()  # the fields that some JSON records lack
    not_masks: tuple[str, ...] = ()  # columns that have one of `ALLOWED_NAMES` and hold something else

    @functools.cached_property
    def missing_numbers(self) -> frozenset[float]:
        return frozenset(float(marker) for marker in self.missing if re.fullmatch(r"[-+]?\d+(\.\d+)?", marker))


def with_tuples(value: Any) -> Any:
    """Undoes JSON's turning of tuples into lists."""
    if isinstance(value, Mapping):
        return {key: with_tuples(item) for key, item in value.items()}
    return tuple(map(with_tuples, value)) if isinstance(value, list | tuple) else value


@dataclasses.dataclass(frozen=True)
class Schema:
    features: tuple[Feature, ...]  # numbers first
    actions: tuple[str, ...] = ()  # the columns' names
    allowed: tuple[str, ...] = ()
    written: Written = Written()

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Schema:
        saved = with_tuples(saved)
        features = tuple(Feature(**each) for each in saved["features"])
        return cls(features, saved["actions"], saved["allowed"], Written(**saved.get("written", {})))

    def to_json(self) -> dict[str, Any]:
        """Unused optional fields are left out, since a stored model is identified by this text."""
        saved = dataclasses.asdict(self)
        for feature in (feature for feature in saved["features"] if not feature["pooled"]):
            del feature["pooled"]
        return {key: value for key, value in saved.items() if key != "written" or self.written != Written()}

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.features)

    @functools.cached_property
    def numbers(self) -> list[Feature]:
        return [feature for feature in self.features if feature.categories is None]

    @functools.cached_property
    def category_parts(self) -> dict[str, Feature]:
        return {f"category_{index}": feature for index, feature in enumerate(self.features[len(self.numbers) :])}

    @functools.cached_property
    def flagged(self) -> np.ndarray:
        return np.flatnonzero([feature.flagged for feature in self.numbers])

    @functools.cached_property
    def fills(self) -> np.ndarray:
        return np.array([feature.fill for feature in self.numbers], np.float32)

    @functools.cached_property
    def numbers_part(self) -> str:
        return NUMBERS if self.category_parts or self.flagged.size else ""

    @property
    def plain_columns(self) -> tuple[str, ...]:
        return () if self.numbers_part else self.names

    @property
    def states(self) -> dict[str, range]:
        return {part: range(len(feature.codes) + 1) for part, feature in sorted(self.category_parts.items())}

    def parts(self, numbers: Any, codes: Sequence[Any], xp: Any = np) -> dict[str, Any]:
        """From rows of numbers, NaN where missing, and each category's codes. `xp` is numpy or jax.numpy."""
        parts = dict(zip(self.category_parts, codes, strict=True))
        if self.numbers:
            missing = xp.isnan(numbers)
            parts[self.numbers_part] = xp.where(missing, self.fills, numbers)
            if self.flagged.size:
                parts[MISSING] = missing[:, self.flagged].astype(xp.uint8)
        return dict(sorted(parts.items()))

    def parts_of_clean_row(self, row: Any) -> dict[str, np.ndarray] | None:
        """For one complete row of numbers and known text, under the log's own names; for any other, None.

        A server's rows are like this, and reading them as a sheet would take far longer than the policy does.
        """
        if getattr(row, "ndim", None) == 1 and hasattr(row, "to_dict") and row.index.is_unique:  # a Series
            row = dict(zip(row.index.tolist(), row.tolist(), strict=True))
        elif getattr(row, "shape", ())[:1] == (1,) and hasattr(row, "iloc") and row.columns.is_unique:  # a DataFrame
            row = dict(zip(row.columns.tolist(), row.to_numpy(object)[0].tolist(), strict=True))
        if type(row) is not dict or getattr(row.get(self.names[0]), "ndim", False):
            return None
        if not row.keys().isdisjoint(_ALLOWED_SPELLINGS):
            return None
        try:
            numbers = [row[name] for name in self.names[: len(self.numbers)]]
            codes = [feature.codes[row[feature.name]] for feature in self.category_parts.values()]
            if not math.hypot(*numbers) < LARGEST or not self.written.missing_numbers.isdisjoint(numbers):
                return None
        except KeyError, TypeError, OverflowError:
            return None
        parts = {part: np.array([code], np.float32) for part, code in zip(self.category_parts, codes, strict=True)}
        if numbers:
            parts[self.numbers_part] = np.array([numbers], np.float32)
        return parts | {MISSING: np.zeros((1, self.flagged.size), np.uint8)} if self.flagged.size else parts

    def frame(self, parts: Mapping[str, np.ndarray]) -> pd.DataFrame:
        """The inverse of `parts`."""
        import pandas as pd

        cells: dict[str, Any] = {each.name: parts[self.numbers_part][:, i] for i, each in enumerate(self.numbers)}
        for index, column in enumerate(self.flagged):
            cells[self.names[column]] = np.where(parts[MISSING][:, index], np.nan, cells[self.names[column]])
        for part, feature in self.category_parts.items():
            cells[feature.name] = pd.Categorical.from_codes(parts[part].astype(int) - 1, feature.categories)
        return pd.DataFrame(cells)

    def split(self, labels: np.ndarray) -> np.ndarray:
        """Labels that combine several action columns, as rows with a cell for each."""
        distinct, places = np.unique(labels, return_inverse=True)
        return np.array(list(map(json.loads, distinct)), object)[places]

    def joined(self, rows: Any) -> np.ndarray:
        """The inverse of `split`."""
        return np.array([json.dumps(row) for row in np.asarray(rows, object).reshape(-1, len(self.actions)).tolist()])

    def __str__(self) -> str:
        described = [each.name + (f" ({len(each.codes):,} categories)" if each.codes else "") for each in self.features]
        return ", ".join(described[:30]) + (f" and {len(described) - 30:,} more" if len(described) > 30 else "")
