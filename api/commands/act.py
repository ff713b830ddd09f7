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
    shared.define_acting(options)
    shared.define_style(options)


def run(options: flags.FlagValues, rest: list[str]) -> Any:
    from offrl.runtime.deciding import as_csv

    shared.require(options, "policy", "input")
    policy = shared.load_policy(options, options.policy)
    policy.reset(options.seed)
    table = offrl.act(policy, options.input, options.output, **shared.style(options))
    if options.output:
        return {"output": options.output, "rows": len(table)}
    return json.loads(table.to_json(orient="records", date_format="iso")) if options.json else as_csv(table)


def describe(value: Any) -> str:
    return value.rstrip("\r\n") if isinstance(value, str) else f"Saved {value['rows']:,} rows to {value['output']}"
