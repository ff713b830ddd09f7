"""A solver's answers, in the place of a population that has no rounds left to run."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from offrl.data import Dataset
from offrl.data.transitions import Transitions
from offrl.runtime import trees
from offrl.runtime.actor import Actor, actor_factory
from offrl.runtime.job import Job
from offrl.runtime.rounds import RUNNING

SOLUTIONS = "solutions"


class Solved:
    step = 0

    def __init__(self, job: Job):
        self._job = job
        self._solutions: list[Any] = []

    def identity(self) -> None:
        """A solver has no traced program."""

    def host_code_agrees(self) -> bool:
        """Whether solving again gives the solutions that were restored."""
        restored, self._solutions = self._solutions, []
        return not restored or trees.close(restored, self.states())

    def states(self) -> list[Any]:
        """Solves once for each point of the sweep. Seeds differ only in their evaluation."""
        job, blueprint = self._job, self._job.blueprint
        if not self._solutions:
            assert blueprint.algorithm.solve is not None
            data = Transitions.of(job.data, blueprint.codec, blueprint.spec)
            points = {repr(member.settings): blueprint.with_settings(member.settings).config for member in job.members}
            known = (job.mdp,) if job.sampling.plans else ()
            solved = {point: blueprint.algorithm.solve(data, config, *known) for point, config in points.items()}
            self._solutions = [solved[repr(member.settings)] for member in job.members]
        return self._solutions

    def actors(self) -> list[Actor]:
        return actor_factory(self._job.blueprint, [member.settings for member in self._job.members])(self.states())

    def replays(self) -> Callable[[], list[Dataset]]:
        return list

    def snapshot(self) -> tuple[dict[str, np.ndarray], list[Any]]:
        return trees.to_arrays({SOLUTIONS: self.states(), "stopped_at": np.full(len(self.states()), RUNNING)}), []

    def restore(self, step: int, arrays: Mapping[str, np.ndarray], traces: list[Any]) -> None:
        self._solutions = saved_solutions(arrays)

    def close(self) -> None:
        """It holds nothing open."""


def saved_solutions(arrays: Mapping[str, np.ndarray]) -> list[Any]:
    by_member = trees.from_arrays(None, arrays)[SOLUTIONS]
    return [by_member[str(index)] for index in range(len(by_member))]
