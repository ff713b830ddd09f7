"""Methods by tasks by seeds on D4RL or Minari, each under the record of its published score.

Tasks are names or groups from `d4rl_tasks`. It says how long it will take, and then fetches the data that it lacks.
"""

import dataclasses
import functools
import hashlib
import json
import math
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from ml_collections import ConfigDict

import offrl
from offrl.algos.settings import settings_of
from offrl.data.arguments import whole_number
from offrl.data.errors import unknown
from offrl.data.readers.download import fetch_minari
from offrl.envs.pool import make_env
from offrl.experiments import figures
from offrl.experiments.benchmarks.d4rl_cells import Cell, given_settings
from offrl.experiments.benchmarks.d4rl_files import SERVER, File
from offrl.experiments.benchmarks.d4rl_tasks import GROUPS, TASKS
from offrl.experiments.benchmarks.d4rl_timing import check_fits, finished, in_words, plain_exhaustion, seconds_left
from offrl.experiments.launch import Rows, chosen, launch, save, train


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "tasks": "locomotion",
            "algos": "bc,td3_bc,awac,cql,iql,rebrac",  # dt's record takes about 10 GB a seed
            "data_dir": "~/.d4rl/datasets",
            "server": SERVER,  # of D4RL's files; an empty one fetches none
            "estimate": True,  # times each method before anything else
            "dry_run": False,  # lists the runs, and neither fetches nor trains
            "evaluations": 1,  # in each run; the table has the last
            # These depart from a record, and 0 or an empty value keeps to it.
            "seeds": 4,
            "steps": 0,
            "episodes": 0,
            "env": "",  # a Gymnasium id in place of each task's own
            "presets": True,  # without them, each algorithm has its defaults
            "width": 0,  # of two hidden layers
            "settings": "{}",  # JSON, for every algorithm that has them
        }
    )


def task_names(listed: str) -> list[str]:
    return chosen("task", listed, TASKS, GROUPS)


def plan(config: ConfigDict) -> list[Cell]:
    """A run takes hours, so whatever is wrong is named before the first one."""
    for name, least in {"evaluations": 1, "seeds": 1, "steps": 0, "episodes": 0}.items():
        whole_number(name, config[name], least)
    pairs = dict.fromkeys((name, algo) for name in task_names(config.tasks) for algo in config.algos.split(","))
    cells = [Cell.of(name, algo, config) for name, algo in pairs]
    known = {name for cell in cells for name in settings_of(cell.config)}
    for name in given_settings(config).keys() - known:
        raise unknown("setting", name, known)
    for env in {cell.env for cell in cells}:
        make_env(env).close()
    for cell in cells if not (config.server or config.dry_run) else ():
        cell.task.locate(config.data_dir)
    return cells


def announce(cells: list[Cell], config: ConfigDict, workdir: Path | None) -> list[str | None]:
    """Says what is still to do, and returns each cell's time."""
    files = {cell.task.source for cell in cells if isinstance(cell.task.source, File)}
    if missing := [file.size for file in files if not file.under(config.data_dir).exists()]:
        print(f"To download into {config.data_dir}: {sum(missing) / 1e6:,.0f} MB.", file=sys.stderr)
    if not config.estimate:
        return [None] * len(cells)
    print("Timing a few updates of each method.", file=sys.stderr)
    seconds = seconds_left(cells, workdir, config.evaluations)
    models = ", after the dynamics models are fitted" * any(cell.algorithm.model_based for cell in cells)
    solvers = ", not counting methods that solve their log in one go" * any(cell.algorithm.solve for cell in cells)
    left = f"{sum(map(bool, seconds))} of {len(cells)}"
    print(f"Runs to do: {left}, in about {in_words(sum(seconds))}{models}{solvers}.", file=sys.stderr)
    return [in_words(each) for each in seconds]


