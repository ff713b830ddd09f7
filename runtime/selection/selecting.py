"""The steps of a selection. Each leaves its result in the workdir, so that a second call goes on from there."""

import contextlib
import dataclasses
import json
import math
import numbers
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from offrl.algos.ope.fitted import Settings
from offrl.algos.settings import with_settings
from offrl.data import Dataset
from offrl.data.dataset import check_dataset
from offrl.data.errors import OffrlError
from offrl.data.outputs import writable
from offrl.data.propensities import CURE
from offrl.data.sampling import Sampling
from offrl.runtime.ope import networks
from offrl.runtime.ope.estimation import Evaluation, Options
from offrl.runtime.ope.question import Question
from offrl.runtime.ope.result import ASSUMPTION, Estimate
from offrl.runtime.ope.scope import scope_of
from offrl.runtime.policy.policy import Policy
from offrl.runtime.selection import shortlist as plans
from offrl.runtime.selection.departures import departures
from offrl.runtime.selection.verdict import reasons_for
from offrl.runtime.storage import files
from offrl.runtime.storage import workdir as folders
from offrl.runtime.storage.releases import versions
from offrl.runtime.training.learner import hardware
from offrl.runtime.training.sources import check_data
from offrl.runtime.training.train import train

RANKING, CANDIDATES, POLICY = "ranking.json", "candidates", "policy"
MIN_EPISODES, MAX_ACTIONS, MAX_EPISODE_STEPS = 10, 1000, 10_000
TRAINING_SHARE = 0.6  # the rest is halved
LAST_START = 0.6  # of the budget: no population starts later
SHOWN_ESTIMATORS = ("wdr", "wpdis", "fqe")  # the first decides


@dataclasses.dataclass(frozen=True, repr=False)
class Selection:
    verdict: str  # "better", "not_better" or "cannot_tell", against current practice
    reasons: list[str]
    policy: Policy  # the winner, exactly as it was estimated
    estimate: Estimate  # on the test episodes
    result: dict[str, Any]  # the content of result.json

    def __repr__(self) -> str:
        return f"Selection({self.verdict}: {self.result['winner']}. {self.reasons[0]})"


class Candidate(NamedTuple):
    name: str
    policy: Policy


