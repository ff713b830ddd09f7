"""gymnax's tasks behind Gymnasium's interface, under ids like "gymnax/Breakout-MinAtar"."""

import functools
from typing import Any

import gymnasium
import jax
import numpy as np

from offrl.data.errors import OffrlError, unknown


@functools.cache
def _compiled(name: str) -> tuple[Any, Any, gymnasium.Space, gymnasium.Space]:
    """Shared by all copies of a task. gymnax's own wrapper would compile for each."""
    try:
        import gymnax
        from gymnax.environments.spaces import gymnax_space_to_gym_space
    except ImportError:
        raise OffrlError("gymnax is not installed; run: pip install 'offrl[gymnax]'.") from None
    if name not in gymnax.registered_envs:
        raise unknown("gymnax environment", name, gymnax.registered_envs)
    env, params = gymnax.make(name)

    def reset(seed: Any) -> Any:
        return env.reset(jax.random.wrap_key_data(seed, impl="threefry2x32"), params)

    def step(seed: Any, state: Any, action: Any) -> Any:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        _, state, reward, terminal, timeout, info = env.step(key, state, action, params)
        # Several tasks report their time limit as a termination too.
        return state, (info["final_observation"], reward, terminal & ~timeout, timeout)

    spaces = (gymnax_space_to_gym_space(space(params)) for space in (env.observation_space, env.action_space))
    observations, actions = spaces
    if name.endswith("MinAtar"):
        observations = gymnasium.spaces.Box(0, 1, observations.shape, np.uint8)
    return jax.jit(reset), jax.jit(step), observations, actions


class GymnaxEnv(gymnasium.Env):
    def __init__(self, name: str):
        self._reset, self._step, self.observation_space, self.action_space = _compiled(name)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observation, self._state = self._reset(self._seed())
        return self._on_host(observation), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._state, (observation, reward, terminal, timeout) = self._step(self._seed(), self._state, action)
        return self._on_host(observation), float(reward), bool(terminal), bool(timeout), {}

    def _seed(self) -> np.ndarray:
        return self.np_random.integers(2**32, size=2, dtype=np.uint32)

    def _on_host(self, observation: Any) -> np.ndarray:
        return np.asarray(observation).astype(self.observation_space.dtype).reshape(self.observation_space.shape or ())
