"""Weights that favour the episodes which were played well, and not those which were lucky.

Weighting by return (Hong, Agrawal, Combes and Laroche, 2023) also favours gambles that happened to pay. So each
episode is weighted by the return that the other episodes predict for its way of acting: a ridge regression on the mean
of (a - E[a|s]) ⊗ s. An action's departure from the usual one does not depend on luck, and so neither does the weight.
"""

import weakref
from typing import NamedTuple

import numpy as np

from offrl.data import coverage
from offrl.data.actions import DiscreteActions
from offrl.data.dataset import Dataset

ACTION_FEATURES = 8
RIDGES = 10.0 ** np.arange(-4, 4)  # relative to the largest eigenvalue
MIN_EFFECTIVE_ROWS = 4000  # fewer are too few to learn a policy from
FLOOR = 0.005  # of the mean weight, so that states which only poor episodes reach are still met


class Skill(NamedTuple):
    returns: np.ndarray  # of each episode, as predicted without it
    share: float  # of the returns' variance that this explains


_known: weakref.WeakKeyDictionary[Dataset, Skill] = weakref.WeakKeyDictionary()


def skill(data: Dataset) -> Skill:
    if data not in _known:
        _known[data] = _leave_one_out(_styles(data), _returns(data), data.episode_lengths / data.episode_lengths.mean())
    return _known[data]


def return_weights(data: Dataset, strength: float) -> np.ndarray:
    """For each step. The best episode has exp(strength) times the weight of the worst, if skill is all that differs."""
    assert data.rewards is not None
    returns, lengths = skill(data).returns, data.episode_lengths
    # Returns that are all much alike must not be stretched apart.
    span = max(np.ptp(_returns(data)), data.rewards.std(dtype=np.float64) * lengths.mean()) or 1.0
    while True:
        weights = np.exp(strength * (returns - returns.max()) / span)
        if (lengths @ weights) ** 2 >= min(MIN_EFFECTIVE_ROWS, len(data) / 2) * (lengths @ weights**2):
            return (weights + FLOOR * np.average(weights, weights=lengths)).astype(np.float32).repeat(lengths)
        strength *= 0.9


def _returns(data: Dataset) -> np.ndarray:
    """Where no episode terminates, lasting longer is no merit, and must not collect more of the mean reward."""
    assert data.rewards is not None
    return data.returns - (0 if data.terminals.any() else data.rewards.mean(dtype=np.float64) * data.episode_lengths)


def _styles(data: Dataset) -> np.ndarray:
    """For each episode, the mean of (a - E[a|s]) ⊗ s."""
    rng, space = np.random.default_rng(0), data.action_space
    regression = coverage.Regression.on(data, rng)
    rows, states = regression.rows, regression.states
    taken = space.indices(data.actions[rows]) if isinstance(space, DiscreteActions) else data.actions[rows]
    actions = coverage.features(taken, ACTION_FEATURES, isinstance(space, DiscreteActions), rng)
    departures = actions - regression.fitted(actions)

    episodes = np.searchsorted(data.episode_starts, rows, "right") - 1
    seen, starts, counts = np.unique(episodes, return_index=True, return_counts=True)
    styles = np.zeros((data.episodes, states.shape[1] * actions.shape[1]), np.float32)
    styles[seen] = np.hstack([np.add.reduceat(states * each[:, None], starts) for each in departures.T])
    styles[seen] /= counts[:, None]
    return styles


def _leave_one_out(features: np.ndarray, returns: np.ndarray, weights: np.ndarray) -> Skill:
    """Weighted ridge regression, with the penalty under which it best predicts each row from the others."""
    mean, roots = np.average(returns, weights=weights), np.sqrt(weights)
    features = (features - np.average(features, 0, weights)) * roots[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(features.T @ features)
    if eigenvalues[-1] <= 0 or np.ptp(returns) == 0:
        return Skill(np.full(len(returns), mean), 0.0)
    components, targets = features @ eigenvectors, (returns - mean) * roots
    shrinkage = 1 / (eigenvalues[:, None] + RIDGES * eigenvalues[-1])
    fitted = components @ (shrinkage * (targets @ components)[:, None])
    leverages = np.square(components) @ shrinkage + (weights / weights.sum())[:, None]
    errors = (targets[:, None] - fitted) / (1 - leverages)
    best = errors[:, np.square(errors).sum(0).argmin()]
    # A very short episode shows little of how it was played, and its prediction can be wild.
    margin = 2 * np.sqrt(np.square(best).mean())
    predicted = (returns - (best / roots).clip(-margin, margin)).clip(returns.min(), returns.max())
    return Skill(predicted, float(max(0, 1 - (best @ best) / (targets @ targets))))
