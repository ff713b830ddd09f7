"""Operators that keep the optimal values and widen the action gaps (Bellemare et al., 2016).

Each maps (mdp, Q) to a new Q. With gap(s,a) = max_b Q(s,b) - Q(s,a):

    Bellman               TQ = r + γ E max_b Q(s',b)
    consistent            TQ - γ P(s|s,a) gap(s,a)
    advantage learning    TQ - α gap(s,a)
    persistent            max(TQ - α gap(s,a), r + γ E Q(s',a))
"""

from collections.abc import Callable

import numpy as np

from offrl.algos.exact.planning import Plan, fixed_point, greedy_plan
from offrl.data.errors import OffrlError
from offrl.envs.tabular import TabularMDP


def gaps(q_values: np.ndarray) -> np.ndarray:
    return q_values.max(1, keepdims=True) - q_values


def bellman(mdp: TabularMDP, q_values: np.ndarray) -> np.ndarray:
    return mdp.backup(q_values.max(1))


def consistent(mdp: TabularMDP, q_values: np.ndarray) -> np.ndarray:
    return bellman(mdp, q_values) - mdp.discount * np.einsum("sas->sa", mdp.transitions) * gaps(q_values)


def advantage_learning(mdp: TabularMDP, q_values: np.ndarray, alpha: float = 0.5) -> np.ndarray:
    if not 0 <= alpha < 1:
        raise OffrlError(f"alpha must lie in [0, 1), not {alpha!r}.")
    return bellman(mdp, q_values) - alpha * gaps(q_values)


def persistent_advantage_learning(mdp: TabularMDP, q_values: np.ndarray, alpha: float = 0.5) -> np.ndarray:
    repeated = mdp.rewards + mdp.discount * np.einsum("sat,ta->sa", mdp.transitions, q_values)
    return np.maximum(advantage_learning(mdp, q_values, alpha), repeated)


def iterate(operator: Callable[..., np.ndarray], mdp: TabularMDP, **settings: float) -> Plan:
    """The operator's fixed point, from Q = 0."""
    return greedy_plan(fixed_point(lambda q_values: operator(mdp, q_values, **settings), np.zeros_like(mdp.rewards)))
