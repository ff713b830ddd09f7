"""Writes a policy as one file that runs without offrl, with its scaling inside."""

from typing import Any

from absl import flags

import offrl
from offrl.commands import shared


def define(options: flags.FlagValues) -> None:
    own: dict[str, Any] = {"flag_values": options}
    flags.DEFINE_string("policy", None, "A saved policy's folder.", **own)
    flags.DEFINE_enum("format", "onnx", ["onnx", "stablehlo"], "The file's format. ONNX needs the extra onnx.", **own)
    flags.DEFINE_string("output", None, "The file to write.", **own)
    flags.DEFINE_bool("masks", None, "Take allowed actions as an input; always if the log forbade any.", **own)
    shared.define_acting(options)


def run(options: flags.FlagValues, rest: list[str]) -> dict[str, Any]:
    shared.require(options, "policy", "output")
    policy = shared.load_policy(options, options.policy)
    return {"output": options.output, **offrl.export(policy, options.output, options.format, masks=options.masks)}


def describe(value: dict[str, Any]) -> str:
    rows = [
        (side.removesuffix("s"), name, about["type"], str(about["shape"]).replace("None", "batch"))
        for side in ("inputs", "outputs")
        for name, about in value[side].items()
    ]
    return f"{shared.table(rows)}\nSaved {value['output']}"
