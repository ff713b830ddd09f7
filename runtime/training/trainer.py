"""Runs a job on the loop: it builds the population, and between rounds collects, evaluates and writes metrics."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from offrl.algos.interface import Metrics
from offrl.data import Dataset
from offrl.data.errors import OffrlError, unknown
from offrl.data.sampling import FRESH
from offrl.runtime.devices import hosts, trees
from offrl.runtime.devices.layout import Layout
from offrl.runtime.interact.collector import QUERIES, replay_dataset
from offrl.runtime.loop import parts
from offrl.runtime.loop.loop import Callbacks, Loop
from offrl.runtime.loop.population import Population, as_arrays, initial_states
from offrl.runtime.loop.rounds import Sampler
from offrl.runtime.loop.stopping import KEPT_LOSS, KEPT_STEP, EarlyStopping
from offrl.runtime.policy.policy import Policy
from offrl.runtime.policy.programs import PARTS, Program
from offrl.runtime.storage import workdir
from offrl.runtime.storage.writers import LABELS, Row, Writer
from offrl.runtime.training import fallback, overlap, probes
from offrl.runtime.training.experience import Experience, empty_buffers
from offrl.runtime.training.feed import Feed
from offrl.runtime.training.history import Q_CEILING, RETURN
from offrl.runtime.training.job import Job
from offrl.runtime.training.kept import Kept
from offrl.runtime.training.learner import Learner, Schedule

OWN_COLUMNS = (*LABELS, RETURN, Q_CEILING, probes.ACTION_DISTANCE, KEPT_STEP, KEPT_LOSS, QUERIES)
SCORING = "scoring"  # in a checkpoint, an evaluation that was under way


class Round:
    """What `callback=` is shown after each round. Lists have one entry for each member."""

    def __init__(self, trainer: Trainer, metrics: list[Row]):
        self.step, self.metrics = trainer.step, metrics
        self._population, self._actors_of = trainer.population, trainer.actors_of

    @functools.cached_property
    def states(self) -> list[Any]:
        """Copies, so nothing done to them changes the run."""
        if self._population.step != self.step:
            raise OffrlError(f"Training has moved on from step {self.step:,}; read the states within the callback.")
        return self._population.latest_states()

    @property
    def policies(self) -> list[Policy]:
        return list(map(Policy, self._actors_of(self.states)))


class Trainer(Learner, Callbacks):
    def __init__(self, job: Job, schedule: Schedule, folder: Path | None = None, progress: bool = False):
        super().__init__(job, schedule)
        blueprint, layout = job.blueprint, Layout.of(len(job.members), jax.devices(), job.split_batch)
        layout = Layout.for_debugging(len(job.members)) if schedule.eager else layout
        self.kept = Kept(folder, None if blueprint.algorithm.builtin else blueprint.algorithm.module)
        self._writers: list[Writer] = []
        self._unscored = False  # the last rows await an evaluation, which a resumed run makes up for
        self._overlaps = overlap.suits(job) and not (schedule.evaluate or schedule.eager)
        self._scoring: overlap.Evaluation | None = None
        self._owed: tuple[list[Any], int] | None = None  # the states and rows of one that a checkpoint cut short
        self._written = 0  # rows
        self._fallen: list[int] = []  # the members that have their first states back
        self._feed = Feed(job, layout, folder and folder / workdir.PREPARED, progress)
        self._held_out = job.held_out and self._feed.table_of(job.held_out)
        self._configs = [as_arrays(blueprint.with_settings(member.settings).config) for member in job.members]

        program = Program(blueprint.algorithm, blueprint.config, blueprint.spec, job.sampling, job.batch_size)
        seeds, start = [member.seed for member in job.members], job.start and job.start.states
        states = start or initial_states(program.shared_by("init"), blueprint.spec, seeds, self._configs)
        for name in sorted({*getattr(blueprint.config, "frozen", ())} - (known := parts.names(states[0]))):
            raise unknown("part to be frozen", name, known)
        self._experience = experience = Experience(job, states, self._configs[0], self.actors_of, folder)
        buffers = empty_buffers(job, self._feed.at(0), states[0], self._configs[0], experience.example)
        inputs = trees.shapes_of((self._feed.at(0), buffers, self._feed.unprepared))
        self.program = dataclasses.replace(program, inputs=inputs)
        # Tracing would already stop at a breakpoint, with no values to show.
        self._algorithm = blueprint.algorithm if schedule.eager else self.program.shared_by(*PARTS)

        patience = job.sampling.patience
        self.population = Population(
            self._algorithm,
            layout,
            states,
            self._configs,
            seeds,
            Sampler(job.sampling, job.batch_size),
            self._feed.at,
            buffers=buffers,
            simulation=experience.simulation and dataclasses.replace(experience.simulation, algorithm=self._algorithm),
            env_states=experience.env_states,
            stopping=EarlyStopping(self._held_out_losses, patience, states) if patience else None,
            warmup=job.warmup,
        )
        saving = folder and folder / workdir.CHECKPOINTS, schedule.checkpoint_every
        self._loop = Loop(self.population, job.steps, job.sampling.round_updates, self, *saving, self.stopwatch)

    @property
    def step(self) -> int:
        return self.population.step

    @property
    def finished(self) -> bool:
        return self._loop.finished

    @property
    def interrupted(self) -> bool:
        return self._loop.interrupted

    def resume(self) -> None:
        self._loop.resume()

    def run(self, writers: list[Writer], progress: bool) -> None:
        self._writers, self._written = writers, len(self.history.rows) - self._unscored * len(self.job.members)
        if self._owed:
            states, end = self._owed
            self.history.score(self._scores_of(states), end)
            self._written = end - len(self.job.members)
        if self._unscored:
            self._score()
        self._write()
        with jax.disable_jit() if self.schedule.eager else contextlib.nullcontext():
            self._loop.run(self.job.blueprint.algorithm.name, progress)
        if self.finished and self.scores is None and not self.interrupted:
            self.evaluate()
        if self.finished and self.job.fallback and not self.interrupted:
            with self._saving_on_errors():
                self._fall_back()

    def before_round(self) -> None:
        self.episode_returns = self.scores = None
        if self._experience.collectors:
            self._experience.collect(self.population, self.actors())

    def after_round(self, start: int, metrics: Metrics, saving: bool) -> dict[str, float] | None:
        schedule, passed = self.schedule, functools.partial(self._loop.passed, start)
        # Once buffers have moved on, the round in which a member diverged cannot be repeated.
        if self.population.carry.buffers:
            self._note_stops()
        if schedule.keep_every and passed(schedule.keep_every):
            self._keep()
        with self._saving_on_errors():
            try:
                self._call_back(metrics)
            finally:
                self._unscored = passed(schedule.eval_every) or self.finished
                if self._unscored or saving or passed(schedule.log_every):
                    self._add_rows(metrics)
            if self._scoring or self._unscored:
                with self._loop.whole_meanwhile():
                    self._finish_scoring(wait=self._unscored or saving)
                    if self._unscored and not self.interrupted:
                        self._score(overlapping=self._overlaps and not self.finished)
        return self._write()

    def snapshot(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        arrays, record = self._experience.snapshot()
        own: dict[str, Any] = {"kept": self.kept.steps, "unscored": self._unscored, "fallen": self._fallen}
        if self._scoring and not (self._unscored and self._scoring.rows == len(self.history.rows)):
            arrays, own[SCORING] = arrays | trees.to_arrays({SCORING: self._scoring.states}), self._scoring.rows
        return arrays, record | self.history.record() | own

    def restore(self, arrays: Mapping[str, np.ndarray], record: Mapping[str, Any]) -> None:
        self._experience.restore(arrays, record)
        self.kept.steps = record.get("kept", [])
        self._unscored = record.get("unscored", False)
        self._fallen = record.get("fallen", [])
        self.history.restore(record, self.population.stopped_at())
        if SCORING in record:
            self._owed = trees.from_arrays({SCORING: self.states()}, arrays)[SCORING], record[SCORING]

    def states(self) -> list[Any]:
        return self.population.states()

    def identity(self) -> str:
        return self.program.digest(*PARTS)

    def host_code_agrees(self) -> bool:
        return self.program.trace("prepare") is not None or self._feed.prepares_as_cached()

    def replays(self) -> Callable[[], list[Dataset]]:
        buffers, codec = self.population.carry.buffers, self.job.blueprint.codec
        fresh = self.population.layout.fetch(buffers[FRESH]) if FRESH in buffers and self.step else []
        return lambda: [replay_dataset(buffer, codec, "replay") for buffer in fresh]

    def chosen(self) -> dict[str, Any]:
        if self.job.sampling.patience:
            last = self.history.rows[-len(self.job.members) :]
            return {"checkpoint": "lowest held-out loss", "chosen_steps": [int(row[KEPT_STEP] or 0) for row in last]}
        if self.job.fallback and self.finished and not self.interrupted:
            ends = [self.step if member.stopped_at is None else member.stopped_at for member in self.history.members]
            steps = [0 if index in self._fallen else end for index, end in enumerate(ends)]
            return {"checkpoint": fallback.CHECKPOINT, "chosen_steps": steps}
        return super().chosen()

    def close(self) -> None:
        self._feed.close()
        self._experience.close()
        # The loop and early stopping refer back to this, and the cycle would keep the log on the devices.
        del self._loop, self.population

    def _keep(self) -> None:
        if self.step not in self.kept.steps:
            self.kept.add(self.step, list(map(Policy, self.actors())))

    def _fall_back(self) -> None:
        """After the last evaluation. The history and the kept policies still show what each member had learned."""
        assert self.job.start is not None
        starts, last = self.job.start.states, self.episode_returns or []
        with self.stopwatch.timing("evaluation"):
            first = self.play(self.actors_of(starts))[0] or []
        if fallen := [index for index, pair in enumerate(zip(first, last, strict=True)) if fallback.has_fallen(*pair)]:
            self._keep()
            self._fallen += fallen
            self.population.replace_states({index: starts[index] for index in fallen})
            self.episode_returns = self.scores = None
            for index in fallen:
                self.history.note_member("fallen", index, fallback.note(first[index], last[index], self.step, index))
            self._loop.save()
            self.evaluate()

    def _call_back(self, metrics: Metrics) -> None:
        if self.schedule.callback:
            values = self._read(metrics)
            shown = [self.history.in_units(index, values) for index in range(len(self.job.members))]
            self._loop.halted = bool(self.schedule.callback(Round(self, shown)))

    def _add_rows(self, metrics: Metrics) -> None:
        values = self._read(metrics)
        self._note_stops()
        # The first row fixes the metrics' columns, so it needs them all.
        if self._unscored or not self.history.rows:
            with self.stopwatch.timing("evaluation"):
                values |= self._probe(self.population.latest_states())
        self.history.add(self.step, values)

    def _score(self, overlapping: bool = False) -> None:
        """An overlapping one leaves the rows unscored, so a checkpoint of this step says that they are."""
        if overlapping:
            self._scoring = overlap.Evaluation.start(self._scores_of, self.states(), len(self.history.rows))
            return
        self.evaluate()
        self.history.score(self.scores or {})
        self._unscored = False

    def _finish_scoring(self, wait: bool) -> None:
        if self._scoring and (wait or self._scoring.scores.done()):
            with self.stopwatch.timing("evaluation"):
                self.history.score(self._scoring.scores.result(), self._scoring.rows)
            self._scoring = None

    def _scores_of(self, states: list[Any]) -> dict[str, list[float]]:
        return self.play(self.actors_of(states))[1]

    def _write(self) -> dict[str, float] | None:
        """The rows that are new. They wait for an evaluation that is under way."""
        rows = [] if self._scoring else self.history.rows[self._written :]
        for writer in self._writers if rows else ():
            writer.write(rows)
        self._written += len(rows)
        return self.history.latest() if rows else None

    def _read(self, metrics: Metrics) -> dict[str, np.ndarray]:
        """The metrics on the host. One that has the name of a column of the history gets a prefix."""
        values: dict[str, np.ndarray] = trees.to_host(metrics)
        for name in [name for name in values if name in OWN_COLUMNS or name.startswith(probes.HELD_OUT)]:
            free = name
            while free in values:
                free = f"update_{free}"
            values[free] = values.pop(name)
        if self.population.stopping:
            values |= self.population.stopping.marks
        if self.job.expert is not None:
            values[QUERIES] = np.array([collector.steps_taken for collector in self._experience.collectors])
        return values

    def _probe(self, states: list[Any]) -> dict[str, np.ndarray]:
        """Each member's distance from the log, and its held-out losses."""
        job = self.job
        logs = trees.on_one_device((self._feed.at(self.step).log if job.logged else None, self._held_out))
        probe = probes.compile_probe(self._algorithm, job.sampling, job.batch_size)
        pairs = zip(states, self._configs, strict=True)
        return trees.stack(jax.device_get([probe(state, config, *logs) for state, config in pairs]))

    def _held_out_losses(self, states: list[Any]) -> np.ndarray:
        return np.sum([values for name, values in self._probe(states).items() if name.startswith(probes.HELD_OUT)], 0)

    def _note_stops(self) -> None:
        def fault(member: int, step: int) -> str | None:
            return self.population.fault(member, range(step, min(step + self.job.sampling.round_updates, self.step)))

        self.history.note_stops(self.population.stopped_at(), fault)

    @contextlib.contextmanager
    def _saving_on_errors(self) -> Iterator[None]:
        """Neither Ctrl-C nor an environment or a user's function that crashes takes the training with it."""
        try:
            yield
        except KeyboardInterrupt:
            if hosts.several():
                raise
            self._loop.interrupted = True
        except Exception:
            if not hosts.several():
                self._loop.save()
            raise
