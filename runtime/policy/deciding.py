"""`offrl.act`: a policy's decisions for every row of a table."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from offrl.data.errors import OffrlError, OffrlWarning
from offrl.data.outputs import writable
from offrl.data.schema import Feature, Schema
from offrl.data.tabular import features
from offrl.data.tabular.roles import STYLE_OPTIONS, read_roles
from offrl.data.tabular.rows import masks_of, open_rows
from offrl.data.tabular.sheet import Sheet
from offrl.data.tabular.writing import as_csv
from offrl.runtime.devices.compiling import in_chunks
from offrl.runtime.policy.policy import Decision, Policy
from offrl.runtime.storage import files

PROBABILITY = "probability"


class Decided(NamedTuple):
    """Rows with their decisions, and the marks that their text is written with."""

    table: pd.DataFrame
    delimiter: str
    decimal: str


def act(policy: Policy, rows: Any, output: str | os.PathLike[str] | None = None, **options: Any) -> pd.DataFrame:
    """The rows of a file or a DataFrame, in their order, each with the policy's action and its probability.

    `output` is a new CSV or Parquet file for them. `options` are `allowed` and those of `offrl.load` that say how a
    file is written, such as `decimal=","`.
    """
    path = None if output is None else writable(output, "decisions")
    if path and path.suffix.lower() not in (".csv", ".parquet"):
        raise OffrlError(f"The output must be a new .csv or .parquet file, unlike {path}.")
    table, *marks = decide_rows(policy, rows, **options)
    if path:
        files.write_bytes(path, as_csv(table, *marks) if path.suffix.lower() == ".csv" else table.to_parquet())
    return table


def decide_rows(policy: Policy, rows: Any, allowed: str | Sequence[str] | None = None, **style: Any) -> Decided:
    if not isinstance(policy, Policy):
        raise OffrlError(f"act takes a policy that offrl learned, not {type(policy).__name__}; call your own yourself.")
    codec = policy.actor.blueprint.codec
    schema = policy.schema or Schema(tuple(map(Feature, codec.fields[0].columns)))
    if not schema.names:
        raise OffrlError("This policy did not learn from named columns; call policy.act with arrays.")
    if codec.goal_parts:
        raise OffrlError(
            "This policy acts towards a goal, which a table's rows lack; call policy.act(rows, goal=goal)."
        )
    if policy.remembers:
        raise OffrlError(f"This {policy.algorithm} policy has a memory, so rows are not independent; call policy.act.")
    for option in style.keys() - STYLE_OPTIONS:
        raise OffrlError(f"act has no option {option!r}; drop it.")
    if allowed and not codec.discrete:
        raise OffrlError("allowed is for discrete actions, and this policy's are continuous; drop it.")
    roles, how, _ = read_roles({"allowed": allowed}, style)
    source = Path(rows).expanduser() if isinstance(rows, str | os.PathLike) else rows
    try:
        sheet = open_rows(source, how, schema.names, schema.written)
        cells = sheet.table()
        if not sheet.rows:
            raise OffrlError("it has a header and no rows.")
        names = [own for pattern in roles.allowed for own in sheet.matching(pattern) or [pattern]]
        decided = _decisions(policy, sheet, masks_of(sheet, schema, codec.actions, names))
    except OffrlError as error:
        raise OffrlError(f"{rows if isinstance(source, Path) else 'the table'}: {error}") from None
    table = cells.to_pandas(integer_object_nulls=True)
    for name, column in decided.items():
        while sheet.find(name) is not None:
            name = f"policy_{name}"
        table[name] = column
    for remark in sheet.remarks:
        warnings.warn(remark, OffrlWarning, stacklevel=3)
    # The cells are copied as they are, so the new ones must be written like them.
    if not (decimal := sheet.style.decimal):
        decimal = (
            "," if "." not in sheet.needed_marks() and (sheet.marks or {*sheet.usual_marks.values()}) == {","} else "."
        )
    return Decided(table, ";" if sheet.delimiter == ";" or decimal == "," else ",", decimal)


def _decisions(policy: Policy, sheet: Sheet, masks: np.ndarray | None) -> dict[str, Any]:
    codec, schema = policy.actor.blueprint.codec, policy.schema
    if schema:
        parts = features.encode(schema, sheet)
    else:
        parts = codec.host_observations({name: sheet.column(name).numbers() for name in codec.fields[0].columns})[0]

    def decide(rows: np.ndarray) -> Decision:
        chunk = {name: part[rows] for name, part in parts.items()}
        return policy.decide_on_parts(chunk, None if masks is None else masks[rows])

    actions, probabilities = in_chunks(decide, np.arange(sheet.rows), parts, codec.actions)
    if isinstance(actions, dict):  # a part of several columns becomes a list in each cell
        named = {name: actions[name] for name in (schema.actions if schema else actions)}
        decided = {name: part if part.ndim == 1 else part.tolist() for name, part in named.items()}
    else:
        columns = actions.reshape(sheet.rows, -1).T
        numbered = ["action"] if len(columns) == 1 else [f"action_{index}" for index in range(len(columns))]
        decided = dict(zip(schema.actions if schema else numbered, columns, strict=True))
    return decided if probabilities is None else decided | {PROBABILITY: probabilities}
