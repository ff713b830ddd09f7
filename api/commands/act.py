"""Adds a policy's action, and that action's probability, to every row of a table. It prints CSV."""

import json
from typing import Any

from absl import flags

import offrl
from offrl.commands import shared


def define(options: flags.FlagValues) -> None:
    own: dict[str, Any] = {"flag_values": options}
    flags.DEFINE_string("policy", None, "A saved policy's folder.", **own)
    flags.DEFINE_string("input", None, "A table with the columns that the policy learned from.", **own)
    flags.DEFINE_string("output", None, "A new .csv or .parquet file, in place of standard output.", **own)
    flags.DEFINE_integer("seed", None, "Makes a sampling policy's draws repeatable.", lower_bound=0, **own)
    flags.DEFINE_list("allowed", None, "The columns of allowed actions, if the policy's log had others or none.", **own)
    shared.define_acting(options)
    shared.define_style(options)


def run(options: flags.FlagValues, rest: list[str]) -> Any:
    from offrl.data.tabular.writing import as_csv
    from offrl.runtime.policy.deciding import decide_rows

    shared.require(options, "policy", "input")
    policy = shared.load_policy(options, options.policy)
    policy.reset(options.seed)
    how = {"allowed": options.allowed, **shared.style(options)}
    if options.output:
        return {"output": options.output, "rows": len(offrl.act(policy, options.input, options.output, **how))}
    decided = decide_rows(policy, options.input, **how)
    if options.json:
        return json.loads(decided.table.to_json(orient="records", date_format="iso", double_precision=15))
    return as_csv(*decided).decode()


def describe(value: Any) -> str:
    return value.rstrip("\r\n") if isinstance(value, str) else f"Saved {value['rows']:,} rows to {value['output']}"
