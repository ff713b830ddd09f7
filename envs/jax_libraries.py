"""The tasks of JAX libraries, under ids like "pgx/minatar-breakout" and "gymnax/CartPole-v1"."""

import functools
from typing import Any

import gymnasium
import numpy as np
from jax import Array

from offrl.data.errors import OffrlError, unknown
from offrl.envs.jax_env import JaxEnv


@functools.cache
def jax_task(env: str) -> JaxEnv | None:
    """None for any other id. All copies of a task share the result, and so compile once."""
    match env.partition("/"):
        case "pgx", _, name:
            return _pgx_task(name)
        case "gymnax", _, name:
            return _gymnax_task(name)
    return None


def _pgx_task(name: str) -> JaxEnv:
    try:
        import pgx
    except ImportError:
        raise OffrlError("pgx is not installed; install offrl with the extra pgx, or run: pip install pgx.") from None
    # Its other games have several players, or moves that are not always legal.
    if name not in (games := [game for game in pgx.available_envs() if game.startswith("minatar-")]):
        raise unknown("pgx environment", name, games)
    env = pgx.make(name)

    def reset(key: Array) -> Any:
        state = env.init(key)
        return state, state.observation

    def step(key: Array, state: Any, action: Array) -> Any:
        state = env.step(state, action, key)
        return state, state.observation, state.rewards[0], state.terminated, state.truncated

    screen = gymnasium.spaces.Box(0, 1, env.observation_shape, np.uint8)
    return JaxEnv(reset, step, screen, gymnasium.spaces.Discrete(env.num_actions))


def _gymnax_task(name: str) -> JaxEnv:
    try:
        import gymnax
        from gymnax.environments.spaces import gymnax_space_to_gym_space
    except ImportError:
        raise OffrlError(
            "gymnax is not installed; run: pip install seaborn && pip install --no-deps gymnax. "
            "Without --no-deps it would downgrade JAX."
        ) from None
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
