"""The one training loop. Logging, evaluation and saving happen between rounds and never move their boundaries."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from offrl.algos.interface import Metrics
from offrl.runtime import hosts
from offrl.runtime.history import History
from offrl.runtime.interrupts import deferred_interrupts
from offrl.runtime.job import Job
from offrl.runtime.logs import Log
from offrl.runtime.policy import Policy
from offrl.runtime.population import Population
from offrl.runtime.progress import Progress
from offrl.runtime.rollouts import evaluate
from offrl.runtime.solved import Solved

# However rare the checkpoints are in steps, a kill costs little more than this.
CHECKPOINT_SECONDS = 300


@dataclasses.dataclass(frozen=True)
class Schedule:
    """In steps. Each event falls on the first round boundary at or after a multiple."""

    log_every: int
    eval_every: int
    checkpoint_every: int
    episodes: int


class Loop:
    def __init__(self, job: Job, population: Population | Solved, schedule: Schedule, checkpoint_folder: Path | None):
        self._job, self.population, self._schedule, self._folder = job, population, schedule, checkpoint_folder
        self.history = History(job.blueprint, list(job.members), job.reward_range)
        self.seconds = dict.fromkeys(("first_round", "later_rounds", "evaluation"), 0.0)
        self.later_steps = 0
        self.interrupted = False
        self.episode_returns: list[np.ndarray] | None = None  # of the latest step, if it was evaluated
        self._saved_at = time.monotonic()
        if checkpoint_folder is not None and checkpoint_folder.exists():
            self._resume(checkpoint_folder)

    @property
    def finished(self) -> bool:
        stopped = all(member.stopped_at is not None for member in self.history.members)
        early = isinstance(self.population, Population) and self.population.stopped_early
        return self.population.step >= self._job.steps or stopped or early

    def run(self, logs: list[Log], progress: Progress) -> None:
        population, job, in_flight = self.population, self._job, None
        if isinstance(population, Solved):
            with self._timed("first_round"):
                population.states()
            self._save()
            self._evaluate()
            return
        # Several processes must stop and save at the same step, so neither a key nor a clock decides for them.
        with deferred_interrupts(unless=hosts.several()) as interrupt:
            while not (self.finished or self.interrupted):
                start, first = population.step, in_flight is None
                with self._timed("first_round" if first else "later_rounds"):
                    metrics = population.advance(min(job.sampling.round_updates, job.steps - start))
                    # Waiting for the round before keeps the devices busy while the host does its part.
                    jax.block_until_ready(metrics if first else in_flight)
                    in_flight, self.episode_returns = metrics, None
                    self.later_steps += 0 if first else population.step - start
                    self.interrupted = interrupt.is_set() and not self.finished
                    self._between_rounds(start, metrics, logs, progress)
                progress.move_to(population.step)
        if self.finished and self.episode_returns is None and not self.interrupted:
            self._evaluate()

    def _between_rounds(self, start: int, metrics: Metrics, logs: list[Log], progress: Progress) -> None:
        step, schedule = self.population.step, self._schedule

        def due(every: int) -> bool:
            return step // every > start // every

        evaluates = due(schedule.eval_every) and not self.interrupted
        overdue = not hosts.several() and time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
        saves = self._folder is not None and (due(schedule.checkpoint_every) or overdue)
        if not (due(schedule.log_every) or evaluates or saves or self.finished or self.interrupted):
            return
        assert isinstance(self.population, Population)
        values, stopped_at = self.population.read(metrics)
        self.history.note_stops(stopped_at)
        # The first row fixes the columns, so it needs them all.
        if evaluates or self.finished or not self.history.rows:
            with self._timed("evaluation"):
                values |= self.population.probe()
        try:
            if evaluates or self.finished:
                self._evaluate()
        except KeyboardInterrupt:
            if hosts.several():
                raise
            self.interrupted = True
        except Exception:
            # An environment that crashes must not take the training with it.
            if not hosts.several():
                self._save()
            raise
        rows = self.history.add(step, values, self.episode_returns)
        for log in logs:
            log.write(rows)
        progress.show(self.history.latest())
        if saves or self.finished or self.interrupted:
            self._save()

    def _evaluate(self) -> None:
        if (env := self._job.env) is not None:
            with self._timed("evaluation"):
                actors, episodes = self.population.actors(), self._schedule.episodes
                returns = np.zeros((len(actors), episodes))
                for index in range(jax.process_index(), len(actors), jax.process_count()):
                    returns[index] = evaluate(Policy(actors[index]), env, episodes, self._job.members[index].seed)
                self.episode_returns = list(hosts.from_each(returns).sum(0))

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        """Adds the time spent to `phase`, less what nested phases took."""
        start, counted = time.perf_counter(), sum(self.seconds.values())
        yield
        self.seconds[phase] += time.perf_counter() - start - (sum(self.seconds.values()) - counted)

    def _save(self) -> None:
        if self._folder is None:
            return
        from offrl.runtime import checkpoints

        arrays, traces = self.population.snapshot()
        record: dict[str, Any] = {"traces": traces, "rows": self.history.rows, "alarms": self.history.alarms}
        # Orbax sorts the keys of JSON objects, and the columns' order is the CSV's.
        record["columns"] = list(self.history.rows[0]) if self.history.rows else []
        record |= {"seconds": self.seconds, "later_steps": self.later_steps}
        checkpoints.save(self._folder, checkpoints.Checkpoint(self.population.step, arrays, record))
        self._saved_at = time.monotonic()

    def _resume(self, folder: Path) -> None:
        from offrl.runtime import checkpoints

        if saved := checkpoints.latest(folder):
            record = saved.record
            self.population.restore(saved.step, saved.arrays, record["traces"])
            self.history.rows = [{name: row[name] for name in record["columns"]} for row in record["rows"]]
            self.history.alarms = record["alarms"]
            self.seconds, self.later_steps = record["seconds"], record["later_steps"]
            self.history.note_stops(saved.arrays["stopped_at"].tolist())
