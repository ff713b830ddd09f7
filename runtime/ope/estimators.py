"""The table of estimators, and what each finds about several policies on one log. Fitted parts are shared."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from offrl.algos.ope import dice, double_rl, weighting
from offrl.algos.ope.weighting import Weights
from offrl.data.errors import OffrlError
from offrl.data.fields import describe_fields
from offrl.runtime.ope import trees
from offrl.runtime.ope.networks import Networks
from offrl.runtime.ope.parts import Finding, Tables
from offrl.runtime.ope.question import INTERVAL_STREAM
from offrl.runtime.ope.targets import Target
from offrl.runtime.ope.trees import Trees

# Weights average 1. The log cannot answer if their mean misses it by this, beyond so many standard errors.
MAX_MASS_ERROR, ERRORS = 0.05, 3.0
MAX_FITTED_MASS_ERROR = 0.2  # ratios of states are themselves estimates
NEGLIGIBLE_DISCOUNT = 0.01
NEGLIGIBLE_SHARE = 0.1  # of a gain


class Kind(NamedTuple):
    propensities: bool = True
    per_decision: bool = True
    self_normalised: bool = False
    doubly_robust: bool = False
    modelled: bool = False  # it is only as right as a fitted part
    marginalised: bool = False  # a ratio of states replaces the earlier steps' weights


MODELLED = Kind(propensities=False, modelled=True)
ESTIMATORS = {
    "is": Kind(per_decision=False),
    "wis": Kind(per_decision=False, self_normalised=True),
    "pdis": Kind(),
    "wpdis": Kind(self_normalised=True),
    "dr": Kind(doubly_robust=True),
    "wdr": Kind(self_normalised=True, doubly_robust=True),
    "drl": Kind(doubly_robust=True, marginalised=True),
    "magic": Kind(self_normalised=True, doubly_robust=True, modelled=True),
    "fqe": MODELLED,
    "model": MODELLED,
    "mis": Kind(modelled=True),
    **dict.fromkeys(dice.PRESETS, MODELLED),
}
# Settings that a behaviour model does not take.
READERS = {
    "steps": ("dr", "wdr", "magic", "fqe", "mis", *dice.PRESETS),
    "solve_last_layer": tuple(dice.PRESETS),
    "target_rate": ("dr", "wdr", "magic", "fqe", "mis"),
}


class Estimators:
    def __init__(self, targets: Sequence[Target], fit_propensities: bool, dynamics: Any):
        self._targets, self._question, self._dynamics = targets, targets[0].question, dynamics
        self.fits_propensities = fit_propensities or self._question.data.propensities is None
        self._stateless = not any(each.frame_stack > 1 or each.remembers for each in targets)
        self._parts: dict[type, Any] = {}
        self._values: dict[tuple[type, int], np.ndarray] = {}

    def fitted_by(self, name: str) -> type:
        """Tables where states repeat. Trees look too few steps ahead to stand alone, so they need weights."""
        question, kind = self._question, ESTIMATORS[name]
        # Counts know no time, so to them an end that the clock brings is noise, which `drl` would multiply.
        timed = kind.marginalised and 1 < question.episodes.longest <= trees.SHORT and trees.suit(question.data)
        if self._stateless and question.table is not None and not timed:
            return Tables
        wanted = kind.marginalised or (question.settings.regressor == "trees" and not kind.modelled)
        return Trees if wanted and self._stateless and trees.suit(question.data) else Networks

    def parts(self, name: str) -> Any:
        if (kind := self.fitted_by(name)) not in self._parts:
            self._parts[kind] = kind(self._targets)
        return self._parts[kind]

    def uses_propensities(self, name: str) -> bool:
        """In tables, the counts take their place in `mis`."""
        return ESTIMATORS[name].propensities and not (name == "mis" and self.fitted_by(name) is Tables)

    def is_exact(self, name: str) -> bool:
        return self.fitted_by(name) is Tables and not (name == "model" and self._dynamics is not None)

    def needs_kernel(self, target: Target) -> bool:
        return target.space.kind == "continuous" and not target.has_density and target.bandwidth is None

    def check(self, name: str) -> None:
        """Refuses an estimator that cannot serve these policies, or this horizon."""
        kind, question = ESTIMATORS[name], self._question
        if kind.marginalised and self.fitted_by(name) is Networks:
            raise OffrlError(
                f"{name} needs states that repeat, or ten episodes of vectors that average at most "
                f"{trees.MAX_MEAN_LENGTH} steps, and a policy without memory; use wdr or fqe."
            )
        if not question.reaches_horizon and (kind.doubly_robust or not kind.modelled):
            raise OffrlError(f"{name} cannot see past the log's timeouts; drop the horizon, or use fqe.")
        for target in self._targets:
            if target.remembers and name != "model":
                raise OffrlError(
                    f"A policy of {target.name} remembers its own actions, which the log does not hold, so {name} "
                    "cannot evaluate it; use the estimator model."
                )
            corrects = kind.doubly_robust and self.needs_kernel(target)
            if kind.propensities and self.needs_kernel(target) and not (corrects and self.fitted_by(name) is Trees):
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
        if Tables in (kinds := set(map(self.fitted_by, names))):
            return "this log's states repeat, so exact tables take the place of networks unless max_states is 0"
        if setting == "regressor":
            asked = Trees if self._question.settings.regressor == "trees" else Networks
            return None if asked in kinds else f"on this log they cannot be fitted with {asked.__name__.lower()}"
        if Networks not in kinds and (setting != "folds" or self._question.episodes.longest == 1):
            return "trees are fitted, and it is a setting of networks"
        if setting == "encoder" and not any(field.spatial for field in describe_fields(self._question.data)):
            return "the observations hold no images"
        readers = READERS.get(setting, names)
        return None if set(names) & set(readers) else f"only {', '.join(readers)} read it"

    def findings(self, name: str) -> list[Finding]:
        kind = ESTIMATORS[name]
        if kind.modelled and not kind.doubly_robust:
            return self._modelled(name)
        find = self._marginalised if kind.marginalised else self._weighted
        return [find(name, index) for index in range(len(self._targets))]

    def weights(self, name: str, index: int) -> Weights:
        return Weights.of(self._question.episodes, self._log_ratios(name, index))

    def _log_ratios(self, name: str, index: int) -> np.ndarray:
        question, target = self._question, self._targets[index]
        log_probs = self.parts(name).kernel_log_probs(target) if self.needs_kernel(target) else target.log_probs
        if self.fits_propensities:
            return log_probs - self.parts(name).behaviour.log_probs
        assert question.data.propensities is not None
        return log_probs - np.log(question.data.propensities[question.rows])

    def _modelled(self, name: str) -> list[Finding]:
        if name == "model" and (self._dynamics is not None or self.fitted_by(name) is Networks):
            from offrl.runtime.ope.rollouts import roll_out

            return roll_out(self._targets, self._dynamics)
        if isinstance(parts := self.parts(name), Tables):
            return parts.findings
        if name == "mis":
            return parts.mis([self._log_ratios(name, index) for index in range(len(self._targets))])
        return parts.fqe() if name == "fqe" else parts.dice(name)

    def corrections(self, name: str, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Each episode's V(s_0), and each step's term."""
        question, parts = self._question, self.parts(name)
        if (key := (type(parts), index)) not in self._values:
            if isinstance(parts, Trees):
                self._values[key] = parts.values(self._targets[index], _bounded(self._log_ratios(name, index)))
            else:
                self._values[key] = parts.values[index]
        q_values, values = self._values[key]
        terms = weighting.corrections(question.episodes, question.rewards, q_values, values, question.discount)
        return values[question.episodes.starts], terms

    def _weighted(self, name: str, index: int) -> Finding:
        question, kind, weights = self._question, ESTIMATORS[name], self.weights(name, index)
        initial_values, terms, scale = np.zeros(len(question.episodes)), question.discounted_rewards, None
        if kind.doubly_robust:
            initial_values, terms = self.corrections(name, index)
            scale = double_rl.bias_scale(question.episodes, _bounded(weights.logs), terms)
        last = weights.at(_last_time_that_counts(question.discount) if kind.per_decision else math.inf)
        if not kind.per_decision:
            weights, terms = last, question.returns
        if kind.modelled:
            scores = weighting.magic(weights, initial_values, terms, question.rng(INTERVAL_STREAM))
        else:
            scores = initial_values + (weights.self_normalised if kind.self_normalised else weights.plain)(terms)
        doubts = tuple(_mass_doubts(_bounded(last.logs), kind.self_normalised))
        return Finding(scores, last.effective_size(), doubts, weights.pooled_error(terms), scale)

    def products_hold(self, index: int, least: float) -> bool:
        """Whether `wdr` would have so many effective episodes, and weights that add up."""
        last = self.weights("wdr", index).at(_last_time_that_counts(self._question.discount))
        return last.effective_size() >= least and not any(_mass_doubts(_bounded(last.logs), True))

    def _marginalised(self, name: str, index: int) -> Finding:
        question, episodes, ratios = self._question, self._question.episodes, _bounded(self._log_ratios(name, index))
        initial_values, terms = self.corrections(name, index)
        state_ratios = self.parts(name).state_ratios(self._targets[index], ratios)
        weights = state_ratios * ratios
        # Each step's actions must be in the log, and so must the ways in which the policy's episodes end.
        doubts = list(
            _mass_doubts(1 + episodes.sums(weights - state_ratios) / episodes.sums(state_ratios).mean(), True)
        )
        if not doubts and question.discount == 1 and math.isinf(question.horizon):
            doubts += _mass_doubts(weights[episodes.lasts], True, MAX_FITTED_MASS_ERROR)
        hidden = double_rl.hidden_effects(episodes, state_ratios, ratios, terms)
        with np.errstate(divide="ignore"):
            both = Weights(episodes, np.log(weights))
        # Trees' ratios are for each time, so they can be made to average 1 at each. Those of tables are for all times.
        scores = initial_values + (both.self_normalised if self.fitted_by(name) is Trees else both.plain)(terms)
        slack = NEGLIGIBLE_SHARE * abs(scores.mean() - question.returns.mean())
        if abs(hidden.mean()) > ERRORS * hidden.std() / len(hidden) ** 0.5 + slack:
            doubts.append("earlier actions bear on later rewards in ways that the observations do not show")
        return Finding(
            scores,
            weighting.effective_size(episodes.sums(np.square(weights)) ** 0.5),
            tuple(doubts),
            float(terms.std() * np.linalg.norm(weights - 1)) / len(episodes),
            double_rl.bias_scale(episodes, weights, terms),
            scores.mean() + np.array([terms.min(), terms.max()]),
        )


def _bounded(logs: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(logs, 300))


def _last_time_that_counts(discount: float) -> float:
    return math.inf if discount == 1 else math.log(NEGLIGIBLE_DISCOUNT) / math.log(max(discount, 1e-300))


def _mass_doubts(weights: np.ndarray, self_normalised: bool, slack: float = MAX_MASS_ERROR) -> Iterator[str]:
    """Even weights can hide that most of the policy's episodes are not in the log, as when it outlasts them."""
    mean, margin = weights.mean(), slack + ERRORS * weights.std() / len(weights) ** 0.5
    if mean < 1 - margin:
        yield f"the log's episodes account for only {mean:.1%} of what the policy does"
    elif mean > 1 + margin and not self_normalised:
        yield f"the weights average {mean:.3g} where they should average 1, so the propensities are off"
