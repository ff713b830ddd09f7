"""Logs that are made on the spot, so that a first run needs no download."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from offrl.data import Dataset
from offrl.data.errors import unknown
from offrl.envs.pool import EnvPool, Outcome
from offrl.envs.recording import dataset_of

type Controller = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def swing_up(observations: np.ndarray, rng: np.random.Generator, strength: Any = 0.2, noise: float = 1.2) -> np.ndarray:
    """Pumps energy in and balances at the top: by default too gently, and under heavy noise."""
    cos, sin, speed = observations.T
    energy = speed**2 / 30 + cos - 1
    torque = np.where(cos > 0.85, -8 * np.arctan2(sin, cos) - 2 * speed, -speed * energy)
    return np.clip(strength * torque.clip(-2, 2) + rng.normal(0, noise, len(cos)), -2, 2).astype(np.float32)[:, None]


def balance(observations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Pushes a cart under its pole, and back to the middle."""
    return observations @ [0.03, 0.1, 1, 0.5] > 0


def _distracted_balancer(observations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Pushes under the falling pole on a third of the steps, and otherwise mostly to the right."""
    skilled = observations[:, 2] + 0.5 * observations[:, 3] > 0
    return np.where(rng.random(len(skilled)) < 1 / 3, skilled, rng.random(len(skilled)) < 0.7).astype(np.int64)


LOGS: dict[str, tuple[str, Controller, int]] = {
    "demo/pendulum": ("Pendulum-v1", swing_up, 200),
    "demo/cartpole": ("CartPole-v1", _distracted_balancer, 800),
}


def demo_log(name: str) -> Dataset:
    """A mediocre controller's episodes, the same on every call."""
    if name not in LOGS:
        raise unknown("built-in log", name, LOGS)
    return controller_log(*LOGS[name], name)


def controller_log(env: str, controller: Controller, episodes: int, name: str) -> Dataset:
    with contextlib.closing(EnvPool(env, width=50, seed=[0], episodes=episodes)) as pool:
        steps = controlled_steps(pool, controller, np.random.default_rng(0))
        return dataclasses.replace(dataset_of(steps, pool.workers[0].env, name=name), env=env)


def controlled_steps(pool: EnvPool, controller: Controller, rng: np.random.Generator) -> Iterator[tuple[Outcome, Any]]:
    space: Any = pool.workers[0].env.action_space
    while pool.running:
        actions = controller(np.array([worker.view.row or worker.view.parts[""] for worker in pool.workers]), rng)
        actions = actions.astype(space.dtype).reshape(-1, *space.shape)
        actions = actions.clip(space.low, space.high) if space.shape else actions
        yield from ((step, action) for step, action in zip(pool.step(list(actions)), actions, strict=True) if step)