def dynamics_for(cell: Cell, data: offrl.Dataset, workdir: Path | None) -> offrl.Dynamics:
    """It is given the task's rule for where episodes end, as in the sources. Methods with the same model share it."""
    digest = hashlib.sha256(json.dumps([cell.model_settings, data.hash]).encode()).hexdigest()
    folder = workdir and workdir / "models" / cell.task_name / digest[:12]
    if folder and (folder / "model.json").exists():
        return offrl.load_dynamics(folder)
    dynamics = offrl.fit_dynamics(data, cell.model_settings, termination=cell.task.termination)
    if folder:
        dynamics.save(folder)
    return dynamics


def trained(cell: Cell, config: ConfigDict, workdir: Path | None) -> offrl.Run:
    data = cell.load(config.data_dir)
    options: dict[str, Any] = {"seeds": cell.seeds, "preset": cell.preset, "config": cell.settings, "env": cell.env}
    options |= {"episodes": cell.episodes, "eval_every": math.ceil(cell.steps / config.evaluations)}
    if cell.algorithm.model_based:
        options["dynamics"] = dynamics_for(cell, data, workdir)
    with plain_exhaustion(cell):
        return train(cell.name, workdir, cell.algo, data, cell.steps, **options)


def scored_row(cell: Cell, run: offrl.Run, other_file: bool) -> dict[str, Any]:
    (score,) = run.scores
    found = {"return": score.mean, "low": score.low, "high": score.high, "normalised": score.normalized}
    stopped = [member for member in run.members if member.stopped_at is not None]
    diverged = [f"diverged: seed {member.seed} is scored at step {member.stopped_at:,}" for member in stopped]
    return row_of(cell, found, other_file, *diverged)


def row_of(cell: Cell, found: dict[str, Any], other_file: bool, *flags: str) -> dict[str, Any]:
    record = cell.record
    return {
        "task": cell.task_name,
        "version": cell.task.version,
        "algo": cell.method,
        "preset": cell.preset,
        "steps": cell.steps,
        **found,
        "published": record and record.score,
        "spread": record and record.spread,
        "source": record and record.source,
        "flags": "; ".join([*flags, *cell.flags(other_file)]),
    }


def describe(cell: Cell) -> dict[str, Any]:
    """The record, and all that the cell runs with."""
    budget = {"steps": cell.steps, "seeds": cell.seeds, "episodes": cell.episodes}
    settings = settings_of(cell.config) | {"total_steps": cell.steps}
    return {"record": cell.record and dataclasses.asdict(cell.record), "run": budget | {"settings": settings}}


def plot(rows: Rows) -> Figure:
    names = list(dict.fromkeys(row["task"] for row in rows))
    figure, panels = figures.grid(names)
    for name, axes in zip(names, panels, strict=True):
        shown = [row for row in rows if row["task"] == name]
        measure = "return" if shown[0]["normalised"] is None else "normalised"
        scored = [row for row in shown if row[measure] is not None]
        axes.bar([row["algo"] for row in scored], [row[measure] for row in scored], label="measured")
        published = [row for row in shown if row["published"] is not None]
        axes.plot([row["algo"] for row in published], [row["published"] for row in published], "kD", label="published")
        axes.set_ylabel(measure)
    panels[0].legend()
    return figure


def run(config: ConfigDict, workdir: Path | None) -> Rows:
    cells = plan(config)
    for cell in cells:
        if (config.estimate or not config.dry_run) and not finished(cell, workdir):
            check_fits(cell)
    times = announce(cells, config, workdir)
    differs = functools.cache(lambda source: isinstance(source, File) and source.differs(config.data_dir))
    if config.dry_run:
        pairs = zip(cells, times, strict=True)
        return [row_of(cell, {"time": time}, differs(cell.task.source)) for cell, time in pairs]
    for source in dict.fromkeys(cell.task.source for cell in cells):
        if isinstance(source, File):
            source.fetch(config.data_dir, config.server)
        else:
            fetch_minari(source)
    rows = [scored_row(cell, trained(cell, config, workdir), differs(cell.task.source)) for cell in cells]
    if workdir is not None:
        save(json.dumps({cell.name: describe(cell) for cell in cells}, indent=1).encode(), workdir / "records.json")
        save(plot(rows), workdir / "d4rl.png")
    return rows


if __name__ == "__main__":
    launch(run, get_config())
