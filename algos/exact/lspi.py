"""Least-squares policy iteration (Lagoudakis and Parr, 2003).

Alternates two steps on one log until the policy repeats. LSTD-Q evaluates it, with φ' = φ(s', π(s')), or 0 at the end:

    (Σ φ (φ - γφ')ᵀ + ridge I) w = Σ φ r

and then π(s) = argmax_a φ(s,a)·w. Nothing holds the policy near the log, so the log should try every action widely.
"""

import functools
import types
import warnings
from typing import Any

import numpy as np
from flax import struct

from offrl.algos.acting import greedy_on
from offrl.algos.config import static, traced
from offrl.algos.exact import features, linear
from offrl.algos.exact.model import Model
from offrl.algos.exact.tables import Params
from offrl.data.errors import OffrlWarning
from offrl.data.transitions import Transitions

EVALUATIONS = {"fixed_point": linear.least_squares_fixed_point, "residual": linear.bellman_residual}


@struct.dataclass
class Config(features.FeatureConfig):
    evaluation: str = static("fixed_point", "Policies are evaluated by LSTD-Q, or by residuals.", tuple(EVALUATIONS))
    ridge: float = traced(1e-6, "This is added to the diagonal of the summed matrix.")
    iterations: int = static(30, "The most policies that are evaluated.")


def iterate(model: Model, matrix: Any, config: Config) -> Params:
    """The last weights, how many policies were evaluated, and whether the last is greedy for its own values."""
    q_values = np.zeros_like(model.rewards)
    actions, evaluated = model.greedy(q_values), set[bytes]()
    while actions.tobytes() not in evaluated and len(evaluated) < config.iterations:
        evaluated.add(actions.tobytes())
        weights = EVALUATIONS[config.evaluation](model, matrix, actions, config.ridge)
        q_values = (matrix @ weights).reshape(q_values.shape)
        previous, actions = actions, model.greedy(q_values)
        gains = q_values[model.states, actions] - q_values[model.states, previous]
        if converged := gains.max() <= 1e-9 * np.abs(q_values).max():
            break
    return {"weights": weights, "iterations": np.array(len(evaluated)), "converged": np.array(converged)}


def solve(data: Transitions, config: Config, basis: features.Basis | None = None) -> Params:
    model = Model.of_log(data, config.discount)
    params, matrix = features.fit(data, config, basis)
    params |= iterate(model, matrix, config)
    if not params["converged"]:
        message = f"lspi's policy was still changing after {params['iterations']} iterations; try other features."
        warnings.warn(message, OffrlWarning, stacklevel=2)
    return params


q_values = features.scores
act, log_prob = greedy_on(q_values)


def with_features(basis: features.Basis) -> types.ModuleType:
    """LSPI over a user's jittable features, for `offrl.train` and `load_policy(path, algo=...)`."""
    module, scores = types.ModuleType("lspi_with_features", __doc__), functools.partial(q_values, basis=basis)
    vars(module).update(zip(("act", "log_prob"), greedy_on(scores), strict=True))
    vars(module).update(Config=Config, solve=functools.partial(solve, basis=basis), q_values=scores)
    return module
