"""What the estimators need fitted, and the exact way to fit it. `networks` has the other way."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offrl.algos.ope import propensities, tabular, weighting
from offrl.runtime.ope.targets import Target

TABLE_FOLDS = 5
CALIBRATION_EVENTS = 2**20


class Behaviour(NamedTuple):
    log_probs: np.ndarray  # of each step's action, by a model that did not see its episode
    calibration: tuple[propensities.Bin, ...]


class Finding(NamedTuple):
    """What an estimator makes of one policy."""

    scores: np.ndarray  # for each episode; their mean is the estimate
    ess: float
    doubts: tuple[str, ...] = ()  # reasons why the log cannot answer
    least_error: float = 0.0  # a standard error that the scores' spread may understate


class Tables:
    """Lists have an entry for each policy."""

    def __init__(self, steps: tabular.Steps, targets: Sequence[Target]):
        self._steps, self._targets, self._question = steps, targets, targets[0].question
        self._folds = self._question.folds(TABLE_FOLDS)

    @functools.cached_property
    def behaviour(self) -> Behaviour:
        steps, masks, count = self._steps, self._question.data.store.masks, self._question.data.action_space.size
        allowed = np.ones((steps.size, count), bool)
        if masks is not None:
            allowed[steps.states] = masks[self._question.rows]
        tables = np.array([tabular.behaviour_table(steps, self._folds != fold, allowed) for fold in range(TABLE_FOLDS)])
        sample = self._question.sample(CALIBRATION_EVENTS // count)
        probabilities, chosen = (
            tables[self._folds[sample], steps.states[sample]],
            steps.actions[sample, None] == range(count),
        )
        log_probs = np.log(tables[self._folds, steps.states, steps.actions])
        return Behaviour(log_probs, propensities.calibration(probabilities, chosen))

    @functools.cached_property
    def values(self) -> list[np.ndarray]:
        """Q of each step's action and V of its state, as two rows, fitted without the step's episode."""
        found = [np.zeros((2, len(self._folds))) for _ in self._targets]
        for held_out in (self._folds == fold for fold in range(TABLE_FOLDS)):
            chain = tabular.Chain(self._steps, ~held_out)
            for values, target in zip(found, self._targets, strict=True):
                np.copyto(values, chain.values(np.exp(target.log_probs))[:2], where=held_out)
        return found

    @property
    def unlogged_shares(self) -> list[float]:
        return [visits.unlogged_share for visits in self._visits]

    @functools.cached_property
    def findings(self) -> list[Finding]:
        """Of every estimator that is a fitted part alone. It corrects no model, so it can take the whole log."""
        found, endless = [], ("by the log's counts the policy never terminates; lower the discount",)
        for target, visits in zip(self._targets, self._visits, strict=True):
            scores, error = self._chain.scores(self._chain.values(np.exp(target.log_probs)), visits)
            ess = weighting.effective_size(self._steps.episodes.sums(visits.weights))
            found.append(Finding(scores, ess, () if visits.settled else endless, error))
        return found

    @functools.cached_property
    def _chain(self) -> tabular.Chain:
        return tabular.Chain(self._steps, np.ones(len(self._folds), bool))

    @functools.cached_property
    def _visits(self) -> list[tabular.Visits]:
        return [self._chain.visits(np.exp(target.log_probs)) for target in self._targets]
