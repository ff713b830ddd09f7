"""Logs a policy's episodes as a Minari dataset, with the probability of each action taken."""

from typing import Any

from absl import flags

import offrl
from offrl.commands import inspect, shared

describe = inspect.describe


def define(options: flags.FlagValues) -> None:
    shared.define_rollouts(options, episodes=100)
    flags.DEFINE_string("output", None, "A new folder for the dataset.", flag_values=options)


def run(options: flags.FlagValues, rest: list[str]) -> dict[str, Any]:
    shared.require(options, "output")
    return offrl.collect(*shared.rollout_arguments(options), output=options.output).summary()
