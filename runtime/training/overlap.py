"""Evaluations on the host's cores while an accelerator trains on. On a CPU the two would only take turns."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax

from offrl.runtime.devices import hosts
from offrl.runtime.training.job import Job


def has_accelerator() -> bool:
    platforms = jax.config.values["jax_platforms"]
    return jax.default_backend() != "cpu" and (not platforms or "cpu" in platforms)


def suits(job: Job) -> bool:
    """A user's factory may not expect another thread, and convolutions and planners would be slow on the host."""
    heavy = job.blueprint.algorithm.model_based or any(field.spatial for field in job.blueprint.codec.fields)
    return isinstance(job.env, str) and not heavy and not hosts.several() and has_accelerator()


@dataclasses.dataclass
class Evaluation:
    """One that is under way. A checkpoint holds its states, so that a resumed run can make up for it."""

    states: list[Any]
    rows: int  # of the history, whose last ones it scores
    scores: Future[dict[str, list[float]]]

    @classmethod
    def start(cls, play: Callable[[list[Any]], dict[str, list[float]]], states: list[Any], rows: int) -> Evaluation:
        """On a thread, and with arrays on the CPU: on the accelerator each action would wait for a round."""

        def run() -> dict[str, list[float]]:
            with jax.default_device(jax.devices("cpu")[0]):
                return play(states)

        return cls(states, rows, hosts.in_background(run))