def select(
    data: Dataset,
    discount: float | None = None,
    budget_minutes: float = 10,
    *,
    workdir: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Selection:
    """Finds the best of several methods on a log, and says whether it beats the logged behaviour.

    Args:
        data: the whole log. Of its episodes, 60% train, 20% rank the candidates and 20% test the winner.
        discount: by default 1 where episodes terminate, and 0.99 where they are cut.
        budget_minutes: on two cores. It sizes the training, and methods that it leaves no time for are dropped.
        workdir: where to write result.json, policy/ and report.html, and to resume from.
        seed: of the split and of all that is trained.
        progress: whether to show progress on standard error.
    """
    started = time.monotonic()
    _check(data, budget_minutes)
    options = with_settings(Options(), {"discount": discount, "seed": seed})
    options = dataclasses.replace(options, discount=scope_of(data, options.discount).discount)
    folder = None if workdir is None else folders.checked(workdir)
    plan = {"data_hash": data.hash, "discount": options.discount, "seed": options.seed, "minutes": budget_minutes}
    plan["actions"] = str(data.action_space)
    with _claimed(folder, plan):
        search = _Search(data, options, budget_minutes, folder, progress)
        selection = search.finish(started)
        if folder is not None:
            from offrl.runtime.report.page import write_page

            selection.policy.save(folder / POLICY)
            write_page(folder / folders.REPORT, [folder], selection.result)
            files.write_json(folder / folders.RESULT, selection.result)
    return selection


def _check(data: Any, budget_minutes: Any) -> None:
    check_dataset(data)
    if not isinstance(budget_minutes, numbers.Real) or not 0 < float(budget_minutes) < math.inf:
        raise OffrlError(f"budget_minutes must be a number above 0, not {budget_minutes!r}.")
    if data.action_space.size > MAX_ACTIONS:
        raise OffrlError(f"select takes at most {MAX_ACTIONS:,} actions, not {data.action_space.size:,}; group them.")
    if (longest := data.episode_lengths.max()) > MAX_EPISODE_STEPS:
        raise OffrlError(
            f"select takes episodes of at most {MAX_EPISODE_STEPS:,} steps, not {longest:,}; check the role episode, "
            "or cut them with timeouts."
        )
    if data.episodes < MIN_EPISODES:
        raise OffrlError(f"select splits by episode and needs at least {MIN_EPISODES}, not {data.episodes}; log more.")
    check_data("select", Sampling("episodes"), data, 1)
    if data.propensity_fault:
        raise OffrlError(f"The {data.propensity_fault}; {CURE}.")


@contextlib.contextmanager
def _claimed(folder: Path | None, plan: dict[str, Any]) -> Iterator[None]:
    """Another plan is refused: a second choice on the same test episodes would no longer be a test."""
    if folder is None:
        yield
        return
    writable(folder / folders.SELECTION, "selection", lambda path: files.holds_keys(path, "format", "data_hash"))
    with folders.locked(folder):
        if (folder / folders.SELECTION).exists():
            saved = files.read_versioned(folder / folders.SELECTION, "selection", folders.FORMAT)
            labels = {"data_hash": "the data", "minutes": "the budget"}
            if differing := [labels.get(key, key) for key, value in plan.items() if saved.get(key) != value]:
                raise OffrlError(f"{folder} holds a selection that differs in {', '.join(differing)}; choose another.")
        else:
            for name in (folders.CONFIG, folders.RESULT, RANKING, CANDIDATES, POLICY, folders.REPORT):
                writable(folder / name, "selection")
            files.write_json(folder / folders.SELECTION, {"format": folders.FORMAT, **plan})
        yield


class _Search:
    def __init__(self, data: Dataset, options: Options, minutes: float, folder: Path | None, progress: bool):
        self._data, self._options, self._minutes = data, options, minutes
        self._folder, self._progress = folder, progress
        self._training, rest = dataclasses.replace(data, env=None).split(TRAINING_SHARE, options.seed)
        self._ranking, self._test = rest.split(0.5, options.seed)
        self._scope = scope_of(data, options.discount)
        self._states_repeat = Question(self._training, self._scope, Settings(), 0).table is not None
        self._trials = plans.shortlist(self._training, self._scope.discount, self._states_repeat)

    def finish(self, started: float) -> Selection:
        path = self._folder and self._folder / RANKING
        if path and path.exists():
            ranking = files.read_versioned(path, "selection", folders.FORMAT)
            candidates = [each for trial in self._trials[: ranking["trials"]] for each in self._train(trial)]
        else:
            candidates, ranking = self._train_and_rank(started + 60 * LAST_START * self._minutes)
            if path:
                files.write_json(path, ranking)
        winner = next(each for each in candidates if each.name == ranking["candidates"][0]["name"])
        self._say(f"Testing {winner.name} on {self._test.episodes:,} untouched episodes.")
        evaluation = self._evaluation([winner], self._test, plans.TESTING_SHARE)
        estimates = [evaluation.estimates(name)[0] for name in SHOWN_ESTIMATORS]
        verdict, reasons = estimates[0].verdict, reasons_for(estimates[0])
        if dropped := [trial.algo for trial in self._trials[ranking["trials"] :]]:
            reasons.insert(-1, f"The budget left no time for {', '.join(dropped)}.")
        parts = {"training": self._training, "selection": self._ranking, "test": self._test}
        result = {
            "format": folders.FORMAT,
            "verdict": verdict,
            "reasons": reasons,
            "assumption": ASSUMPTION,
            "winner": winner.name,
            "estimate": estimates[0].to_json(),
            "other_estimates": [each.to_json() for each in estimates[1:]],
            "candidates": ranking["candidates"],
            "discount": self._options.discount,
            "horizon": estimates[0].horizon,
            "seed": self._options.seed,
            "episodes": {name: part.episodes for name, part in parts.items()},
            "data": self._data.summary(),
            "departures": departures(winner.policy, self._test, self._options.seed),
            "versions": versions(),
            "hardware": hardware(),
            "seconds": time.monotonic() - started,
        }
        return Selection(verdict, reasons, winner.policy, estimates[0], json.loads(json.dumps(result)))

    def _train_and_rank(self, deadline: float) -> tuple[list[Candidate], dict[str, Any]]:
        candidates: list[Candidate] = []
        trials = 0
        for trial in self._trials:
            # Solvers take no time, and a clone alone would be no search.
            if trials > 1 and not self._states_repeat and time.monotonic() > deadline:
                break
            candidates, trials = [*candidates, *self._train(trial)], trials + 1
        self._say(f"Ranking {len(candidates)} candidates on {self._ranking.episodes:,} episodes.")
        evaluation = self._evaluation(candidates, self._ranking, plans.RANKING_SHARE)
        # Tables are exact and far less noisy than weights. Networks are biased, so weights serve where they can.
        estimates = evaluation.estimates("fqe" if self._states_repeat else "wdr")
        if not self._states_repeat and any(each.cannot_tell for each in estimates):
            estimates = evaluation.estimates("fqe")

        def merit(pair: tuple[Candidate, Estimate]) -> tuple[float, float]:
            """The interval's low end, so that a noisy estimate does not win by its noise."""
            return pair[1].low, pair[1].value if math.isfinite(pair[1].value) else -math.inf

        ranked = sorted(zip(candidates, estimates, strict=True), key=merit, reverse=True)
        listed = [{"name": candidate.name, **estimate.to_json()} for candidate, estimate in ranked]
        return candidates, {"format": folders.FORMAT, "trials": trials, "candidates": listed}

    def _train(self, trial: plans.Trial) -> Iterator[Candidate]:
        members = sum(each.members for each in self._trials)
        self._say(f"Training {trial.algo} on {self._training.episodes:,} episodes.")
        steps = plans.training_updates(self._training, members, self._minutes)
        run = train(
            trial.algo,
            self._training,
            steps,
            seed=self._options.seed,
            config=trial.config,
            sweep=trial.sweep,
            workdir=self._folder and self._folder / CANDIDATES / trial.algo,
            eval_every=steps,
            checkpoint_every=math.ceil(steps / 2),
            progress=False,
        )
        if run.interrupted:
            raise KeyboardInterrupt
        for member, policy in zip(run.members, run.policies, strict=True):
            swept = [f"{name} {value:g}" for name, value in member.settings.items()]
            for mode in trial.modes:
                yield Candidate(f"{trial.algo} ({', '.join([*swept, mode])})", policy.with_mode(mode))

    def _evaluation(self, candidates: list[Candidate], data: Dataset, share: float) -> Evaluation:
        wanted = networks.usual_updates(data.episode_lengths.max(), self._scope.discount)
        # The estimators' networks are half as wide as the candidates'.
        steps = plans.affordable(wanted, len(candidates) * Settings.folds, 2 * share * self._minutes)
        policies, options = [each.policy for each in candidates], self._options
        return Evaluation(
            policies, data, config={"steps": steps}, part_of=self._data, discount=options.discount, seed=options.seed
        )

    def _say(self, message: str) -> None:
        if self._progress:
            print(message, file=sys.stderr)
