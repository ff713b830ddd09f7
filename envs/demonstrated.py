"""Small tasks with a demonstrator, each of which shows one way in which plain cloning fails."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from offrl.data import Dataset
from offrl.envs.pool import EnvPool
from offrl.envs.recording import dataset_of
from offrl.envs.tabular import TabularMDP


class Obstacle(gymnasium.Env):
    """Drives along x, and the action moves y. A block stands in the way; passing it on either side pays 1."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,))
    LENGTH, BLOCK, HALF_WIDTH = 8, (4, 5), 1.2

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._x, self._y = 0, self.np_random.uniform(-0.1, 0.1)
        return np.array([self._x, self._y], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._x, self._y = self._x + 1, self._y + float(action[0])
        crashed, arrived = self._x in self.BLOCK and abs(self._y) < self.HALF_WIDTH, self._x == self.LENGTH
        return np.array([self._x, self._y], np.float32), float(arrived), crashed or arrived, False, {}

    def demonstrate(self) -> np.ndarray:
        """Swerves at the last moment, to a side that a coin picks, and comes back."""
        to_go, side = self.BLOCK[0] - self._x, np.sign(self._y)
        steer = {2: self.np_random.choice([-1, 1]), 1: side, -1: -side, -2: -side}.get(to_go, 0)
        return np.array([0.8 * steer + self.np_random.normal(0, 0.03)], np.float32)


class Cue(gymnasium.Env):
    """A sign shows a side for one step. At the junction, some steps on, turning that way pays 1."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)
    DELAY = 8

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._side, self._steps = int(self.np_random.integers(2)), 0
        return np.array([2 * self._side - 1, 0], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        turned, self._steps = self._steps == self.DELAY, self._steps + 1
        reward = float(turned and action == self._side)
        return np.array([0, self._steps == self.DELAY], np.float32), reward, turned, False, {}

    def demonstrate(self) -> int:
        return self._side if self._steps == self.DELAY else 0


def demonstrations(task: Callable[[], gymnasium.Env], episodes: int, seed: int = 0) -> Dataset:
    """Episodes of a task's own demonstrator."""
    pool, steps = EnvPool(task, 1, [seed], episodes), []
    env: Any = pool.workers[0].env
    while pool.running:
        action = env.demonstrate()
        steps.append((pool.step([action])[0], action))
    return dataset_of(steps, env, name="demonstrations")


def tightrope(places: int = 100, horizon: int = 10, seed: int = 0) -> tuple[TabularMDP, np.ndarray]:
    """After Ross and Bagnell (2010), with its expert's action in each state. Undiscounted.

    Each step finds the walker at a random place, where one of two leans (0, 1) pays 1. Anything else is a fall into
    the last state, which only climbing (2) leaves. The expert never falls, so its episodes never show that.
    """
    expert = np.append(np.random.default_rng(seed).integers(2, size=places), 2)
    right, rope = np.eye(3)[expert], np.append(np.full(places, 1 / places), 0)
    transitions = np.where(right[..., None], rope, np.eye(places + 1)[-1])
    return TabularMDP(transitions, right * (rope > 0)[:, None], rope, 1.0, horizon, "tightrope"), expert
