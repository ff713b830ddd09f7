"""What every launcher shares: its flags, its errors, and where its table goes."""

import hashlib
import io
import itertools
import json
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from absl import app, flags, logging
from matplotlib.figure import Figure
from ml_collections import ConfigDict, config_flags

import offrl
from offrl.cli import plain_messages
from offrl.commands.shared import table
from offrl.data.errors import unknown
from offrl.data.outputs import writable
from offrl.devices import use_cpu_cores
from offrl.runtime.storage import files, holding

type Rows = list[dict[str, Any]]
TABLE, CHECKSUMS = "table.csv", ".offrl-outputs.json"


def launch(
    experiment: Callable[[ConfigDict, Path | None], Rows],
    defaults: ConfigDict,
    failure: Callable[[Rows], str | None] = lambda rows: None,
) -> None:
    """Runs `experiment(config, workdir)` and prints its rows. With --workdir they are saved as table.csv too."""

    def parse(argv: list[str]) -> list[str]:
        for word in argv[1:]:
            name = word.removeprefix("--config.").partition("=")[0].partition(".")[0]
            if word.startswith("--config.") and name not in defaults:
                raise unknown("setting", name, defaults)
        config_flags.DEFINE_config_dict("config", defaults, f"Settings, as --config.NAME=V. Defaults:\n{defaults}")
        flags.DEFINE_string("workdir", None, "A folder or URL for the table, the figures and the runs, which resume.")
        if "data_dir" in defaults:
            flags.DEFINE_string("data_dir", None, "Short for --config.data_dir.")
        return flags.FLAGS(argv)

    def main(argv: list[str]) -> None:
        if argv[1:]:
            raise unknown("argument", argv[1], ["--config.NAME=V", "--workdir"])
        logging.set_verbosity(logging.WARNING)
        if "data_dir" in defaults and flags.FLAGS.data_dir:
            flags.FLAGS.config.data_dir = flags.FLAGS.data_dir
        use_cpu_cores(flags.FLAGS.config.get("seeds", 1))
        with holding.entered(flags.FLAGS.workdir or None) as workdir:
            tabulate(workdir)

    def tabulate(workdir: Path | None) -> None:
        if workdir is not None:
            _checked(workdir / TABLE)
        rows = experiment(flags.FLAGS.config, workdir)
        for columns, alike in itertools.groupby(rows, list):
            print(table([columns, *(list(map(_cell, row.values())) for row in alike)]), end="\n\n")
        if workdir is not None and not flags.FLAGS.config.get("dry_run"):
            import pandas as pd

            save(pd.DataFrame(rows).to_csv(index=False).encode(), workdir / TABLE)
        if message := failure(rows):
            raise offrl.OffrlError(message)

    with plain_messages():
        app.run(main, sys.argv, flags_parser=parse)


def save(content: bytes | Figure, path: Path) -> None:
    """Writes a table or a figure. Its checksum stays beside it, by which a later launch knows it as its own."""
    if not isinstance(content, bytes):
        content.savefig(picture := io.BytesIO(), format="png")
        content = picture.getvalue()
    listing, known = _checksums(_checked(path))
    files.write_json(listing, {"checksums": sorted({*known, hashlib.sha256(content).hexdigest()})})
    files.write_bytes(path, content)


def _checksums(path: Path) -> tuple[Path, list[str]]:
    listing = writable(path.with_name(CHECKSUMS), "checksums", lambda path: files.holds_keys(path, "checksums"))
    return listing, json.loads(listing.read_bytes())["checksums"] if listing.exists() else []


def _checked(path: Path) -> Path:
    known = _checksums(path)[1]
    return writable(path, "launcher's output", lambda path: hashlib.sha256(path.read_bytes()).hexdigest() in known)


def train(name: str, workdir: Path | None, *arguments: Any, using: Any = None, **options: Any) -> offrl.Run:
    """`offrl.train`, or `using`, in the workdir's `runs/<name>`. Ctrl-C ends the experiment, not just this run."""
    print(f"Run {name}", file=sys.stderr)
    run = (using or offrl.train)(*arguments, workdir=workdir and workdir / "runs" / name, **options)
    if run.interrupted:
        raise KeyboardInterrupt
    return run


def chosen(
    kind: str, listed: str, known: Collection[str], groups: Mapping[str, Collection[str]] | None = None
) -> list[str]:
    """The names in a setting that separates them by commas. A group stands for its members."""
    groups, words = groups or {}, listed.split(",")
    for word in set(words) - {*groups, *known}:
        raise unknown(kind, word, [*groups, *known])
    return [name for word in words for name in groups.get(word, [word])]


def sizes(config: ConfigDict) -> dict[str, Any]:
    """The settings for a launcher's `width`, where 0 keeps each algorithm's own."""
    return {"hidden_sizes": (config.width, config.width)} if config.width else {}


def scored(run: offrl.Run, point: int = 0) -> dict[str, Any]:
    """A table's columns for one point of a run's sweep."""
    score = run.scores[point]
    return {"return": score.mean, "seeds": [round(value, 1) for value in score.returns]}


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value)
