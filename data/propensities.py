"""Checks that the logged actions could have been drawn with the logged propensities.

Only the chosen action's propensity q is logged. Yet for any guess that is made without seeing the action,
1(action = guess) / q has a mean of at most 1. A bet against that is a test martingale, so its rate of false alarms is
bounded for a log of any size, and for a behaviour that changes or learns as it goes.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from offrl.data.actions import ContinuousActions, DiscreteActions

if TYPE_CHECKING:
    from offrl.data.dataset import Dataset

FALSE_ALARMS = 1e-3  # a bound for each family of bets; the true rate is far lower
ERRORS = 5.0  # standard errors, where there is no bet
SLACK = 0.05  # the relative error that is forgiven, as of propensities that were simulated
STAKES = (0.9, 0.7, *(0.5**power for power in range(1, 11)))
RARE = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5)
TIE = 0.0237  # around one half; not a round number, so that no propensity lies on its edge
MAX_ROWS, MAX_COLUMNS, MAX_CELLS = 30_000, 48, 32
MAX_EXAMPLES, MAX_GUESSES, NEIGHBOURS = 1500, 4000, 5
RANGES, MIN_DISTINCT = 8, 200  # a continuous action is cut into ranges, unless it was rounded to few values
MIN_REPEATS = 30
CURE = "give the probability that each row's own action had, or leave propensities out to have them fitted"


class Sample(NamedTuple):
    """Steps of whole episodes in a random order, so that it does not matter how the log was sorted."""

    features: np.ndarray
    actions: np.ndarray  # positions in `names`
    names: list[str]
    probabilities: np.ndarray  # the most that each propensity could have been before it was rounded


def fault(data: Dataset) -> str | None:
    """Why the logged propensities cannot be those of the logged actions, if the log shows that."""
    if data.propensities is None:
        return None
    sign = next(_signs(data, data.propensities), None)
    return sign and f"propensities disagree with the logged actions: {sign}"


def for_learning(data: Dataset) -> np.ndarray | None:
    """The logged propensities, unless weights from them would mislead a learner."""
    return None if data.propensity_fault or _narrow_constant(data) else data.propensities


def findings(data: Dataset) -> Iterator[str]:
    if data.propensity_fault:
        yield f"The {data.propensity_fault}. Nothing will rely on them; {CURE}."
    elif constant := _narrow_constant(data):
        yield (
            f"Every propensity is {constant:.3g}, which says that a step could draw only some of the actions, so "
            f"weights can evaluate no policy that takes the others. If that is not so, {CURE}."
        )


def _narrow_constant(data: Dataset) -> float | None:
    """The one propensity of every step, if it is too large for all the allowed actions to have had it."""
    given, masks = data.propensities, data.store.masks
    if given is None or not isinstance(data.action_space, DiscreteActions) or np.ptp(given) > 0:
        return None
    count = len(np.unique(data.actions)) if masks is None else masks[: len(data)].sum(1).mean()
    return float(given[0]) if count * (given[0] - _rounding(given[:1])) > 1 + SLACK else None


def _signs(data: Dataset, propensities: np.ndarray) -> Iterator[str]:
    rows = data.steps_of(np.random.default_rng(0).permutation(data.episodes)[:MAX_ROWS])[:MAX_ROWS]
    space, given, (features, complete) = data.action_space, propensities[rows], _features(data, rows)
    if isinstance(space, ContinuousActions):
        sample = _in_ranges(space, features, data.actions[rows], given)
    else:
        logged, actions = np.unique(space.indices(data.actions[rows]), return_inverse=True)
        names = [f"action {space.labels[index]!r}" for index in logged]
        sample = Sample(features, actions, names, np.minimum(given + _rounding(given), 1))
    yield from _too_common(sample)
    if isinstance(space, DiscreteActions):
        yield from _too_certain(given, sample.probabilities)
        yield from _too_even(given, sample)
        if complete:
            yield from _more_than_certain(given, sample)
    yield from _too_predictable(sample)


def _features(data: Dataset, rows: np.ndarray) -> tuple[np.ndarray, bool]:
    """The observations and masks as columns, and whether those are all of them."""
    parts = [*data.store.parts.values(), *([] if data.store.masks is None else [data.store.masks])]
    flat = [part.reshape(len(part), -1) for part in parts]
    features = np.concatenate([part[rows, :MAX_COLUMNS] for part in flat], 1, dtype=np.float64)[:, :MAX_COLUMNS]
    return features, sum(part.shape[1] for part in flat) <= MAX_COLUMNS


def _rounding(given: np.ndarray) -> float:
    """Half of the last decimal place, if there are few."""
    return next((0.5 / 10**places for places in (2, 3, 4) if np.abs(given - given.round(places)).max() < 1e-7), 0.0)


def _in_ranges(space: ContinuousActions, features: np.ndarray, actions: np.ndarray, densities: np.ndarray) -> Sample:
    """Slices of the box along one dimension stand for actions. On a bound a propensity is a mass, and is left out."""
    low, high = (bound.astype(np.float64) for bound in space.bounds)
    flat, moving, first = actions.reshape(len(actions), -1), high > low, int(np.argmax(high > low))
    count = RANGES if len(np.unique(flat[:, first])) >= MIN_DISTINCT else 1
    edges, inside = np.linspace(low[first], high[first], count + 1), ((flat > low) & (flat < high))[:, moving].all(1)
    names = [f"an action from {edges[index]:.3g} to {edges[index + 1]:.3g}" for index in range(count)]
    with np.errstate(over="ignore"):
        probabilities = np.where(inside & moving.any(), densities * np.prod((high - low)[moving]) / count, np.inf)
    return Sample(features, np.searchsorted(edges[1:-1], flat[:, first]), names, np.maximum(probabilities, 1e-300))


def _winnings(probabilities: np.ndarray) -> np.ndarray:
    """For each stake and step, the log of what a right guess leaves over what a wrong one does."""
    stakes = np.array(STAKES)[:, None]
    return np.log1p(stakes / (1 - stakes) / (1 + SLACK) / probabilities)


def _won(winnings: np.ndarray, guesses: np.ndarray | int, bets: int) -> np.ndarray:
    """Whether a bet's wealth grew beyond chance. `winnings` are summed over its right guesses, and stakes come last."""
    wealth = winnings + np.multiply.outer(guesses, np.log1p(-np.array(STAKES)))
    return wealth.max(-1) > math.log(bets * len(STAKES) / FALSE_ALARMS)


