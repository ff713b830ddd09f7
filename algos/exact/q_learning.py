"""Online linear Q-learning on a known MDP, the method that delusional bias misleads.

θ += α φ(s,a) (r + γ max_b φ(s',b)·θ - φ(s,a)·θ)
"""

from typing import Any

import numpy as np

from offrl.algos.exact.features import checked_table
from offrl.data.arguments import whole_number
from offrl.data.errors import OffrlError, unknown
from offrl.envs.tabular import TabularMDP

REPLAYS = ("none", "uniform", "balanced")
REPLAY_BATCH = 8


def linear_q_learning(
    mdp: TabularMDP,
    feature_table: Any,
    epsilon: float = 1.0,
    replay: str = "none",
    steps: int = 5000,
    runs: int = 1,
    seed: int = 0,
) -> np.ndarray:
    """The θ of independent runs from zero, which act at random with chance `epsilon` and else greedily.

    A "uniform" replay draws from all the run's steps; a "balanced" one weighs them so that all pairs count alike.
    """
    if replay not in REPLAYS:
        raise unknown("replay", replay, REPLAYS)
    if not 0 <= epsilon <= 1:
        raise OffrlError(f"epsilon must lie in [0, 1], not {epsilon!r}.")
    features, rng = checked_table(feature_table, mdp.actions, mdp.states), np.random.default_rng(seed)
    run = np.arange(whole_number("runs", runs))
    weights, counts = np.zeros((runs, features.shape[-1])), np.zeros((runs, *mdp.rewards.shape))
    memory, current = np.zeros((4, whole_number("steps", steps), runs), int), mdp.start(runs, rng)

    def q_values(states: np.ndarray) -> np.ndarray:
        return np.einsum("...rak,rk->...ra", features[states], weights)

    for step in range(steps):
        chosen = np.where(
            rng.random(runs) < epsilon, rng.integers(mdp.actions, size=runs), q_values(current).argmax(-1)
        )
        following, ended = mdp.step(current, chosen, rng)
        memory[:, step] = current, chosen, following, ended
        counts[run, current, chosen] += 1
        current = np.where(ended, mdp.start(runs, rng), following)

        rows = np.full((1, runs), step) if replay == "none" else rng.integers(step + 1, size=(REPLAY_BATCH, runs))
        states, actions, successors, terminals = memory[:, rows, run]
        targets = mdp.rewards[states, actions] + mdp.discount * (1 - terminals) * q_values(successors).max(-1)
        errors = targets - (features[states, actions] * weights).sum(-1)
        if replay == "balanced":
            errors *= (step + 1) / (counts[run, states, actions] * (counts > 0).sum((1, 2)))
        weights += 10 / (100 + step) * (errors[..., None] * features[states, actions]).mean(0)
    return weights
