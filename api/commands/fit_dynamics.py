"""Fits and saves a dynamics model for `offrl train --dynamics`. --config.NAME=V changes a setting."""

import dataclasses
from typing import Any

from absl import flags

import offrl
from offrl.commands import settings, shared

accepts = settings.accepts


def define(options: flags.FlagValues) -> None:
    own: dict[str, Any] = {"flag_values": options}
    shared.define_dataset(options)
    flags.DEFINE_string("output", None, "A folder for the model.", **own)
    flags.DEFINE_integer("seed", 0, "The seed of the held-out steps, the bootstrap samples and the networks.", **own)


def run(options: flags.FlagValues, rest: list[str]) -> dict[str, Any]:
    from offrl.algos import registry
    from offrl.runtime.dynamics import dynamics as models
    from offrl.runtime.storage import policy_file

    shared.require(options, "output")
    policy_file.checked(options.output, models.KIND)
    data = shared.load_dataset(options)
    config = settings.parse(registry.resolve("mopo", data.action_space.kind), rest)
    dynamics = offrl.fit_dynamics(data, config, seed=options.seed)
    dynamics.save(options.output)
    return {"output": options.output, "report": dataclasses.asdict(dynamics.report)}


def describe(value: dict[str, Any]) -> str:
    from offrl.runtime.dynamics.report import Report

    return f"{Report(**value['report'])}\nSaved to {value['output']}."
