"""Tasks in which an episode's return says more about its luck than about its actions."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

ROUNDS, SAFE_PAY, PRIZE = 10, 0.5, 5.0


class Disturbed(gymnasium.Wrapper):
    """Chance alters each action before it is taken, and adds noise to its reward."""

    def __init__(self, env: gymnasium.Env, alter: Callable[[Any, np.random.Generator], Any], reward_noise: float):
        super().__init__(env)
        self._alter, self._reward_noise = alter, reward_noise

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, *rest = self.env.step(self._alter(action, self.np_random))
        return observation, float(reward) + self.np_random.normal(0, self._reward_noise), *rest  # type: ignore[return-value]


def noisy_pendulum() -> gymnasium.Env:
    return Disturbed(gymnasium.make("Pendulum-v1").unwrapped, lambda torque, rng: torque + rng.normal(0, 0.7), 10.0)


def noisy_acrobot() -> gymnasium.Env:
    def slip(action: int, rng: np.random.Generator) -> int:
        return int(rng.integers(3)) if rng.random() < 0.2 else action

    return Disturbed(gymnasium.make("Acrobot-v1").unwrapped, slip, 2.0)


def swing(observations: np.ndarray, rng: np.random.Generator, noise: float = 0.0) -> np.ndarray:
    """Turns an acrobot's joint the way it moves or, with the chance `noise`, at random."""
    rows = len(observations)
    return np.where(rng.random(rows) < noise, rng.integers(3, size=rows), 2 * (observations[:, 5] > 0))


def chance_of_prize(tips: Any) -> Any:
    return np.where(tips > 0.85, 0.2, 0.05)


def bet_on_tips(observations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return PRIZE * chance_of_prize(observations[:, 1]) > SAFE_PAY


class Gamble(gymnasium.Env):
    """Each round shows its number and a tip. Action 0 pays for sure; 1 is a bet, which only a high tip justifies."""

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(0, ROUNDS, (2,))
        self.action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self._deal(0), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        stake, won = np.clip(action, 0, 1).item(), self.np_random.random() < chance_of_prize(self._tip)
        observation = self._deal(self._round + 1)
        return observation, float((1 - stake) * SAFE_PAY + stake * won * PRIZE), self._round == ROUNDS, False, {}

    def _deal(self, number: int) -> np.ndarray:
        self._round, self._tip = number, self.np_random.random()
        return np.array([number, self._tip], np.float32)


class Stake(Gamble):
    """`Gamble` in which the action is the share that is bet."""

    def __init__(self) -> None:
        super().__init__()
        self.action_space = gymnasium.spaces.Box(0, 1, (1,))
