"""Environments made of pure JAX functions, whose rollouts can compile into the training program."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np
from jax import Array


@dataclasses.dataclass(frozen=True, eq=False)
class JaxEnv:
    """One episode's functions, unbatched, with observations that are one array. It is a Gymnasium factory too.

    `reset(key)` returns (state, observation), and `step(key, state, action)` returns
    (state, observation, reward, terminated, truncated).
    """

    reset: Callable[[Array], tuple[Any, Array]]
    step: Callable[[Array, Any, Array], tuple[Any, Array, Array, Array, Array]]
    observation_space: gymnasium.Space
    action_space: gymnasium.Space

    def __call__(self) -> gymnasium.Env:
        return _OnHost(self)

    def in_space(self, observation: Any) -> Any:
        return observation.astype(self.observation_space.dtype).reshape(self.observation_space.shape or ())

    @functools.cached_property
    def seeded(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """`reset` and `step`, compiled once for all copies, with two uint32 in place of a key."""

        def from_seed(function: Callable[..., Any]) -> Callable[..., Any]:
            return jax.jit(lambda seed, *rest: function(jax.random.wrap_key_data(seed, impl="threefry2x32"), *rest))

        return from_seed(self.reset), from_seed(self.step)


class _OnHost(gymnasium.Env):
    def __init__(self, env: JaxEnv):
        self._env, (self._reset, self._step) = env, env.seeded
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, observation = self._reset(self._seed())
        return self._env.in_space(np.asarray(observation)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._state, observation, reward, terminal, timeout = self._step(self._seed(), self._state, action)
        return self._env.in_space(np.asarray(observation)), float(reward), bool(terminal), bool(timeout), {}

    def _seed(self) -> np.ndarray:
        return self.np_random.integers(2**32, size=2, dtype=np.uint32)
