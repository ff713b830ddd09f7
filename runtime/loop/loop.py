"""The one loop: rounds of updates, with progress, signals, checkpoints and resume. What a run adds is a callback."""

import contextlib
import copy
import dataclasses
import functools
import time
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax
import numpy as np

from offrl.algos.interface import Metrics
from offrl.runtime.devices import hosts
from offrl.runtime.loop.agreement import Agreement, Requests
from offrl.runtime.loop.population import Population
from offrl.runtime.loop.progress import Progress, Stopwatch
from offrl.runtime.loop.signals import Signals

# However rare the checkpoints are in steps, a kill costs little more than this.
CHECKPOINT_SECONDS = 300


class Callbacks:
    """What happens between rounds. It cannot move their boundaries, so it never changes what is learned."""

    def before_round(self) -> None:
        """May add to the members' buffers."""

    def after_round(self, start: int, metrics: Metrics, saving: bool) -> dict[str, float] | None:
        """Returns numbers for the progress bar, if it has new ones. With `saving`, a checkpoint or the end follows."""

    def snapshot(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Arrays and JSON for a checkpoint, beside the population's."""
        return {}, {}

    def restore(self, arrays: Mapping[str, np.ndarray], record: Mapping[str, Any]) -> None:
        """The inverse of `snapshot`."""


@dataclasses.dataclass
class Loop:
    population: Population
    steps: int
    round_updates: int
    callbacks: Callbacks = dataclasses.field(default_factory=Callbacks)
    folder: Path | None = None  # of the checkpoints
    checkpoint_every: int | None = None  # steps
    stopwatch: Stopwatch = dataclasses.field(default_factory=Stopwatch)
    interrupted: bool = False
    halted: bool = False  # a callback has ended the run early
    _saved_at: float = dataclasses.field(default_factory=time.monotonic)
    _saving: Future[None] | None = None
    _signals: Signals | None = None
    _agreement: Agreement = dataclasses.field(default_factory=Agreement)

    @property
    def finished(self) -> bool:
        return self.population.step >= self.steps or self.population.stopped or self.halted

    def passed(self, start: int, every: int) -> bool:
        """Whether the round that began at `start` reached a multiple of `every`."""
        return self.population.step // every > start // every

    def run(self, label: str, progress: bool) -> bool:
        """Until it is finished, or to the end of the round in which Ctrl-C is pressed. Returns whether it was.

        After SIGTERM it saves, and then does what that signal would have done.
        """
        population, in_flight = self.population, None
        bar = Progress(label, population.step, self.steps, progress)
        with contextlib.closing(bar), Signals(self.folder is not None) as signals, contextlib.ExitStack() as stack:
            self._signals = signals
            stack.callback(self._finish_saving)
            while not (self.finished or self.interrupted):
                start, first = population.step, in_flight is None
                with self.stopwatch.timing("first_round" if first else "later_rounds"):
                    self.callbacks.before_round()
                    metrics = population.advance(min(self.round_updates, self.steps - start))
                    # Waiting for the round before keeps the devices busy while the host does its part.
                    jax.block_until_ready(metrics if first else in_flight)
                    in_flight = metrics
                    self.stopwatch.later_steps += 0 if first else population.step - start
                    self._between_rounds(start, metrics, signals, bar)
                bar.move_to(population.step)
        signals.deliver()
        return signals.interrupted

    def _between_rounds(self, start: int, metrics: Metrics, signals: Signals, bar: Progress) -> None:
        if self._saving and self._saving.done():
            self._finish_saving()
        asked = self._requests(signals)
        self.interrupted = bool(asked.interrupt) and not self.finished
        scheduled = self.checkpoint_every is not None and self.passed(start, self.checkpoint_every)
        due = self.folder is not None and bool(scheduled or asked.overdue or asked.signal)
        if shown := self.callbacks.after_round(start, metrics, due or self.finished or self.interrupted):
            bar.show(shown)
        if due or self.finished or self.interrupted:
            self.save(wait=bool(asked.signal) or self.finished or self.interrupted)
        if asked.signal:
            signals.deliver(asked.signal if self.population.layout.spans_processes else 0)

    def whole_meanwhile(self) -> contextlib.AbstractContextManager[None]:
        """Within a callback's long work, such as an evaluation, SIGTERM saves at once."""
        if self._signals is None or self.population.layout.spans_processes:
            return contextlib.nullcontext()
        # Slurm sends two signals in a row, and the second need not replace the checkpoint.
        return self._signals.handled_at_once(functools.cache(self.save))

    def run_to_end(self, label: str, progress: bool) -> None:
        """For a fit that is of no use unfinished. It resumes, and Ctrl-C is raised once the state is saved."""
        self.resume()
        if self.run(label, progress):
            raise KeyboardInterrupt

    def save(self, wait: bool = True) -> None:
        """Without `wait`, the next rounds run while the checkpoint is written."""
        if self.folder is not None:
            from offrl.runtime.storage import checkpoints

            arrays, record = self.callbacks.snapshot()
            arrays, record = self.population.snapshot() | arrays, record | dataclasses.asdict(self.stopwatch)
            record = copy.deepcopy(record | {"halted": self.halted})
            self._finish_saving()
            checkpoint = checkpoints.Checkpoint(self.population.step, arrays, record)
            self._saving = hosts.in_background(checkpoints.save, self.folder, checkpoint)
            self._saved_at = time.monotonic()
            if wait:
                self._finish_saving()

    def resume(self) -> None:
        """From the folder's latest checkpoint, if it has one."""
        if self.folder is not None and self.folder.exists():
            from offrl.runtime.storage import checkpoints

            if saved := checkpoints.latest(self.folder):
                self.population.restore(saved.step, saved.arrays)
                self.callbacks.restore(saved.arrays, saved.record)
                self.stopwatch.restore(saved.record)
                self.halted = saved.record.get("halted", False)

    def _finish_saving(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _requests(self, signals: Signals) -> Requests:
        own = Requests(signals.interrupted, signals.pending, time.monotonic() - self._saved_at > CHECKPOINT_SECONDS)
        together = self.population.layout.spans_processes
        return self._agreement.on(own, self.population.step, self.finished) if together else own
