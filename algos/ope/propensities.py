"""Checks of propensities: logged ones against the logged actions, and fitted ones against held-out steps.

Only the chosen action's propensity q is logged, and other actions may have had none. So the tests are one-sided, and
hold for any mixture of behaviours.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from offrl.data import Dataset
from offrl.data.actions import ContinuousActions, DiscreteActions

# A disagreement must be this many standard errors wide, and more than rounded propensities explain.
ERRORS, SLACK = 5.0, 0.05
RARE = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4)
BINS = 10


def disagreements(data: Dataset) -> Iterator[str]:
    """Signs that the logged actions were not drawn with the logged propensities."""
    assert data.propensities is not None
    space, inverses = data.action_space, 1 / data.propensities
    if isinstance(space, ContinuousActions):
        (low, high), flat = space.bounds, data.actions.reshape(len(data), -1)
        inside = ((flat > low) & (flat < high))[:, high > low].all(1)
        weights = inside * inverses / np.prod((high - low)[high > low], dtype=np.float64)
        if _exceeds_one(weights.mean(), np.square(weights).mean(), len(data)):
            yield f"their inverses add up to {weights.mean():.3g} times the volume of the actions' bounds"
        return
    yield from _too_common(space, space.indices(data.actions), inverses)
    yield from _too_certain(data.propensities)


def _exceeds_one(means: np.ndarray, squares: np.ndarray, count: int) -> np.ndarray:
    # Under the hypothesis the mean is 1, so a handful of equal weights is no evidence.
    return means - ERRORS * np.sqrt(np.maximum(squares - 1, 0) / count) > 1 + SLACK


def _too_common(space: DiscreteActions, actions: np.ndarray, inverses: np.ndarray) -> Iterator[str]:
    """E[1(a = k) / q] is the share of states in which k can be drawn, so it is at most 1."""
    means, squares = (np.bincount(actions, inverses**power) / len(actions) for power in (1, 2))
    for action in np.flatnonzero(_exceeds_one(means, squares, len(actions)))[:1]:
        yield f"action {space.labels[action]!r} is logged {means[action]:.3g} times as often as they allow"


def _too_certain(propensities: np.ndarray) -> Iterator[str]:
    """Where one action has q > 1 - t, the others are drawn with chance 1 - q, and have propensities under t."""
    for rare in RARE:
        owed, seen = (propensities > 1 - rare) * (1 / propensities - 1), propensities <= rare * (1 + SLACK)
        if (1 - SLACK) * owed.sum() - seen.sum() > ERRORS * np.sqrt(np.square(owed).sum() + owed.sum()):
            yield f"they call for at least {owed.sum():,.0f} steps with one under {rare}, and {seen.sum():,} are logged"
            return


class Bin(NamedTuple):
    """Events of which a behaviour model gave about the same chance, and how often they happened."""

    predicted: float
    observed: float
    events: int


def calibration(chances: np.ndarray, happened: np.ndarray) -> tuple[Bin, ...]:
    """Bins of about equal size. Events whose chance is NaN are left out."""
    chances, happened = chances[~np.isnan(chances)], happened[~np.isnan(chances)]
    bins = np.searchsorted(np.quantile(chances, np.arange(1, BINS) / BINS), chances) if chances.size else happened * 0
    sums = zip(*(np.bincount(bins, weights) for weights in (chances, happened, None)), strict=True)
    return tuple(Bin(float(chance / count), float(hits / count), int(count)) for chance, hits, count in sums if count)


def calibration_error(bins: tuple[Bin, ...]) -> float:
    return sum(abs(each.predicted - each.observed) * each.events for each in bins) / max(sum(b.events for b in bins), 1)