def _too_common(sample: Sample) -> Iterator[str]:
    """Bets on each action: in all steps, and in those where one feature has one value or lies in one quartile."""
    size, winnings = len(sample.names), _winnings(sample.probabilities)
    for number, column in enumerate([np.zeros(len(sample.actions)), *sample.features.T]):
        values = np.unique(column)
        cells = np.searchsorted(values if len(values) <= MAX_CELLS else np.quantile(column, (0.25, 0.5, 0.75)), column)
        counts, pairs = np.bincount(cells), cells * size + sample.actions
        sums = np.stack([np.bincount(pairs, each, len(counts) * size) for each in winnings], 1)
        bets = len(sums) * (sample.features.shape[1] if number else 1)
        for pair in np.flatnonzero(_won(sums, counts.repeat(size), bets))[:1]:
            times = (1 / sample.probabilities[pairs == pair]).sum() / counts[pair // size]
            where = "at some observations, " if number else ""
            yield f"{where}{sample.names[pair % size]} is logged {times:.3g} times as often as they allow"


def _excess(right: np.ndarray, probabilities: np.ndarray) -> float | None:
    """How many times too often one guess for each step is right, if that is beyond chance."""
    won = _won(_winnings(probabilities[right]).sum(1), len(right), 1)
    return float((1 / probabilities[right]).sum() / len(right)) if won else None


def _too_even(given: np.ndarray, sample: Sample) -> Iterator[str]:
    """Of two actions, either one's propensity says which was the less likely, so that is a fair guess."""
    uneven = (np.abs(given - 0.5) > TIE) & (given < 1)
    if len(sample.names) == 2 and (times := _excess(given[uneven] < 0.5, sample.probabilities[uneven])):
        yield f"the less likely of the two actions is logged {times:.3g} times as often as they allow"


def _too_predictable(sample: Sample) -> Iterator[str]:
    """Guesses from earlier steps of the sample, by least squares and by their nearest neighbours."""
    known = min(len(sample.actions) // 3, MAX_EXAMPLES)
    if known < NEIGHBOURS:
        return
    asked = slice(known, known + MAX_GUESSES)
    features = sample.features[: asked.stop]
    features = np.c_[(features - features.mean(0)) / np.maximum(features.std(0), 1e-30), np.ones(len(features))]
    examples, (seen, answers) = features[:known], np.unique(sample.actions[:known], return_inverse=True)
    chosen = answers[:, None] == np.arange(len(seen))
    slopes = np.linalg.solve(examples.T @ examples + np.eye(examples.shape[1]), examples.T @ chosen)
    distances = np.square(examples).sum(1) - 2 * features[asked] @ examples.T
    votes = chosen[distances.argpartition(NEIGHBOURS - 1, 1)[:, :NEIGHBOURS]].sum(1)
    for scores in (features[asked] @ slopes, votes):
        if times := _excess(seen[scores.argmax(1)] == sample.actions[asked], sample.probabilities[asked]):
            yield f"the usual action for an observation is logged {times:.3g} times as often as they allow"


def _too_certain(given: np.ndarray, probabilities: np.ndarray) -> Iterator[str]:
    """Where one action has q > 1 - t, the others are drawn with chance 1 - q, and have propensities under t."""
    for rare in RARE:
        owed, seen = (given > 1 - rare) * (1 / probabilities - 1), given <= rare * (1 + SLACK)
        if (1 - SLACK) * owed.sum() - seen.sum() > ERRORS * np.sqrt(np.square(owed).sum() + owed.sum()):
            yield (
                f"they call for a share of at least {owed.mean():.2g} of the steps to have one under {rare}, and "
                f"{seen.mean():.2g} do"
            )


def _more_than_certain(given: np.ndarray, sample: Sample) -> Iterator[str]:
    """If an observation and an action always have the same propensity, an observation's add up to at most 1."""
    keys = (sample.features * np.random.default_rng(0).random(sample.features.shape[1])).sum(1)
    states = np.unique(keys, return_inverse=True)[1]
    _, firsts, pairs = np.unique(states * len(sample.names) + sample.actions, return_index=True, return_inverse=True)
    if len(given) - len(firsts) < MIN_REPEATS or not np.allclose(given, given[firsts][pairs], 1e-3, 0):
        return
    totals = np.bincount(states[firsts], given[firsts] - _rounding(given))
    if (totals > 1 + SLACK)[states].sum() >= max(MIN_REPEATS, SLACK * len(given)):
        total = given[firsts][states[firsts] == totals.argmax()].sum()
        yield f"those of the different actions at one observation add up to {total:.3g}"
