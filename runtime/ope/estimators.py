"""The table of estimators, and what each finds about several policies on one log. Fitted parts are shared."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from offrl.algos.ope import dice, weighting
from offrl.algos.ope.weighting import Weights
from offrl.data.errors import OffrlError
from offrl.data.fields import describe_fields
from offrl.runtime.ope.networks import Networks
from offrl.runtime.ope.parts import Finding, Tables
from offrl.runtime.ope.question import INTERVAL_STREAM
from offrl.runtime.ope.targets import Target

# Weights average 1. The log cannot answer if their mean misses it by this, beyond so many standard errors.
MAX_MASS_ERROR, ERRORS = 0.05, 3.0
NEGLIGIBLE_DISCOUNT = 0.01


class Kind(NamedTuple):
    propensities: bool = True
    per_decision: bool = True
    self_normalised: bool = False
    doubly_robust: bool = False
    modelled: bool = False  # it is only as right as a fitted part


MODELLED = Kind(propensities=False, modelled=True)
ESTIMATORS = {
    "is": Kind(per_decision=False),
    "wis": Kind(per_decision=False, self_normalised=True),
    "pdis": Kind(),
    "wpdis": Kind(self_normalised=True),
    "dr": Kind(doubly_robust=True),
    "wdr": Kind(self_normalised=True, doubly_robust=True),
    "magic": Kind(self_normalised=True, doubly_robust=True, modelled=True),
    "fqe": MODELLED,
    "model": MODELLED,
    "mis": Kind(modelled=True),
    **dict.fromkeys(dice.PRESETS, MODELLED),
}
# Settings that a behaviour model does not take.
READERS = {
    "steps": ("dr", "wdr", "magic", "fqe", "mis", *dice.PRESETS),
    "target_rate": ("dr", "wdr", "magic", "fqe", "mis"),
}


class Estimators:
    def __init__(self, targets: Sequence[Target], fit_propensities: bool, dynamics: Any):
        self._targets, self._question, self._dynamics = targets, targets[0].question, dynamics
        self.fits_propensities = fit_propensities or self._question.data.propensities is None

    @functools.cached_property
    def parts(self) -> Tables | Networks:
        table = None if any(each.frame_stack > 1 or each.remembers for each in self._targets) else self._question.table
        return Networks(self._targets) if table is None else Tables(table, self._targets)

    def uses_propensities(self, name: str) -> bool:
        """In tables, the counts take their place in `mis`."""
        return ESTIMATORS[name].propensities and not (name == "mis" and isinstance(self.parts, Tables))

    def check(self, name: str) -> None:
        """Refuses an estimator that cannot serve these policies, or this horizon."""
        kind, question = ESTIMATORS[name], self._question
        if not question.reaches_horizon and (kind.doubly_robust or not kind.modelled):
            raise OffrlError(f"{name} cannot see past the log's timeouts; drop the horizon, or use fqe.")
        for target in self._targets:
            if target.remembers and name != "model":
                raise OffrlError(
                    f"A policy of {target.name} remembers its own actions, which the log does not hold, so {name} "
                    "cannot evaluate it; use the estimator model."
                )
            continuous = question.data.action_space.kind == "continuous"
            if kind.propensities and continuous and not target.has_density and target.bandwidth is None:
                fault = "has no density" if target.samples else "is deterministic"
                raise OffrlError(
                    f"{name} weighs actions by their density, and this continuous policy ({target.name}) {fault}; "
                    "give a kernel's bandwidth, such as 0.2, or use fqe."
                )

    def why_unused(self, setting: str, names: Sequence[str]) -> str | None:
        """Why none of these estimators reads this argument, or this setting of the fitted parts."""
        if setting == "dynamics":
            return None if "model" in names else "only the estimator model runs in it"
        if setting == "fit_propensities":
            return None if any(map(self.uses_propensities, names)) else "none of these estimators uses propensities"
        if not self.fits_propensities and not any(ESTIMATORS[n].modelled or ESTIMATORS[n].doubly_robust for n in names):
            return "these estimators fit nothing where propensities are logged"
        if setting == "max_states":
            return None if self._question.data.action_space.kind == "discrete" else "continuous actions have no tables"
        if isinstance(self.parts, Tables):
            return "this log's states repeat, so exact tables take the place of networks unless max_states is 0"
        if setting == "encoder" and not any(field.kind == "image" for field in describe_fields(self._question.data)):
            return "the observations hold no images"
        readers = READERS.get(setting, names)
        return None if set(names) & set(readers) else f"only {', '.join(readers)} read it"

    def findings(self, name: str) -> list[Finding]:
        kind = ESTIMATORS[name]
        if kind.modelled and not kind.doubly_robust:
            return self._modelled(name)
        return [self._weighted(kind, index) for index in range(len(self._targets))]

    def weights(self, index: int) -> Weights:
        return Weights.of(self._question.episodes, self._log_ratios(index))

    def _log_ratios(self, index: int) -> np.ndarray:
        question = self._question
        if self.fits_propensities:
            return self._targets[index].log_probs - self.parts.behaviour.log_probs
        assert question.data.propensities is not None
        return self._targets[index].log_probs - np.log(question.data.propensities[question.rows])

    def _modelled(self, name: str) -> list[Finding]:
        if name == "model" and (self._dynamics is not None or isinstance(self.parts, Networks)):
            from offrl.runtime.ope.rollouts import roll_out

            return roll_out(self._targets, self._dynamics)
        if isinstance(self.parts, Tables):
            return self.parts.findings
        if name == "mis":
            return self.parts.mis([self._log_ratios(index) for index in range(len(self._targets))])
        return self.parts.fqe() if name == "fqe" else self.parts.dice(name)

    def _weighted(self, kind: Kind, index: int) -> Finding:
        question, weights = self._question, self.weights(index)
        initial_values, terms = np.zeros(len(question.episodes)), question.discounted_rewards
        if kind.doubly_robust:
            q_values, values = self.parts.values[index]
            initial_values = values[question.episodes.starts]
            terms = weighting.corrections(question.episodes, question.rewards, q_values, values, question.discount)
        last = weights.at(_last_time_that_counts(question.discount) if kind.per_decision else math.inf)
        if not kind.per_decision:
            weights, terms = last, question.returns
        if kind.modelled:
            scores = weighting.magic(weights, initial_values, terms, question.rng(INTERVAL_STREAM))
        else:
            scores = initial_values + (weights.self_normalised if kind.self_normalised else weights.plain)(terms)
        doubts = tuple(_mass_doubts(last, kind.self_normalised))
        return Finding(scores, last.effective_size(), doubts, weights.pooled_error(terms))


def _last_time_that_counts(discount: float) -> float:
    return math.inf if discount == 1 else math.log(NEGLIGIBLE_DISCOUNT) / math.log(max(discount, 1e-300))


def _mass_doubts(last: Weights, self_normalised: bool) -> Iterator[str]:
    """Even weights can hide that most of the policy's episodes are not in the log, as when it outlasts them."""
    weights = np.exp(np.minimum(last.logs, 300))
    mean, margin = weights.mean(), MAX_MASS_ERROR + ERRORS * weights.std() / len(weights) ** 0.5
    if mean < 1 - margin:
        yield f"the log's episodes account for only {mean:.1%} of what the policy does"
    elif mean > 1 + margin and not self_normalised:
        yield f"the weights average {mean:.3g} where they should average 1, so the propensities are off"
