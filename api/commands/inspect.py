"""Describes a dataset: episodes, returns, spaces and anything suspicious."""

from typing import Any

from absl import flags

from offrl.commands import shared

define = shared.define_dataset


def run(options: flags.FlagValues, rest: list[str]) -> dict[str, Any]:
    return shared.load_dataset(options).summary()


def describe(summary: dict[str, Any]) -> str:
    def spread(what: str) -> str:
        if summary[f"mean_{what}"] is None:
            return "none"
        return "mean {:.2f}, from {:.6g} to {:.6g}".format(*(summary[f"{of}_{what}"] for of in ("mean", "min", "max")))

    rows = [
        ("dataset", summary["name"]),
        ("episodes", f"{summary['episodes']:,}, of which {summary['terminated_episodes']:,} terminated"),
        ("steps", f"{summary['steps']:,}, of which {summary['transitions']:,} serve value learning"),
        ("length", spread("length")),
        ("return", spread("return")),
        ("observations", summary["observations"]),
        ("actions", summary["actions"]),
        ("propensities", "logged" if summary["propensities"] else "not logged"),
    ]
    return shared.table([*rows, *(("warning", warning) for warning in summary["warnings"])])
