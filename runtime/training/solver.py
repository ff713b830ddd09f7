"""Runs an algorithm that has `solve` in place of `init` and `update`. It never enters the loop."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.transitions import Transitions
from offrl.runtime.devices import trees
from offrl.runtime.loop.rounds import RUNNING
from offrl.runtime.storage import workdir
from offrl.runtime.storage.writers import Writer
from offrl.runtime.training.job import Job
from offrl.runtime.training.learner import Learner, Schedule

SOLUTIONS = "solutions"


class Solver(Learner):
    def __init__(self, job: Job, schedule: Schedule, folder: Path | None):
        super().__init__(job, schedule)
        self._checkpoints = folder and folder / workdir.CHECKPOINTS
        self._solutions: list[Any] = []

    def resume(self) -> None:
        if self._checkpoints and self._checkpoints.exists():
            from offrl.runtime.storage import checkpoints

            if saved := checkpoints.latest(self._checkpoints):
                self._solutions = saved_solutions(saved.arrays)
                self.stopwatch.restore(saved.record)

    def run(self, writers: list[Writer], progress: bool) -> None:
        with self.stopwatch.timing("first_round"):
            solutions = self.states()
        if self._checkpoints:
            from offrl.runtime.storage import checkpoints

            arrays = trees.to_arrays({SOLUTIONS: solutions, "stopped_at": np.full(len(solutions), RUNNING)})
            record = self.history.record() | dataclasses.asdict(self.stopwatch)
            checkpoints.save(self._checkpoints, checkpoints.Checkpoint(0, arrays, record))
        self.evaluate()

    def states(self) -> list[Any]:
        """Solves once for each point of the sweep. Seeds differ only in their evaluation."""
        job, blueprint = self.job, self.job.blueprint
        if not self._solutions:
            assert blueprint.algorithm.solve is not None
            data = Transitions.of(job.data, blueprint.codec, blueprint.spec)
            points = {repr(member.settings): blueprint.with_settings(member.settings).config for member in job.members}
            known = (job.mdp,) if job.sampling.plans else ()
            solved = {point: blueprint.algorithm.solve(data, config, *known) for point, config in points.items()}
            self._solutions = [solved[repr(member.settings)] for member in job.members]
        return self._solutions

    def host_code_agrees(self) -> bool:
        restored, self._solutions = self._solutions, []
        return not restored or trees.close(restored, self.states())


def saved_solutions(arrays: Mapping[str, np.ndarray]) -> list[Any]:
    by_member = trees.from_arrays(None, arrays)[SOLUTIONS]
    return [by_member[str(index)] for index in range(len(by_member))]
