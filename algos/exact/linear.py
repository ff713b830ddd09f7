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
    return _weights(model, features, _differences(model, features, actions), ridge)


def bellman_residual(model: Model, features: Any, actions: np.ndarray, ridge: float = 0.0) -> np.ndarray:
    differences = _differences(model, features, actions)
    return _weights(model, differences, differences, ridge)


def _differences(model: Model, features: Any, actions: np.ndarray) -> Any:
    return features - model.discount * (model.transitions @ features[model.states * model.rewards.shape[1] + actions])


def _weights(model: Model, tests: Any, differences: Any, ridge: float) -> np.ndarray:
    """The w whose weighted Bellman errors are orthogonal to the columns of `tests`."""
    weighted = (sparse.diags_array(model.counts.ravel(), dtype=np.float64) @ tests).T
    matrix, target = weighted @ differences + ridge * np.eye(tests.shape[1]), weighted @ model.rewards.ravel()
    # A ridge makes dependent features harmless. Without one, take the shortest of the solutions.
    return np.linalg.solve(matrix, target) if ridge else np.linalg.lstsq(matrix, target, rcond=None)[0]
