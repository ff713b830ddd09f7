"""gymnax's tasks, under ids like "gymnax/Breakout-MinAtar"."""

import functools
from typing import Any

import gymnasium
import numpy as np
from jax import Array

from offrl.data.errors import OffrlError, unknown
from offrl.envs.jax_env import JaxEnv


@functools.cache
def gymnax_task(name: str) -> JaxEnv:
    """Shared by all copies of a task. gymnax's own Gymnasium wrapper would compile for each."""
    try:
        import gymnax
        from gymnax.environments.spaces import gymnax_space_to_gym_space
    except ImportError:
        raise OffrlError("gymnax is not installed; run: pip install 'offrl[gymnax]'.") from None
    if name not in gymnax.registered_envs:
        raise unknown("gymnax environment", name, gymnax.registered_envs)
    env, params = gymnax.make(name)

    def reset(key: Array) -> Any:
        observation, state = env.reset(key, params)
        return state, observation

    def step(key: Array, state: Any, action: Array) -> Any:
        _, state, reward, terminal, timeout, info = env.step(key, state, action, params)
        # Several tasks report their time limit as a termination too.
        return state, info["final_observation"], reward, terminal & ~timeout, timeout

    spaces = (gymnax_space_to_gym_space(space(params)) for space in (env.observation_space, env.action_space))
    observations, actions = spaces
    if name.endswith("MinAtar"):
        observations = gymnasium.spaces.Box(0, 1, observations.shape, np.uint8)
    return JaxEnv(reset, step, observations, actions)
