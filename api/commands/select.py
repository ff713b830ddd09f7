"""Trains a shortlist on a log, picks the best, and says whether it beats current practice. It resumes."""

from typing import Any

from absl import flags

import offrl
from offrl.commands import shared
from offrl.devices import use_cpu_cores

LARGEST_POPULATION = 4


def define(options: flags.FlagValues) -> None:
    own: dict[str, Any] = {"flag_values": options}
    shared.define_dataset(options)
    flags.DEFINE_string("workdir", None, "The folder for result.json, policy/ and report.html.", **own)
    shared.define_discount(options)
    flags.DEFINE_float("budget_minutes", 10, "Training is sized to take about this long on two cores.", **own)
    flags.DEFINE_integer("seed", 0, "The seed of the split and of all that is trained.", **own)


def run(options: flags.FlagValues, rest: list[str]) -> dict[str, Any]:
    shared.require(options, "dataset", "workdir")
    data = shared.load_dataset(options)
    use_cpu_cores(LARGEST_POPULATION)
    found = offrl.select(data, options.discount, options.budget_minutes, workdir=options.workdir, seed=options.seed)
    return {"workdir": options.workdir, **found.result}


def describe(result: dict[str, Any]) -> str:
    lines = [f"Note: {note}" for note in result["data"]["warnings"]]
    lines += [f"Verdict: {result['verdict']}, for {result['winner']}", *(f"  {each}" for each in result["reasons"])]
    return "\n".join([*lines, f"Saved {result['workdir']}/policy and {result['workdir']}/report.html"])
