"""How widely a log tried its actions, from a quick regression of them on its observations."""

import functools
from typing import NamedTuple

import numpy as np

from offrl.data import scalers
from offrl.data.actions import DiscreteActions
from offrl.data.dataset import Dataset

MAX_ROWS, MAX_CELLS = 100_000, 20_000_000  # of a larger log, evenly spaced rows are read
STATE_FEATURES, HIDDEN_FEATURES = 32, 48
LONG_EPISODE = 20  # steps, over which the errors of backups compound in full
SELDOM = 0.7  # of an even share
MOST_ACTIONS = 32  # of more, only the rarest are looked at


class Regression(NamedTuple):
    """Ridge regression on random features of the observations in `rows`."""

    rows: np.ndarray
    states: np.ndarray  # standardised, after a column of ones
    basis: np.ndarray

    @classmethod
    def on(cls, data: Dataset, rng: np.random.Generator) -> Regression:
        rows, scaled = _rows(data), functools.partial(features, most=STATE_FEATURES, rng=rng)
        parts = [scaled(part[rows], categorical=name in data.categories) for name, part in data.store.parts.items()]
        states = np.c_[np.ones(len(rows), np.float32), scaled(np.hstack(parts), categorical=False)]
        hidden = (states @ rng.standard_normal((states.shape[1], HIDDEN_FEATURES), np.float32)).clip(0)
        return cls(rows, states, np.c_[states, hidden])

    def fitted(self, targets: np.ndarray) -> np.ndarray:
        return self.basis @ np.linalg.solve(self._gram(), self.basis.T @ targets).astype(np.float32)

    def leverages(self) -> np.ndarray:
        """For each row, the share of the targets' noise, as a variance, that stays in its fitted value at most."""
        return ((self.basis @ np.linalg.inv(self._gram()).astype(np.float32)) * self.basis).sum(1)

    def _gram(self) -> np.ndarray:
        return self.basis.T @ self.basis + 1e-3 * len(self.rows) * np.eye(self.basis.shape[1])


def features(values: np.ndarray, most: int, categorical: bool, rng: np.random.Generator) -> np.ndarray:
    """Standardised columns, or a random projection of them if they are more than `most`."""
    values = values.reshape(len(values), -1)
    if categorical:
        distinct, codes = np.unique(values, axis=0, return_inverse=True)
        values = np.linalg.qr(rng.standard_normal((len(distinct), most)))[0][codes.ravel()]
    mean, std, _ = scalers.moments(values)
    values = (values.astype(np.float32) - mean) / std
    if (width := values.shape[1]) > most:
        values = values @ (rng.standard_normal((width, most), np.float32) / np.float32(width**0.5))
    return values


def in_order(data: Dataset) -> bool:
    """Whether most rows that do not terminate are followed by their next step."""
    return bool(2 * (data.store.continues & ~data.terminals).sum() >= (~data.terminals).sum())


def compounding(data: Dataset) -> float:
    """How far the errors of backups can add up: from 0 where every step terminates, to 1 in long episodes."""
    ends = data.terminals.sum()
    return float(min((len(data) - ends) / ends / LONG_EPISODE, 1)) if ends else 1.0


def novelty(data: Dataset) -> float:
    """The share of observations that are distinct: near 0 where states recur."""
    rows = _rows(data)
    return len({b"".join(part[row].tobytes() for part in data.store.parts.values()) for row in rows}) / len(rows)


def extrapolation(data: Dataset) -> float:
    """How far values rest on states that were never logged: 0 if episodes are short or states recur, 1 if neither."""
    return compounding(data) * novelty(data)


def seldom_tried(data: Dataset) -> float:
    """The share of steps in which some allowed discrete action had well under an even chance."""
    space, regression = data.action_space, Regression.on(data, np.random.default_rng(0))
    assert isinstance(space, DiscreteActions)
    taken, masks = space.indices(data.actions[regression.rows]), data.store.masks
    rarest = np.bincount(taken, minlength=space.size).argsort()[:MOST_ACTIONS]
    allowed = np.ones((1, space.size), bool) if masks is None else masks[regression.rows]
    even = allowed[:, rarest] / allowed.sum(1, keepdims=True)
    surplus = regression.fitted((taken[:, None] == rarest) - even)
    noise = np.sqrt(regression.leverages()[:, None] * even * (1 - even))
    return float(((-surplus > np.maximum((1 - SELDOM) * even, 3 * noise)) & (even > 0)).any(1).mean())


def action_scatter(data: Dataset) -> tuple[float, float]:
    """The standard deviation of continuous actions in a given state, and overall, where they span [-1, 1]."""
    space, regression = data.action_space, Regression.on(data, np.random.default_rng(0))
    assert not isinstance(space, DiscreteActions)
    (low, high), actions = space.bounds, data.actions[regression.rows].reshape(len(regression.rows), -1)
    actions = 2 * (actions - actions.mean(0, np.float64)) / np.where(high > low, high - low, 1)
    return float((actions - regression.fitted(actions)).std()), float(actions.std())


def _rows(data: Dataset) -> np.ndarray:
    cells = sum(part[0].size for part in data.store.parts.values()) + STATE_FEATURES * len(data.categories)
    return np.linspace(0, len(data) - 1, min(len(data), MAX_ROWS, MAX_CELLS // cells + 1)).astype(int)
