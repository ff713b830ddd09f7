"""`offrl.act`: a policy's decisions for every row of a table."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from offrl.data.errors import OffrlError, OffrlWarning
from offrl.data.tabular.roles import read_roles
from offrl.data.tabular.sheet import Sheet, open_sheet
from offrl.runtime import files
from offrl.runtime.policy import Policy

ROWS_AT_ONCE = 4096
PROBABILITY = "probability"
# A spreadsheet runs a cell that starts like this, unless it is just a number.
FORMULA, NUMBER = re.compile(r"\s*[=+\-@]|[\t\r]"), re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


def act(policy: Policy, rows: Any, output: str | os.PathLike[str] | None = None, **style: Any) -> pd.DataFrame:
    """The rows of a file or a DataFrame, in their order, each with the policy's action and its probability.

    `output` is a new CSV or Parquet file for them. `style` is as for `offrl.load`, such as `decimal=","`.
    """
    codec, path = policy.actor.blueprint.codec, None if output is None else Path(output).expanduser()
    if not (names := codec.schema.names if codec.schema else codec.fields[0].columns):
        raise OffrlError("This policy did not learn from named columns; call policy.act with arrays.")
    if policy.remembers:
        raise OffrlError(f"This {policy.algorithm} policy has a memory, so rows are not independent; call policy.act.")
    if path and (path.exists() or path.suffix.lower() not in (".csv", ".parquet")):
        raise OffrlError(f"The output must be a new .csv or .parquet file, unlike {path}.")
    _, how, stray = read_roles(None, style)
    for option in stray:
        raise OffrlError(f"act has no option {option!r}; drop it.")
    source = Path(rows).expanduser() if isinstance(rows, str | os.PathLike) else rows
    try:
        sheet = open_sheet(source, how, names)
        table = sheet.frame()
        if not sheet.rows:
            raise OffrlError("it has a header and no rows.")
        decided = _decisions(policy, sheet)
    except OffrlError as error:
        raise OffrlError(f"{rows if isinstance(source, Path) else 'the table'}: {error}") from None
    for name, column in decided.items():
        while sheet.find(name) is not None:
            name = f"policy_{name}"
        table[name] = column
    for remark in sheet.remarks:
        warnings.warn(remark, OffrlWarning, stacklevel=2)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_bytes(path, as_csv(table).encode() if path.suffix.lower() == ".csv" else table.to_parquet())
    return table


def _decisions(policy: Policy, sheet: Sheet) -> dict[str, Any]:
    codec, schema = policy.actor.blueprint.codec, policy.schema
    parts, _, masks = codec.host_inputs(
        sheet if schema else {name: sheet.column(name).numbers() for name in codec.fields[0].columns}
    )
    if schema and schema.allowed and masks is None:
        warnings.warn(f"The rows lack {schema.allowed[0]!r}, so every action is allowed.", OffrlWarning, stacklevel=3)
    size, decisions = min(sheet.rows, ROWS_AT_ONCE), []
    for start in range(0, sheet.rows, size):
        rows = np.minimum(start + np.arange(size), sheet.rows - 1)  # one shape compiles
        chunk = {name: part[rows] for name, part in parts.items()}
        decisions.append(
            policy.decide(
                schema.frame(chunk) if schema and "" not in chunk else chunk[""],
                mask=None if masks is None else masks[rows],
            )
        )
    actions = np.concatenate([each.action for each in decisions])[: sheet.rows].reshape(sheet.rows, -1)
    names = (
        schema.actions
        if schema
        else ["action"]
        if actions.shape[1] == 1
        else [f"action_{i}" for i in range(actions.shape[1])]
    )
    decided = dict(zip(names, actions.T, strict=True))
    if decisions[0].probability is not None:
        decided[PROBABILITY] = np.concatenate([each.probability for each in decisions])[: sheet.rows]
    return decided


def as_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) and not NUMBER.fullmatch(cell) else cell

    texts = {name: table[name].map(inert) for name in table if not pd.api.types.is_numeric_dtype(table[name])}
    return str(table.assign(**texts).rename(columns=inert).to_csv(index=False, lineterminator="\r\n"))
