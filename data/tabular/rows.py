"""Shows a policy that learned from a table other rows: those it is to decide on, or another log's."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.actions import ActionSpace, DiscreteActions
from offrl.data.dataset import Dataset
from offrl.data.errors import OffrlError
from offrl.data.schema import ALLOWED_NAMES, Schema, Written
from offrl.data.tabular import decisions, features
from offrl.data.tabular.roles import Style
from offrl.data.tabular.sheet import Sheet, columns_of, flattened, plain
from offrl.data.tabular.sources import open_sheet


def open_rows(source: Any, style: Style, names: Sequence[str], written: Written) -> Sheet:
    """Opens rows to decide on. What they leave open is settled as it was for the training log."""
    style = dataclasses.replace(style, missing=(*style.missing, *written.missing))
    told = {option: value for option, value in written.options if getattr(style, option) == getattr(Style, option)}
    sheet = None
    if told.keys() - {"decimal"} and isinstance(source, Path):
        with contextlib.suppress(OffrlError):
            sheet = open_sheet(source, style, names)
        if sheet is None or sheet.find(names[0]) is None:
            options: dict[str, Any] = told | {"decimal": style.decimal}
            sheet = open_sheet(source, dataclasses.replace(style, **options), names)
    sheet = sheet or open_sheet(source, style, names)
    if isinstance(source, Path) and sheet.delimiter != written.delimiter:
        return sheet
    usual = dict.fromkeys(() if isinstance(source, Path) else names, ".") | dict(written.marks)
    return dataclasses.replace(sheet, usual_marks={plain(name): mark for name, mark in usual.items()})


def sheet_of(rows: Any, schema: Schema) -> tuple[Sheet, bool]:
    """From a DataFrame, a dict of columns, a list of dicts or one row. Also says whether they were a batch."""
    if isinstance(rows, Sheet):
        return rows, True
    batched = isinstance(rows, list) or hasattr(rows, "columns") or _holds_columns(rows, schema)
    columns = columns_of(rows) if isinstance(rows, list) else rows
    columns = columns if batched else {name: [cell] for name, cell in rows.items()}
    return open_rows(columns, Style(), schema.names, schema.written), batched


def _holds_columns(rows: Mapping[Any, Any], schema: Schema) -> bool:
    """Judged by the first feature that is there, since one row may hold lists too."""
    given = {plain(name): cells for name, cells in flattened(rows)}
    for feature in map(plain, schema.names):
        if feature in given:
            return _is_list(given[feature])
        for name in (name for name, cells in given.items() if feature.startswith(f"{name}.") and _is_list(cells)):
            return any(_is_list(cell) or isinstance(cell, Mapping) for cell in given[name])
    return False


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple | range) or getattr(cell, "ndim", 0) > 0


def masks_of(sheet: Sheet, schema: Schema, space: ActionSpace, names: Sequence[str] = ()) -> np.ndarray | None:
    """The allowed actions, from the columns of these names, or else from those that gave them in the log."""
    if not names and any(map(sheet.find, schema.allowed)):
        names = schema.allowed
    if not names:
        taken = (*schema.names, *schema.written.not_masks)
        names = [own for name in ALLOWED_NAMES if (own := sheet.find(name)) and plain(own) not in map(plain, taken)][:1]
    if not (names and isinstance(space, DiscreteActions)):
        return None
    declared = dataclasses.replace(space, origin="declared")
    masks = decisions.read_masks([sheet.column(name) for name in names], declared)
    sheet.column(names[0]).refuse(~masks.any(1), "starts a row of flags that allow no action; set one.")
    return masks


def recoded(data: Dataset, schema: Schema) -> Dataset:
    """A table's log with another's order of columns, categories and fills."""
    assert data.schema is not None
    try:
        parts = features.encode(schema, open_sheet(data.schema.frame(data.store.parts), Style()))
    except OffrlError as error:
        raise OffrlError(f"The log {data.name} does not fit the policy: {error}") from None
    return dataclasses.replace(
        data,
        store=dataclasses.replace(data.store, parts=parts),
        categories=schema.states,
        column_names=schema.plain_columns,
        schema=dataclasses.replace(data.schema, features=schema.features),
    )
