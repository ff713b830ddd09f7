"""What training returns, and how a workdir is opened again."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offrl.data import Dataset
from offrl.data.errors import OffrlError
from offrl.runtime.devices import trees
from offrl.runtime.loop.rounds import RUNNING
from offrl.runtime.policy.actor import actor_factory
from offrl.runtime.policy.blueprint import Blueprint
from offrl.runtime.policy.policy import Policy
from offrl.runtime.policy.rewards import Reward, rewards_of
from offrl.runtime.storage import workdir
from offrl.runtime.storage.writers import Row
from offrl.runtime.training.history import recorded_rows
from offrl.runtime.training.learner import Learner
from offrl.runtime.training.members import Member
from offrl.runtime.training.result import Score, describe
from offrl.runtime.training.solver import saved_solutions

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclasses.dataclass(repr=False)
class Run:
    """Lists have one entry per member: seeds vary fastest, then the swept settings. All is of the last checkpoint."""

    policies: list[Policy]
    members: list[Member]
    states: list[Any]
    rows: list[Row]
    result: dict[str, Any]  # the content of result.json
    blueprint: Blueprint
    data: Dataset | None  # the training log, unless the run was online or was opened from a workdir
    read_replays: Callable[[], list[Dataset]] = list

    @classmethod
    def of(cls, learner: Learner, result: dict[str, Any]) -> Run:
        job, history, states = learner.job, learner.history, learner.states()
        policies, log = list(map(Policy, learner.actors_of(states))), job.data if job.logged else None
        return cls(policies, history.members, states, history.rows, result, job.blueprint, log, learner.replays())

    def __repr__(self) -> str:
        head = f"Run({self.result['algorithm']}, members: {len(self.members)}, step {self.step:,}"
        return f"{head}; return {self.scores[0]})" if len(self.scores) == 1 else f"{head})"

    @property
    def step(self) -> int:
        return int(self.result["step"])

    @property
    def interrupted(self) -> bool:
        return bool(self.result["interrupted"])

    @property
    def notes(self) -> list[str]:
        """What was suspicious in the data or in training."""
        return list(self.result.get("notes", ()))

    @property
    def diagnosis(self) -> list[str]:
        """The last diagnostics in words: values against the rewards, distance from the log, held-out losses."""
        return describe(self.result.get("diagnostics", ()), self.blueprint.spec.discrete)

    @property
    def returns(self) -> list[float] | None:
        """Each member's mean return in the last evaluation, or None if there was none."""
        return self.result.get("returns")

    @property
    def scores(self) -> list[Score]:
        """One score over seeds for each point of the sweep."""
        references = self.result.get("reference_scores")
        return [Score.of(point["returns"], references) for point in self.result.get("scores", ())]

    @functools.cached_property
    def history(self) -> pd.DataFrame:
        """A row per member and logged step, with the mean metrics of the round that ended there."""
        import pandas as pd

        return pd.DataFrame(self.rows).apply(pd.to_numeric)

    @functools.cached_property
    def replays(self) -> list[Dataset]:
        """The experience that each member of an online run gathered."""
        return self.read_replays()

    @functools.cached_property
    def rewards(self) -> list[Reward]:
        """The reward that each member of an inverse RL or adversarial run has learned."""
        return rewards_of(self.blueprint, [member.settings for member in self.members], self.states)

    def plot(self, *metrics: str) -> Figure:
        """Learning curves: the mean over seeds, and their range. By default, of every metric."""
        from offrl.runtime.training.plots import learning_curves

        return learning_curves(self.history, self.members, metrics, self.result.get("log_mean_return"))


def load_run(path: str | os.PathLike[str], algo: Any = None) -> Run:
    """Opens a finished or unfinished workdir at its last checkpoint. `algo` is a user's own algorithm."""
    from offrl.data.readers import read
    from offrl.runtime.storage import checkpoints

    folder = Path(path).expanduser()
    description = workdir.read_config(folder)
    if (saved := checkpoints.latest(folder / workdir.CHECKPOINTS)) is None:
        raise OffrlError(f"{folder} has no checkpoint yet; train again with the same arguments.")
    blueprint = Blueprint.from_json(description, algo)
    members = [
        Member(member["seed"], member["settings"], None if step == RUNNING else step)
        for member, step in zip(description["members"], saved.arrays["stopped_at"].tolist(), strict=True)
    ]
    if blueprint.algorithm.solve:
        states = saved_solutions(saved.arrays)
    else:
        template = {"states": trees.stacked_shapes(blueprint.state_shapes(), len(members))}
        stacked = trees.from_arrays(template, saved.arrays)["states"]
        states = [trees.member(stacked, index) for index in range(len(members))]
    result = workdir.read_result(folder, saved.step) or {**description, "step": saved.step, "interrupted": True}
    return Run(
        [Policy(actor) for actor in actor_factory(blueprint, [member.settings for member in members])(states)],
        members,
        states,
        recorded_rows(saved.record),
        result,
        blueprint,
        None,
        lambda: [
            read(replay) for replay in sorted((folder / workdir.REPLAYS).glob("[0-9]*"), key=lambda p: int(p.name))
        ],
    )
