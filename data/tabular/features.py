"""From a sheet's columns to the parts of an observation: to fit a `Schema`, and to apply it."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from offrl.data import columns
from offrl.data.errors import OffrlError
from offrl.data.schema import MAX_CATEGORIES, MISSING, Feature, Schema, Written
from offrl.data.tabular import formulas, privacy
from offrl.data.tabular.cells import Column, folded, label_text
from offrl.data.tabular.roles import Roles
from offrl.data.tabular.sheet import MANY_ROWS, Sheet, in_parallel

MEDIAN_ROWS = 100_000
MIXED = "fix the cell, list it under missing, or list the column under categories"
OVERRIDE = "If its values are not of people, list it under impersonal."
NOT_AVAILABLE = "#N/A"


class Census(NamedTuple):
    """A column's distinct values, and how many people have each."""

    values: list[str]
    holders: np.ndarray

    @classmethod
    def of(cls, column: Column, episodes: np.ndarray) -> Census:
        values, places = column.distinct()
        texts, merged = np.unique(np.array(list(map(label_text, values.to_pylist())), object), return_inverse=True)
        holders = privacy.count_holders(np.append(merged, -1)[places], len(texts), episodes)
        return cls(texts.tolist(), holders)


def fit_features(
    sheet: Sheet, roles: Roles, rows: np.ndarray, episodes: np.ndarray, named: Collection[str]
) -> tuple[Schema, dict[str, np.ndarray], list[str]]:
    """The schema of these rows, their parts, and remarks. Few columns are in memory at a time.

    `episodes` has the episode of each of the sheet's rows. `named` are the columns that no pattern stood for.
    """
    words, names, remarks = _sorted_out(sheet, roles, episodes, named)
    numbers = columns.aligned_empty((len(rows), len(names)), np.float32)

    def read(index: int) -> tuple[Feature, np.ndarray | None, str | None, str]:
        column = sheet.column(names[index])
        values = column.numbers(cure=MIXED)[rows]
        flagged = bool((empty := np.isnan(values)).any())
        known = values[~empty] if flagged else values
        fill = float(np.median(known[:: 1 + len(known) // MEDIAN_ROWS])) if known.size else 0.0
        numbers[:, index] = np.where(empty, np.float32(fill), values) if flagged else values
        return Feature(names[index], fill=fill, flagged=flagged), empty if flagged else None, column.mark, column.unit

    features, gaps, marks, units = [], dict[str, np.ndarray](), [], []
    for feature, empty, mark, unit in in_parallel(read, range(len(names)), sheet.rows):
        features.append(feature)
        gaps |= {} if empty is None else {feature.name: empty}
        marks += [(feature.name, mark)] if mark else []
        units += [(feature.name, unit)] if unit else []
    for name, census in words.items():
        room = MAX_CATEGORIES - sum(len(feature.codes) for feature in features)
        features.append(_category(sheet, roles, name, census, episodes, room))
    if pooled := [repr(feature.name) for feature in features if feature.pooled]:
        remarks.append(f"Values so rare that they could point at someone count as unknown in {', '.join(pooled)}.")
    lacking = [*gaps, *(name for name in words if sheet.of_records and sheet.column(name).empty.any())]
    sparse = lacking if sheet.of_records else []
    schema = Schema(tuple(features), written=Written(marks=tuple(marks), units=tuple(units), sparse=tuple(sparse)))
    parts = {schema.numbers_part: numbers} if numbers.size else {}
    parts |= {MISSING: np.stack(list(gaps.values()), 1).view(np.uint8)} if gaps else {}
    for part, feature in schema.category_parts.items():
        parts[part] = _codes(sheet.column(feature.name), feature)[rows]
        gaps[feature.name] = parts[part] == 0
    if counts := [f"{name!r} {empty.sum():,}" for name, empty in gaps.items() if empty.any()]:
        remarks.append(f"Missing values are flagged as such, and numbers filled with the median: {', '.join(counts)}.")
    return schema, dict(sorted(parts.items())), remarks


def _sorted_out(
    sheet: Sheet, roles: Roles, episodes: np.ndarray, named: Collection[str]
) -> tuple[dict[str, Census], list[str], list[str]]:
    """The columns of categories, those of numbers, and remarks on those that are left out."""
    words, numbers, remarks = {}, [], []
    if addresses := set(filter(privacy.is_contact, roles.observations)):  # as the keys of a JSON object may be
        remarks.append(f"Columns whose names are people's addresses were left out: {len(addresses):,}.")
    for name in (name for name in roles.observations if name not in addresses):
        column, reason = sheet.column(name), None
        coded = name in roles.categories or column.holds_codes
        share = 1.0 if column.opens_with_numbers and not coded else column.share_of_numbers()
        if name in roles.impersonal:
            census = Census.of(column, episodes) if coded or share <= 0.5 else Census([], np.zeros(0))
            reason = "it holds e-mail addresses" if any(map(privacy.is_email, census.values)) else None
        elif privacy.holds_contact_numbers(name, list(map(label_text, column.sample.values[:50].to_pylist()))):
            reason = "its values are people's own numbers"
        elif coded or share <= 0.5:
            census = Census.of(column, episodes)
            reason = privacy.why_personal(name, *census, are_numbers=share == 1 and not column.holds_codes)
        if reason and (name in named or name in roles.categories):
            raise OffrlError(
                f"the column {name!r} singles people out ({reason}), and a policy would keep them; leave it out, put "
                "a coarser column in its place or, if its values are not of people, list it under impersonal."
            )
        if reason:
            remarks.append(f"The column {name!r} was left out, since it singles people out: {reason}. {OVERRIDE}")
        elif coded or (share <= 0.5 and column.holds_words):
            words[name] = census
        else:
            numbers.append(name)
    if not words and not numbers:
        raise OffrlError(f"no observation is left. {' '.join(remarks)}")
    return words, numbers, remarks


def _category(sheet: Sheet, roles: Roles, name: str, census: Census, episodes: np.ndarray, room: int) -> Feature:
    column, holders = sheet.column(name), dict(zip(*census, strict=True))
    column.refuse_errors(but=NOT_AVAILABLE)
    if roles.next_observations:
        following = sheet.column(roles.next_observations[roles.observations.index(name)])
        for value, count in zip(*Census.of(following, episodes), strict=True):
            holders[value] = max(count, holders.get(value, 0))
    holders.pop(NOT_AVAILABLE, None)
    states = column.share_of_numbers() == 1 and not column.holds_codes
    people = 0 if states else max(int(census.holders.sum()), np.count_nonzero(np.bincount(episodes)))
    rare = privacy.too_rare(list(holders), np.array(list(holders.values())), people)
    rare &= name not in roles.impersonal
    kept = [value for value, left_out in zip(holders, rare, strict=True) if not left_out]
    if name not in roles.categories:
        common = set(map(folded, kept))  # a misspelling of one of these points at nobody
        column.refuse_twins([value for value in holders if folded(value) in common], "list it under categories")
    if len(kept) > room:
        raise OffrlError(
            f"with the {len(kept):,} distinct values of the column {name!r}, the categories pass their "
            f"limit of {MAX_CATEGORIES:,}; group them, or leave the column out."
        )
    return Feature(name, tuple(sorted(kept, key=_numbers_first)), pooled=bool(rare.any()))


def encode(
    schema: Schema, sheet: Sheet, rows: np.ndarray | None = None, names: Sequence[str] | None = None
) -> dict[str, np.ndarray]:
    """The parts of these rows. `names` are the columns to read in place of the features' own."""
    name_of, units = dict(zip(schema.names, names or schema.names, strict=True)), dict(schema.written.units)
    taken = slice(None) if rows is None else rows

    def column(name: str) -> Column:
        if name in schema.written.sparse and sheet.delimiter is None and sheet.find(name_of[name]) is None:
            return Column(name, pa.nulls(sheet.rows, pa.string()), sheet.row_number, sheet.style)
        return sheet.column(name_of[name])

    def read(feature: Feature) -> np.ndarray:
        return _numbers(column(feature.name), units.get(feature.name))[taken]

    for name in name_of.values() if sheet.rows >= MANY_ROWS else ():
        sheet.find(name)  # it adds a list's items to the sheet, which threads must not
    numbers = in_parallel(read, schema.numbers, sheet.rows)
    codes = [_codes(column(each.name), each)[taken] for each in schema.category_parts.values()]
    return schema.parts(np.stack(numbers, 1) if numbers else None, codes)


def _numbers(column: Column, unit: str | None) -> np.ndarray:
    numbers = column.numbers()
    if unit and column.unit not in ("", unit):
        column.refuse(column.numerals.units != "", f"is not in the training log's unit, {unit}; convert it.")
    return numbers


def _numbers_first(text: str) -> tuple[Any, ...]:
    """Whole numbers by size, before all other text."""
    return (0, int(text), text) if text.removeprefix("-").isdecimal() and len(text) < 100 else (1, 0, text)


def _codes(column: Column, feature: Feature) -> np.ndarray:
    values, places = column.distinct()
    texts, known = list(map(label_text, values.to_pylist())), feature.codes
    if not known.keys() >= set(texts):
        # Other programs read 02134 as 2134, and offrl 0.3 kept a CSV cell's leading apostrophe.
        other = {text.lstrip("0") if text.isdigit() else formulas.unescaped(text): code for text, code in known.items()}
        known = {NOT_AVAILABLE: 0} | other | known
    codes = np.array([*(known.get(text, 0 if feature.pooled else -1) for text in texts), 0], np.float32)[places]
    if (codes < 0).any():
        listed = list(feature.codes)
        private = len(listed) > privacy.SOME_VALUES or any(map(privacy.is_contact, listed))
        choices = "" if private else f" ({', '.join(map(repr, listed))})"
        column.refuse(codes < 0, f"is no category of the training log{choices}; fix it, or empty it to mean unknown.")
    return codes
