"""Linear evaluation of a deterministic policy, Q = Φw (Lagoudakis and Parr, 2003).

With N the model's counts, and Φ' the expected features of the next state under the policy:

    least-squares fixed point     Φᵀ N (Φ - γΦ') w = Φᵀ N r
    Bellman residual              (Φ - γΦ')ᵀ N (Φ - γΦ') w = (Φ - γΦ')ᵀ N r

On a log's model the first is exactly LSTD-Q. The second averages over a pair's logged successors, so under
stochastic dynamics it is biased where a pair was logged only a few times.

`features` has a row for each (state, action), dense or sparse, and `actions` is the policy's in each situation.
"""

from typing import Any

import numpy as np
from scipy import sparse

from offrl.algos.exact.model import Model


def least_squares_fixed_point(model: Model, features: Any, actions: np.ndarray, ridge: float = 0.0) -> np.ndarray:
    own, differences, rewards = _operators(model, actions)
    return _weights(own @ features, differences @ features, rewards, ridge)


def bellman_residual(model: Model, features: Any, actions: np.ndarray, ridge: float = 0.0) -> np.ndarray:
    _, differences, rewards = _operators(model, actions)
    residuals = differences @ features
    return _weights(residuals, residuals, rewards, ridge)


def _operators(model: Model, actions: np.ndarray) -> tuple[sparse.csr_array, sparse.csr_array, np.ndarray]:
    """The sparse maps from Φ to √N Φ and to √N (Φ - γΦ'), and √N r, for the pairs that were tried."""
    pairs, tried = sparse.eye_array(model.counts.size, format="csr"), np.flatnonzero(model.counts)
    own = sparse.diags_array(np.sqrt(model.counts.flat[tried])).tocsr() @ pairs[tried]
    following = own @ model.transitions @ pairs[model.states * model.counts.shape[1] + actions]
    return own, own - model.discount * following, own @ model.rewards.ravel()


def _weights(tests: Any, differences: Any, rewards: np.ndarray, ridge: float) -> np.ndarray:
    """The w whose Bellman errors are orthogonal to the columns of `tests`."""
    matrix, target = tests.T @ differences + ridge * np.eye(tests.shape[1]), tests.T @ rewards
    # A ridge makes dependent features harmless. Without one, take the shortest of the solutions.
    return np.linalg.solve(matrix, target) if ridge else np.linalg.lstsq(matrix, target, rcond=None)[0]
