"""A family of two worlds in which no policy without memory does well."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from offrl.data import Dataset

STEPS, STRIDE, NOISE = 40, 0.25, 0.01


def move(positions: Any, pushes: Any, rng: np.random.Generator) -> tuple[Any, Any]:
    """The next positions, and the rewards for being near the middle."""
    positions = np.clip(positions + STRIDE * pushes + rng.normal(0, NOISE, np.shape(positions)), -1, 1)
    return positions.astype(np.float32), 1 - np.abs(positions)


def informed_return() -> float:
    """That of the best policy that is told the sign: it heads straight for the middle."""
    positions, rng, total = np.linspace(-1, 1, 10_000), np.random.default_rng(0), 0.0
    for _ in range(STEPS):
        positions, rewards = move(positions, np.clip(-positions / STRIDE, -1, 1), rng)
        total += float(rewards.mean())
    return total


class HiddenSign(gymnasium.Env[np.ndarray, np.ndarray]):
    """A point between two walls is to be brought to the middle, but in half of the episodes actions are reversed.

    Whatever a policy does at a position, in one of the two worlds it does not move inwards. `sign` fixes the world.
    """

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, sign: int | None = None):
        self._signs = (-1, 1) if sign is None else (sign,)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._position = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        self.sign, self._steps = self.np_random.choice(self._signs), 0
        return self._position, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._position, reward = move(self._position, self.sign * np.clip(action, -1, 1), self.np_random)
        self._steps += 1
        return self._position, reward.item(), False, self._steps == STEPS, {}


def random_log(episodes: int = 200) -> tuple[Dataset, np.ndarray]:
    """Uniformly random play, and each episode's sign."""
    rng, signs = np.random.default_rng(0), np.resize([-1, 1], episodes)
    actions, rewards = rng.uniform(-1, 1, (episodes, STEPS)), np.zeros((episodes, STEPS))
    positions = rng.uniform(-1, 1, (episodes, STEPS + 1))
    for step in range(STEPS):
        positions[:, step + 1], rewards[:, step] = move(positions[:, step], signs * actions[:, step], rng)
    timeouts = np.tile(np.arange(STEPS) == STEPS - 1, episodes)
    arrays = positions.reshape(-1, 1), actions.reshape(-1, 1), rewards.ravel()
    return Dataset.from_arrays(*arrays, timeouts=timeouts, action_bounds=(-1, 1), name="hidden sign"), signs
