"""From a sheet's columns to the parts of an observation: to fit a `Schema`, and to apply it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from offrl.data import columns
from offrl.data.errors import OffrlError
from offrl.data.schema import MAX_CATEGORIES, MISSING, Feature, Schema
from offrl.data.tabular.cells import Column, label_text
from offrl.data.tabular.roles import Roles
from offrl.data.tabular.sheet import Sheet

MEDIAN_ROWS = 100_000
MIXED = "mend the cell, list it under missing, or list the column under categories"


def fit_features(sheet: Sheet, roles: Roles, rows: np.ndarray) -> tuple[Schema, dict[str, np.ndarray], list[str]]:
    """The schema of these rows, their parts, and remarks. One column is in memory at a time."""
    names, features, gaps, remarks = roles.observations, [], {}, []
    words = {
        name: [name, *roles.next_observations[index : index + 1]]
        for index, name in enumerate(names)
        if name in roles.categories or sheet.column(name).holds_words
    }
    numbers = columns.aligned_empty((len(rows), len(names) - len(words)), np.float32)
    for index, name in enumerate(name for name in names if name not in words):
        values = _at(sheet.column(name).numbers(cure=MIXED), rows)
        if (empty := np.isnan(values)).any():
            gaps[name] = empty
        known = values[~empty] if name in gaps else values
        fill = float(np.median(known[:: 1 + len(known) // MEDIAN_ROWS])) if known.size else 0.0
        features.append(Feature(name, fill=fill, flagged=name in gaps))
        numbers[:, index] = np.where(empty, np.float32(fill), values)
    for name in words:
        room = MAX_CATEGORIES - sum(len(feature.codes) for feature in features)
        features.append(Feature(name, _categories([sheet.column(each) for each in words[name]], room)))
        if name not in roles.categories:
            sheet.column(name).refuse_twins(features[-1].codes, "list it under categories")
    schema = Schema(tuple(features))
    parts = {schema.numbers_part: numbers} if numbers.size else {}
    parts |= {MISSING: np.stack(list(gaps.values()), 1).view(np.uint8)} if gaps else {}
    for part, feature in schema.category_parts.items():
        parts[part] = _at(_codes(sheet.column(feature.name), feature), rows)
        gaps[feature.name] = parts[part] == 0
    if counts := [f"{name!r} {empty.sum():,}" for name, empty in gaps.items() if empty.any()]:
        remarks.append(f"Missing values are flagged as such, and numbers filled with the median: {', '.join(counts)}.")
    return schema, dict(sorted(parts.items())), remarks


def encode(
    schema: Schema, sheet: Sheet, rows: np.ndarray | None = None, names: Sequence[str] | None = None
) -> dict[str, np.ndarray]:
    """The parts of these rows. `names` are the columns to read in place of the features' own."""
    name_of = dict(zip(schema.names, names or schema.names, strict=True))
    numbers = [_at(sheet.column(name_of[feature.name]).numbers(), rows) for feature in schema.numbers]
    codes = [_at(_codes(sheet.column(name_of[each.name]), each), rows) for each in schema.category_parts.values()]
    return schema.parts(np.stack(numbers, 1) if numbers else None, codes)


def _categories(given: Sequence[Column], room: int) -> tuple[str, ...]:
    found: set[str] = set()
    for column in given:
        values = column.distinct()[0]
        if len(values) > room or len(found := found | set(map(label_text, values.to_pylist()))) > room:
            raise OffrlError(
                f"with the {len(values):,} distinct values of the column {column.name!r}, the categories pass their "
                f"limit of {MAX_CATEGORIES:,}; group them, or leave the column out."
            )
    return tuple(sorted(found, key=_natural_order))


def _natural_order(text: str) -> tuple[Any, ...]:
    """Whole numbers by size, before all other text."""
    return (0, int(text), text) if text.removeprefix("-").isdecimal() and len(text) < 100 else (1, 0, text)


def _at(values: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    return values if rows is None else values[rows]


def _codes(column: Column, feature: Feature) -> np.ndarray:
    values, places = column.distinct()
    codes = np.array([*(feature.codes.get(label_text(value), -1) for value in values.to_pylist()), 0], np.float32)
    known = ", ".join(map(repr, (feature.categories or ())[:8])) + (", ..." if len(feature.codes) > 8 else "")
    column.refuse(codes[places] < 0, f"was not in the training log ({known}); mend it, or empty it to mean unknown.")
    return codes[places]
