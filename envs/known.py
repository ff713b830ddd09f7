"""Reads the exact dynamics out of an environment that publishes them."""

import gymnasium
import numpy as np

from offrl.envs.tabular import TabularEnv, TabularMDP


def mdp_of(env: gymnasium.Env) -> TabularMDP | None:
    """Of a `TabularMDP`'s environment, or of one with tables like those of Gymnasium's toy-text tasks."""
    inner = env.unwrapped
    if isinstance(inner, TabularEnv):
        return inner.mdp
    table, initial = getattr(inner, "P", None), getattr(inner, "initial_state_distrib", None)
    # A wrapper that changes a space also changes what the numbers mean.
    unwrapped = (env.observation_space, env.action_space) == (inner.observation_space, inner.action_space)
    if not isinstance(table, dict) or initial is None or not unwrapped:
        return None
    transitions = np.zeros((len(table), len(table[0]), len(table)))
    rewards = np.zeros(transitions.shape[:2])
    for state, action in np.ndindex(rewards.shape):
        for chance, reached, reward, terminal in table[state][action]:
            transitions[state, action, reached] += chance * (not terminal)
            rewards[state, action] += chance * reward
    return TabularMDP(transitions, rewards, initial, horizon=getattr(env.spec, "max_episode_steps", None))
