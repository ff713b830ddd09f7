"""Tasks for the `ope` experiment: a behaviour's logs, and candidates at a distance from it whose values are known.

A family of policies has one number, its skill. The behaviour's is 0, and candidates' run from -distance to distance.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from scipy import special, stats

from offrl.data import Dataset
from offrl.envs import tasks
from offrl.envs.demo import swing_up
from offrl.envs.pool import EnvPool
from offrl.envs.recording import dataset_of
from offrl.envs.tabular import draw

type Function = Callable[[np.ndarray], np.ndarray]
MAX_TORQUE = 2.0


class Tabular:
    """A random MDP that never ends, so the horizon alone sets how many ratios are multiplied."""

    bandwidth = None

    def __init__(self, discount: float):
        self.mdp = tasks.random_mdp(10, 3, discount=discount)
        q_values = dataclasses.replace(self.mdp, discount=0.9).q_values()
        self._preferences = stats.zscore(q_values, 1)

    def table(self, skill: float) -> np.ndarray:
        return special.softmax(skill * self._preferences, 1)

    def policy(self, skill: float) -> Function:
        return functools.partial(np.take, self.table(skill), axis=0)

    def log(self, episodes: int, horizon: int, seed: int) -> Dataset:
        return self.mdp.sample(None, episodes, horizon, seed)

    def value(self, skill: float, horizon: int) -> float:
        return self.mdp.policy_value(self.table(skill), horizon)

    def variance_of_is(self, skill: float, horizon: int) -> float:
        """Of one episode, exactly. Samples miss the rare weights that make it up."""
        mdp, weights = self.mdp, self.table(skill) ** 2 / self.mdp.policy_table()
        moments = np.zeros((3, mdp.states)) + np.eye(3, 1)  # E[w² G^k] from each state
        for _ in range(horizon):
            none, once, twice = (mdp.discount**power * mdp.transitions @ moments[power] for power in range(3))
            rewards = mdp.rewards
            moments = (weights * [none, rewards * none + once, rewards**2 * none + 2 * rewards * once + twice]).sum(-1)
        return float(mdp.initial @ moments[2] - self.value(skill, horizon) ** 2)


def balancer(skill: float, observations: np.ndarray) -> np.ndarray:
    """Pushes under CartPole's pole with a chance that grows with the skill."""
    right = special.expit((0.5 + skill) * np.sign(observations[:, 2] + 0.5 * observations[:, 3]))
    return np.stack([1 - right, right], 1)


def swinger(skill: float, observations: np.ndarray) -> np.ndarray:
    """Swings Pendulum up and holds it, with a share of the torque that grows with the skill."""
    return swing_up(observations, np.random.default_rng(0), 0.4 + 0.6 * skill, noise=0)


@dataclasses.dataclass(frozen=True)
class Control:
    """A Gymnasium task, with Monte Carlo values. A `bandwidth` puts the kernel's noise on every policy's torque."""

    env: str
    family: Callable[[float, np.ndarray], np.ndarray]
    discount: float
    rollouts: int
    bandwidth: float | None = None

    def policy(self, skill: float) -> Function:
        return functools.partial(self.family, skill)

    def log(self, episodes: int, horizon: int, seed: int, skill: float = 0.0) -> Dataset:
        rng, steps = np.random.default_rng(seed), []
        with contextlib.closing(EnvPool(self.env, min(episodes, 100), [seed], episodes, horizon)) as pool:
            while pool.running:
                chosen, probabilities = self._draw(
                    skill, np.stack([worker.view.parts[""] for worker in pool.workers]), rng
                )
                steps += [step for step in zip(pool.step(list(chosen)), chosen, probabilities, strict=True) if step[0]]
        return dataset_of(steps, pool.workers[0].env, name=self.env)

    def value(self, skill: float, horizon: int) -> float:
        return _monte_carlo(self, skill, horizon)

    def _draw(self, skill: float, observations: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        answers = self.family(skill, observations)
        if answers.shape[1] > 1:
            actions = draw(answers.cumsum(1)[:, :-1], rng)
            return actions, answers[np.arange(len(actions)), actions]
        if self.bandwidth is None:
            return answers.astype(np.float32), np.ones(len(answers))
        scale = self.bandwidth * MAX_TORQUE
        shape = (-MAX_TORQUE - answers) / scale, (MAX_TORQUE - answers) / scale, answers, scale
        actions = stats.truncnorm.rvs(*shape, size=answers.shape, random_state=rng)
        return actions.astype(np.float32), stats.truncnorm.pdf(actions, *shape)[:, 0]


@functools.cache
def _monte_carlo(task: Control, skill: float, horizon: int) -> float:
    data = task.log(task.rollouts, horizon, 2**31 - 1, skill)
    times = np.arange(len(data)) - data.episode_starts.repeat(data.episode_lengths)
    return float(data.rewards @ task.discount**times / data.episodes)
