"""What every launcher shares: its flags, its errors, and where its table goes."""

import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import app, flags, logging
from ml_collections import ConfigDict, config_flags

import offrl
from offrl.cli import plain_messages
from offrl.commands.shared import table
from offrl.data.errors import unknown
from offrl.devices import use_cpu_cores

Rows = list[dict[str, Any]]


def launch(experiment: Callable[[ConfigDict, Path | None], Rows], defaults: ConfigDict) -> None:
    """Runs `experiment(config, workdir)` and prints its rows. With --workdir they are saved as table.csv too."""

    def parse(argv: list[str]) -> list[str]:
        for word in argv[1:]:
            name = word.removeprefix("--config.").partition("=")[0].partition(".")[0]
            if word.startswith("--config.") and name not in defaults:
                raise unknown("setting", name, defaults)
        config_flags.DEFINE_config_dict("config", defaults, f"Settings, as --config.NAME=V. Defaults:\n{defaults}")
        flags.DEFINE_string("workdir", None, "A folder for the table, the figures and the runs, which resume.")
        return flags.FLAGS(argv)

    def main(argv: list[str]) -> None:
        if argv[1:]:
            raise unknown("argument", argv[1], ["--config.NAME=V", "--workdir"])
        logging.set_verbosity(logging.WARNING)
        workdir = Path(flags.FLAGS.workdir).expanduser() if flags.FLAGS.workdir else None
        if workdir is not None:
            workdir.mkdir(parents=True, exist_ok=True)
        use_cpu_cores(flags.FLAGS.config.get("seeds", 1))
        rows = experiment(flags.FLAGS.config, workdir)
        for columns, alike in itertools.groupby(rows, list):
            print(table([columns, *(list(map(_cell, row.values())) for row in alike)]), end="\n\n")
        if workdir is not None:
            import pandas as pd

            pd.DataFrame(rows).to_csv(workdir / "table.csv", index=False)

    with plain_messages():
        app.run(main, sys.argv, flags_parser=parse)


def train(name: str, workdir: Path | None, *arguments: Any, **options: Any) -> "offrl.Run":
    """`offrl.train` in the folder `runs/<name>` of the workdir. Ctrl-C ends the experiment, not just this run."""
    print(f"Run {name}", file=sys.stderr)
    run = offrl.train(*arguments, workdir=workdir and workdir / "runs" / name, **options)
    if run.interrupted:
        raise KeyboardInterrupt
    return run


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value)
