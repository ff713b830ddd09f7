"""How long each cell will take on this machine, and whether it fits in memory, before any data is fetched."""

import contextlib
import dataclasses
import functools
import time
import warnings
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

import offrl
from offrl.data.columns import host_budget
from offrl.envs.pool import MAX_EPISODE_STEPS, EnvSource, make_env
from offrl.experiments.benchmarks.d4rl_cells import Cell
from offrl.nets.transformer import TOKENS
from offrl.runtime.devices.layout import Layout
from offrl.runtime.storage.workdir import RESULT

TIMED_SECONDS, ENV_STEPS = 2.0, 200
CPU_ROUND_ROWS = 10_000  # over all critics; a whole round of the largest ensembles would take a CPU minutes
# For each feature of a token in a block: XLA plans 9.5 GB on a CPU for one update of the locomotion record.
DT_BYTES = 100
LESS_MEMORY = "lower --config.seeds, or set a smaller batch_size in --config.settings."


class Pace(NamedTuple):
    start: float  # seconds, most of them compiling
    update: float  # seconds for one update of all the seeds


def finished(cell: Cell, workdir: Path | None) -> bool:
    return workdir is not None and (workdir / "runs" / cell.name / RESULT).exists()


def seconds_left(cells: Sequence[Cell], workdir: Path | None, evaluations: int) -> list[float]:
    """Cells of one method whose settings differ only in traced numbers are timed once."""
    paces: dict[Hashable, Pace] = {}
    episode_seconds, seconds = functools.cache(_episode_seconds), []
    for cell in cells:
        folder = workdir and workdir / "runs" / cell.name
        if finished(cell, workdir):
            seconds.append(0.0)
            continue
        if (shape := (cell.algo, jax.tree.structure(cell.config))) not in paces:
            with plain_exhaustion(cell):
                paces[shape] = _pace(cell)
        scoring = evaluations * cell.seeds * cell.episodes * episode_seconds(cell.env)
        seconds.append(paces[shape].start + paces[shape].update * (cell.steps - _steps_done(folder)) + scoring)
    return seconds


def _steps_done(folder: Path | None) -> int:
    with contextlib.suppress(offrl.OffrlError):  # it may have stopped before its first checkpoint
        return offrl.load_run(folder).step if folder and folder.exists() else 0
    return 0


def _pace(cell: Cell) -> Pace:
    """From a few updates on random steps."""
    if cell.algorithm.solve:  # it makes no updates to time
        return Pace(0.0, 0.0)
    data = dataclasses.replace(offrl.collect("random", cell.env, episodes=2), env=None)
    config, marks, started = cell.config, [], time.perf_counter()
    options: dict[str, Any] = {"seeds": cell.seeds, "preset": cell.preset, "config": cell.settings, "progress": False}
    if cell.algorithm.model_based:  # its rounds begin with rollouts, so they keep their length
        options["config"] = cell.settings | {"model_steps": 1}
    elif jax.default_backend() == "cpu" and hasattr(config, "batch_size"):
        options["round_updates"] = max(1, CPU_ROUND_ROWS // (config.batch_size * getattr(config, "critics", 1)))

    def mark(latest: Any) -> bool:
        marks.append((latest.step, time.perf_counter()))
        return bool(marks[-1][1] - marks[0][1] > TIMED_SECONDS)

    with warnings.catch_warnings(action="ignore", category=offrl.OffrlWarning):  # they are about the random steps
        run = offrl.train(cell.algo, data, 10**9, callback=mark, **options)
    if run.interrupted:
        raise KeyboardInterrupt
    (first_step, first), (last_step, last) = marks[0], marks[-1]
    return Pace(first - started, (last - first) / max(last_step - first_step, 1))


def _episode_seconds(env: EnvSource) -> float:
    """Of an episode that lasts to its time limit."""
    with contextlib.closing(make_env(env)) as instance:
        instance.reset(seed=0)
        started = time.perf_counter()
        for _ in range(ENV_STEPS):
            if any(instance.step(instance.action_space.sample())[2:4]):
                instance.reset()
        limit = getattr(instance.spec, "max_episode_steps", None) or MAX_EPISODE_STEPS
        return limit * (time.perf_counter() - started) / ENV_STEPS


def in_words(seconds: float) -> str:
    for unit, size in {"days": 86_400, "hours": 3600, "minutes": 60}.items():
        if seconds >= 2 * size:
            return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}"
    return f"{seconds:.0f} seconds"


def check_fits(cell: Cell) -> None:
    """A process that fills the host's memory is killed without a word, so on a CPU this is asked beforehand."""
    if cell.algo != "dt" or (layout := Layout.of(cell.seeds)).platform != "cpu":
        return
    config = cell.config
    features = config.batch_size * TOKENS * config.context * config.width * len(config.hidden_sizes)
    needed, memory = layout.mesh.size * DT_BYTES * features / 1e9, 2 * host_budget() / 1e9  # the budget is half
    if needed > memory:
        raise offrl.OffrlError(f"{cell.name} needs about {needed:,.0f} GB, and there are {memory:,.0f}; {LESS_MEMORY}")


@contextlib.contextmanager
def plain_exhaustion(cell: Cell) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise offrl.OffrlError(f"{cell.name} does not fit in the device's memory; {LESS_MEMORY}") from None
