"""Describes a dataset: episodes, returns, spaces and anything suspicious."""

from typing import Any

from absl import flags

from offrl.commands import shared

define = shared.define_dataset


def run(options: flags.FlagValues, rest: list[str]) -> dict[str, Any]:
    return shared.load_dataset(options).summary()


def describe(summary: dict[str, Any]) -> str:
    from offrl.data.audit import in_words

    warnings = [("warning", warning) for warning in summary["warnings"]]
    return shared.table([("dataset", summary["name"]), *in_words(summary), *warnings])
