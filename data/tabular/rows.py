"""Shows a policy that learned from a table other rows: those it is to decide on, or another log's."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from offrl.data.actions import ActionSpace, DiscreteActions
from offrl.data.dataset import Dataset
from offrl.data.errors import OffrlError
from offrl.data.schema import Schema
from offrl.data.tabular import decisions, features
from offrl.data.tabular.roles import Style
from offrl.data.tabular.sheet import Sheet, columns_of, open_sheet


def sheet_of(rows: Any, schema: Schema) -> tuple[Sheet, bool]:
    """From a DataFrame, a dict of columns, a list of dicts or one row. Also says whether they were a batch."""
    if isinstance(rows, Sheet):
        return rows, True
    if isinstance(rows, list):
        rows = columns_of(rows)
    elif not hasattr(rows, "columns") and not _holds_columns(rows, schema):
        return open_sheet({name: [cell] for name, cell in rows.items()}, Style()), False
    return open_sheet(rows, Style()), True


def _holds_columns(rows: Mapping[Any, Any], schema: Schema) -> bool:
    """Judged by the first feature, since one row may hold lists too."""
    first = schema.names[0].casefold()
    for name, cells in rows.items():
        name = str(name).strip().casefold()
        if name == first:
            return np.ndim(cells) > 0
        if first.startswith(f"{name}."):
            cells = next(iter(cells.values()), 0) if isinstance(cells, Mapping) else np.asarray(cells, object)[0]
            return np.ndim(cells) > 0
    return False


def masks_of(sheet: Sheet, schema: Schema, space: ActionSpace) -> np.ndarray | None:
    """The allowed actions, if the rows have the columns that gave them in the log."""
    if not isinstance(space, DiscreteActions) or all(sheet.find(name) is None for name in schema.allowed):
        return None
    declared = dataclasses.replace(space, origin="declared")
    return decisions.read_masks([sheet.column(name) for name in schema.allowed], declared)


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
