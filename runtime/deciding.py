"""`offrl.act`: a policy's decisions for every row of a table."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from offrl.data.errors import OffrlError, OffrlWarning
from offrl.data.outputs import writable
from offrl.data.tabular.roles import read_roles
from offrl.data.tabular.sheet import Sheet, open_sheet
from offrl.runtime import files
from offrl.runtime.chunks import in_chunks
from offrl.runtime.policy import Decision, Policy

PROBABILITY = "probability"
# A spreadsheet runs a cell that starts like this, unless it is just a number.
FORMULA, NUMBER = re.compile(r"\s*[=+\-@]|[\t\r]"), re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


def act(policy: Policy, rows: Any, output: str | os.PathLike[str] | None = None, **style: Any) -> pd.DataFrame:
    """The rows of a file or a DataFrame, in their order, each with the policy's action and its probability.

    `output` is a new CSV or Parquet file for them. `style` is as for `offrl.load`, such as `decimal=","`.
    """
    codec, path = policy.actor.blueprint.codec, None if output is None else writable(output, "decisions")
    if not (names := codec.schema.names if codec.schema else codec.fields[0].columns):
        raise OffrlError("This policy did not learn from named columns; call policy.act with arrays.")
    if policy.remembers:
        raise OffrlError(f"This {policy.algorithm} policy has a memory, so rows are not independent; call policy.act.")
    if path and path.suffix.lower() not in (".csv", ".parquet"):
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
        files.write_bytes(path, as_csv(table).encode() if path.suffix.lower() == ".csv" else table.to_parquet())
    return table


def _decisions(policy: Policy, sheet: Sheet) -> dict[str, Any]:
    codec, schema = policy.actor.blueprint.codec, policy.schema
    parts, _, masks = codec.host_inputs(
        sheet if schema else {name: sheet.column(name).numbers() for name in codec.fields[0].columns}
    )
    if schema and schema.allowed and masks is None:
        warnings.warn(f"The rows lack {schema.allowed[0]!r}, so every action is allowed.", OffrlWarning, stacklevel=3)

    def decide(rows: np.ndarray) -> Decision:
        chunk = {name: part[rows] for name, part in parts.items()}
        return policy.decide_on_parts(chunk, None if masks is None else masks[rows])

    actions, probabilities = in_chunks(decide, np.arange(sheet.rows), parts, codec.actions)
    columns = actions.reshape(sheet.rows, -1).T
    numbered = ["action"] if len(columns) == 1 else [f"action_{index}" for index in range(len(columns))]
    decided = dict(zip(schema.actions if schema else numbered, columns, strict=True))
    return decided if probabilities is None else decided | {PROBABILITY: probabilities}


def as_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) and not NUMBER.fullmatch(cell) else cell

    texts = {name: table[name].map(inert) for name in table if not pd.api.types.is_numeric_dtype(table[name])}
    return str(table.assign(**texts).rename(columns=inert).to_csv(index=False, lineterminator="\r\n"))
