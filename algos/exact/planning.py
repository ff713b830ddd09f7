"""Dynamic programming on a known MDP: the references that learned values are tested against."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from offrl.data.errors import OffrlError
from offrl.envs.tabular import TabularMDP

TOLERANCE = 1e-13  # of one sweep's change, relative to the largest value
MAX_SWEEPS = 300_000


class Plan(NamedTuple):
    q_values: np.ndarray  # (states, actions)
    values: np.ndarray
    policy: np.ndarray  # (states, actions) of probabilities


def fixed_point(sweep: Callable[[np.ndarray], np.ndarray], start: np.ndarray, limit: int = MAX_SWEEPS) -> np.ndarray:
    """Applies `sweep` until nothing changes."""
    values = start
    for _ in range(limit):
        values, before = sweep(values), values
        if np.abs(values - before).max() <= TOLERANCE * np.abs(values).max():
            return values
    raise OffrlError(
        f"The values still move after {limit:,} sweeps, as when a cycle pays for ever; lower the discount."
    )


def greedy_plan(q_values: np.ndarray) -> Plan:
    """Ties go to the first action."""
    return Plan(q_values, q_values.max(1), np.eye(q_values.shape[1])[q_values.argmax(1)])


def value_iteration(mdp: TabularMDP) -> Plan:
    return greedy_plan(_iterate(mdp, lambda q_values: q_values.max(1)))


def policy_iteration(mdp: TabularMDP) -> Plan:
    """Starts from the uniform policy. With a discount of 1, every policy on the way must terminate."""
    plan = greedy_plan(mdp.q_values())
    while True:
        improved = greedy_plan(mdp.q_values(plan.policy))
        gains = improved.values - (plan.policy * improved.q_values).sum(1)
        # Comparing policies instead would cycle between actions that tie up to rounding.
        if gains.max() <= 100 * TOLERANCE * np.abs(improved.q_values).max():
            return Plan(improved.q_values, improved.values, plan.policy)
        plan = improved


def soft_value_iteration(mdp: TabularMDP, temperature: float = 1.0) -> Plan:
    """Maximises reward plus `temperature` times entropy: V = τ log Σ exp(Q/τ) and π = exp((Q - V)/τ)."""
    if not 0 < temperature < np.inf:
        raise OffrlError(f"temperature must be above 0, not {temperature!r}; value_iteration is the limit at 0.")

    def soft_maximum(q_values: np.ndarray) -> np.ndarray:
        return temperature * np.logaddexp.reduce(q_values / temperature, 1)

    q_values = _iterate(mdp, soft_maximum)
    return Plan(q_values, soft_maximum(q_values), special.softmax(q_values / temperature, 1))


def expectile_iteration(mdp: TabularMDP, behaviour: Any, expectile: float) -> Plan:
    """IQL's fixed point: V is an expectile of Q over the behaviour's actions. The policy takes the best of those."""
    if not 0 < expectile < 1:
        raise OffrlError(f"expectile must lie between 0 and 1, not {expectile!r}.")
    table = mdp.policy_table(behaviour)

    def expectiles(q_values: np.ndarray) -> np.ndarray:
        # The expectile is a mean that weighs the values above it by τ and the rest by 1 - τ. Of all the places
        # to split the values, the true one gives the largest such mean if τ > 0.5, and else the smallest.
        weights = table[:, None] * np.where(q_values[:, None] > q_values[..., None], expectile, 1 - expectile)
        means = (weights * q_values[:, None]).sum(-1) / weights.sum(-1)
        return means.max(1) if expectile > 0.5 else means.min(1)

    q_values = _iterate(mdp, expectiles)
    return Plan(q_values, expectiles(q_values), greedy_plan(np.where(table > 0, q_values, -np.inf)).policy)


def _iterate(mdp: TabularMDP, values_of: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    return fixed_point(lambda q_values: mdp.backup(values_of(q_values)), np.zeros_like(mdp.rewards))
