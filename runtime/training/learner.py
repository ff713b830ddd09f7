"""What `train` runs, whether by gradient steps or in one solve: it learns, is evaluated, and reports its result."""

import abc
import dataclasses
import os
import platform
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from offrl.data import Dataset
from offrl.data.errors import OffrlError
from offrl.nets import precision
from offrl.runtime.devices import hosts
from offrl.runtime.interact.rollouts import evaluate
from offrl.runtime.loop.progress import Stopwatch
from offrl.runtime.policy.actor import Actor, actor_factory
from offrl.runtime.policy.policy import Policy
from offrl.runtime.storage import releases, workdir
from offrl.runtime.storage.writers import LABELS, Writer
from offrl.runtime.training.history import RETURN, SUCCESS_RATE, History
from offrl.runtime.training.job import Job
from offrl.runtime.training.kept import Kept
from offrl.runtime.training.result import own_scores, scores_by_point

DESCRIBED = ("algorithm", "dataset", "data_hash", "env", "task", "preset", "steps", "config")
ORIGINS = ("finetunes", "started_from", "dynamics")


@dataclasses.dataclass(frozen=True)
class Schedule:
    """In steps. Each event falls on the first round boundary at or after a multiple."""

    log_every: int = 1
    eval_every: int = 1
    checkpoint_every: int = 1
    episodes: int = 1
    evaluate: Callable[[Policy], Any] | None = None
    keep_every: int | None = None
    callback: Callable[[Any], Any] | None = None
    eager: bool = False


class Learner(abc.ABC):
    def __init__(self, job: Job, schedule: Schedule):
        self.job, self.schedule, self.stopwatch = job, schedule, Stopwatch()
        self.history = History(job.blueprint, list(job.members), job.reward_range)
        self.episode_returns: list[np.ndarray] | None = None  # of the latest step, if it was evaluated
        self.scores: dict[str, list[float]] | None = None  # likewise: each member's mean return, and any others
        self.kept = Kept()
        self.actors_of = actor_factory(job.blueprint, [member.settings for member in job.members])

    @abc.abstractmethod
    def resume(self) -> None:
        """From the workdir's latest checkpoint, if it has one."""

    @abc.abstractmethod
    def run(self, writers: list[Writer], progress: bool) -> None: ...

    @abc.abstractmethod
    def states(self) -> list[Any]: ...

    @abc.abstractmethod
    def host_code_agrees(self) -> bool:
        """Whether the algorithm's code that cannot be traced still gives what the workdir holds."""

    @property
    def step(self) -> int:
        return 0

    @property
    def finished(self) -> bool:
        return True

    @property
    def interrupted(self) -> bool:
        return False

    def identity(self) -> str | None:
        """A digest of the traced program, if there is one."""
        return None

    def replays(self) -> Callable[[], list[Dataset]]:
        """A reader of each member's fresh experience so far. It does not keep the learner alive."""
        return list

    def chosen(self) -> dict[str, Any]:
        """Which checkpoints the run returns, as its result says it."""
        return {"checkpoint": "last"}

    def close(self) -> None:
        return None

    def actors(self) -> list[Actor]:
        return self.actors_of(self.states())

    def evaluate(self) -> None:
        with self.stopwatch.timing("evaluation"):
            self.episode_returns, scores = self.play(self.actors())
            own = self.own_scores()
        for name in scores.keys() & own.keys():
            raise OffrlError(f"The environment already gives a score {name!r}; give yours another name.")
        self.scores = scores | own

    def own_scores(self) -> dict[str, list[float]]:
        function = self.schedule.evaluate
        scores = own_scores([function(Policy(actor)) for actor in self.actors()]) if function else {}
        columns = {*LABELS, RETURN, *(self.history.rows[0] if self.history.rows else ())} - {*self.history.scored}
        for name in scores.keys() & columns:
            raise OffrlError(f"The history already has a column {name!r}; give your score another name.")
        return scores

    def play(self, actors: list[Actor]) -> tuple[list[np.ndarray] | None, dict[str, list[float]]]:
        """Each member's returns, on episodes that depend on its seed alone, and their means by name."""
        if (env := self.job.env) is None:
            return None, {}
        episodes = self.schedule.episodes
        # After the returns: the success rate, and whether the environment reported any.
        found = np.zeros((len(actors), episodes + 2))
        for index in range(jax.process_index(), len(actors), jax.process_count()):
            played = evaluate(Policy(actors[index]), env, episodes, self.job.members[index].seed)
            found[index] = [*played, played.success_rate or 0, played.success_rate is not None]
        *returns, successes, reported = hosts.from_each(found).sum(0).T
        by_member = list(np.stack(returns, 1))
        scores = {RETURN: [float(each.mean()) for each in by_member]}
        return by_member, scores | ({SUCCESS_RATE: successes.tolist()} if reported.any() else {})

    def result(self, references: tuple[float, float] | None, notes: list[str], setup_seconds: float) -> dict[str, Any]:
        """The content of result.json: the scores, and all that it takes to reproduce them."""
        job, description, members = self.job, self.job.description(), self.history.members
        returns = self.episode_returns and [float(episodes.mean()) for episodes in self.episode_returns]
        seconds: Mapping[str, float] = self.stopwatch.seconds
        steady = seconds["later_rounds"]
        return {
            "format": workdir.FORMAT,
            **{key: description[key] for key in DESCRIBED + ORIGINS},
            "step": self.step,
            "interrupted": self.interrupted,
            **self.chosen(),
            "members": [dataclasses.asdict(member) for member in members],
            "returns": returns,
            "episode_returns": self.episode_returns and [episodes.tolist() for episodes in self.episode_returns],
            "scores": scores_by_point(members, returns, references),
            "evaluations": {name: each for name, each in (self.scores or {}).items() if name != RETURN},
            "reference_scores": references,
            "log_mean_return": float(job.data.returns.mean()) if job.logged and job.data.rewards is not None else None,
            "data": job.data.summary() if job.logged else None,
            "precision": precision.resolved(getattr(job.blueprint.config, "precision", "float32")),
            "notes": [*notes, *self.history.alarms.values()],
            "diagnostics": self.history.diagnostics(),
            "versions": releases.versions(),
            "hardware": hardware(),
            "timings": {
                "setup_seconds": setup_seconds,
                **{f"{phase}_seconds": spent for phase, spent in seconds.items()},
                "updates_per_second": len(members) * self.stopwatch.later_steps / steady if steady else None,
            },
        }


def hardware() -> dict[str, Any]:
    return {
        "devices": [device.device_kind for device in jax.devices()],
        "processes": jax.process_count(),
        "machine": platform.machine(),
        "cores": os.cpu_count(),
    }
