"""What training returns, and how a workdir is opened again."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from offrl.data import Dataset, stores
from offrl.data.errors import OffrlError, unknown
from offrl.runtime.devices import trees
from offrl.runtime.loop.rounds import RUNNING
from offrl.runtime.policy.actor import actor_factory
from offrl.runtime.policy.blueprint import Blueprint
from offrl.runtime.policy.policy import Policy
from offrl.runtime.policy.rewards import Reward, rewards_of
from offrl.runtime.storage import workdir
from offrl.runtime.storage.writers import LABELS, Row
from offrl.runtime.training import fallback
from offrl.runtime.training.history import RETURN, recorded_rows
from offrl.runtime.training.kept import Kept
from offrl.runtime.training.learner import Learner
from offrl.runtime.training.members import Member
from offrl.runtime.training.result import Score, describe, scores_by_point
from offrl.runtime.training.solver import saved_solutions

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclasses.dataclass(repr=False)
class Run:
    """Lists have one entry per member: seeds vary fastest, then the swept settings."""

    policies: list[Policy]
    members: list[Member]
    states: list[Any]
    rows: list[Row]
    result: dict[str, Any]  # the content of result.json
    blueprint: Blueprint
    data: Dataset | None  # the training log, unless the run was online or was opened from a workdir
    read_replays: Callable[[], list[Dataset]] = list
    kept: Kept = dataclasses.field(default_factory=Kept)
    last: Run | None = None  # the run at its last checkpoint, if `best` chose this one's from it

    @classmethod
    def of(cls, learner: Learner, result: dict[str, Any]) -> Run:
        job, history, states = learner.job, learner.history, learner.states()
        policies, log = list(map(Policy, learner.actors_of(states))), job.data if job.logged else None
        rest = job.blueprint, log, learner.replays(), learner.kept
        return cls(policies, history.members, states, history.rows, result, *rest)

    def __repr__(self) -> str:
        head = f"Run({self.result['algorithm']}, members: {len(self.members)}, step {self.step:,}"
        head += "" if (chosen := self.result.get("checkpoint", "last")) == "last" else f", checkpoints of {chosen}"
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

    @property
    def kept_steps(self) -> list[int]:
        """Those that `policy_at` takes: the last, and any that `keep` asked for."""
        return sorted({*self.kept.steps, self.step})

    def policy_at(self, step: int, member: int = 0) -> Policy:
        """A member's policy as it was at one of `kept_steps`."""
        if step not in (steps := self.kept_steps):
            listed = ", ".join(map(str, steps if len(steps) < 12 else [*steps[:3], "...", steps[-1]]))
            raise OffrlError(f"The run kept no policy of step {step}, only of {listed}; train with keep= for more.")
        if member not in range(len(self.members)):
            raise OffrlError(f"The run's members are 0 to {len(self.members) - 1}, not {member!r}.")
        run = self.last or self
        is_last = step == self.step and not (
            run.result.get("checkpoint") == fallback.CHECKPOINT and step in self.kept.steps
        )
        return run.policies[member] if is_last else self.kept.policy(int(step), member)

    def best(self, score: str = RETURN, *, lowest: bool = False) -> Run:
        """The run with each member at the kept step of its best score, and labelled so. Ties go to the later step.

        The score of a checkpoint that it chose is optimistic, and a real task may offer no such choice.
        """
        run = self.last or self
        names = [*[RETURN] * bool(run.returns), *run.result.get("evaluations", ())]
        known = [name for name in run.history if name not in LABELS and run.history[name].notna().any()]
        if score not in known:
            raise unknown("score", score, known)
        rows = run.history[run.history["step"].isin(run.kept_steps)].dropna(subset=score)
        if rows["step"].nunique() < 2 or rows["member"].nunique() < len(run.members):
            raise OffrlError(f'Fewer than two kept policies have a {score}; train with keep="all".')
        ranked = rows.sort_values([score, "step"], ascending=[not lowest, True])
        chosen = ranked.groupby("member").tail(1).sort_values("member")
        found = {name: chosen[name].tolist() for name in names if name in chosen and chosen[name].notna().all()}
        returns, steps = found.pop(RETURN, None), chosen["step"].tolist()
        result = run.result | {
            "checkpoint": f"best {score}",
            "chosen_steps": steps,
            "returns": returns,
            "episode_returns": None,
            "evaluations": found,
            "scores": scores_by_point(run.members, returns, run.result.get("reference_scores")),
            "diagnostics": [],
        }
        policies = [run.policy_at(step, member) for member, step in enumerate(steps)]
        return dataclasses.replace(run, policies=policies, states=[], result=result, last=run)

    def plot(self, *metrics: str) -> Figure:
        """Learning curves: the mean over seeds, and their range. By default, of every metric."""
        from offrl.runtime.training.plots import learning_curves

        return learning_curves(self.history, self.members, metrics, self.result)


def load_run(path: str | os.PathLike[str], algo: Any = None) -> Run:
    """Opens a finished or unfinished workdir at its last checkpoint. `algo` is a user's own algorithm."""
    from offrl.data.readers import read
    from offrl.runtime.storage import checkpoints

    folder = stores.local(path, workdir.of_a_run)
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
        Kept(folder, None if blueprint.algorithm.builtin else blueprint.algorithm.module, saved.record.get("kept", [])),
    )
