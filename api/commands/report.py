"""Writes one HTML page on a selection, or on all the training runs in some folders."""

from typing import Any

from absl import flags

import offrl
from offrl.commands import shared


def define(options: flags.FlagValues) -> None:
    own: dict[str, Any] = {"flag_values": options}
    flags.DEFINE_multi_string("workdir", None, "A folder of select, train or sweep. Repeat it to compare.", **own)
    flags.DEFINE_string("output", None, "The file to write; by default report.html in the first workdir.", **own)


def accepts(word: str, rest: list[str]) -> bool:
    return not word.startswith("-")


def run(options: flags.FlagValues, rest: list[str]) -> dict[str, Any]:
    if not rest:
        shared.require(options, "workdir")
    return {"output": str(offrl.report([*(options.workdir or ()), *rest], options.output))}


def describe(value: dict[str, Any]) -> str:
    return f"Saved {value['output']}"
