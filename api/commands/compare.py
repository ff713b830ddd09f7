"""Compares the runs in some folders. Give each as FOLDER, or as NAME=FOLDER to name its method."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from absl import flags

import offrl


def define(options: flags.FlagValues) -> None:
    own: dict[str, Any] = {"flag_values": options}
    flags.DEFINE_multi_string("workdir", [], "A folder of train or sweep, or NAME=FOLDER. Repeat it to compare.", **own)
    flags.DEFINE_string("score", None, "The score to compare; by default the normalised score, or the return.", **own)
    flags.DEFINE_bool("lower_is_better", False, "Says that the score is an error or a cost.", **own)
    flags.DEFINE_enum("uncertainty", "interval", ["interval", "std", "sem"], "What follows a mean's ±.", **own)
    flags.DEFINE_enum("format", "text", ["text", "markdown", "latex"], "The table is text, markdown or latex.", **own)


def accepts(word: str, rest: list[str]) -> bool:
    return not word.startswith("-")


def run(options: flags.FlagValues, rest: list[str]) -> dict[str, Any]:
    comparison = offrl.compare(
        [_named(word) for word in [*options.workdir, *rest]],
        options.score,
        uncertainty=options.uncertainty,
        higher_is_better=not options.lower_is_better,
    )
    formats = {"text": comparison.__repr__, "markdown": comparison.to_markdown, "latex": comparison.to_latex}
    return {
        "score": comparison.score,
        "table": json.loads(comparison.table.to_json(orient="records", double_precision=15)),
        "aggregate": json.loads(comparison.aggregate.to_json(orient="records", double_precision=15)),
        "improvements": list(map(dataclasses.asdict, comparison.improvements)),
        "notes": comparison.notes,
        "text": formats[options.format](),
    }


def _named(word: str) -> str | dict[str, str]:
    """A sweep's folders have = in their names, so a path that exists is never split."""
    from offrl.data.stores import is_url

    name, _, folder = word.partition("=")
    return {name: folder} if folder and not (is_url(word) or Path(word).expanduser().exists()) else word


def describe(value: dict[str, Any]) -> str:
    return str(value["text"])
