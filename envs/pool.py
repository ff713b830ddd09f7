"""Gymnasium environments stepped side by side, so that one policy call serves them all."""

import contextlib
import copy
import dataclasses
import functools
import importlib.util
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from offrl.data.errors import OffrlError
from offrl.data.fields import DESIRED
from offrl.data.gym_spaces import env_action, observation_parts
from offrl.envs import named

type EnvSource = str | Callable[[], gymnasium.Env]
# Ends the episodes of an environment that has no time limit of its own.
MAX_EPISODE_STEPS = 10_000


def make_env(env: EnvSource, **more: Any) -> gymnasium.Env:
    """A new environment from a factory, or from an id that arguments and wrappers may follow, as `named.parse` reads.

    `more` adds to the arguments of a Gymnasium id.
    """
    if callable(env):
        return env()
    if not isinstance(env, str):
        raise OffrlError("Episodes run side by side, so give an id or a factory: env=lambda: gymnasium.make(...).")
    (name, kwargs), *wrappers = named.parse(env)
    return functools.reduce(named.wrap, wrappers, _make(name, kwargs | more))


def _make(name: str, kwargs: dict[str, Any]) -> gymnasium.Env:
    from offrl.envs.jax_libraries import jax_task  # reading a log needs no JAX

    if task := jax_task(name):
        if kwargs:
            raise OffrlError(f"{name} takes no arguments; drop them, or give a JaxEnv of your own.")
        return task()
    try:
        with _without_mujoco_log(name):
            return gymnasium.make(name, **kwargs)
    except gymnasium.error.DependencyNotInstalled as error:
        raise OffrlError(f"The environment {name!r} needs a package that is not installed: {error}") from None
    except (gymnasium.error.Error, AssertionError, ImportError, KeyError, TypeError, ValueError) as error:
        raise OffrlError(
            f"Cannot make the environment {name!r}: {' '.join(str(error).split()) or repr(error)}"
        ) from None


@contextlib.contextmanager
def _without_mujoco_log(name: str) -> Iterator[None]:
    """MuJoCo would write its remarks on Gymnasium's own models into a file in the working folder."""
    maker = getattr(gymnasium.registry.get(name), "entry_point", "")
    with contextlib.ExitStack() as stack:
        if str(maker).startswith("gymnasium.envs.mujoco") and importlib.util.find_spec("mujoco"):
            import mujoco

            stack.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
            mujoco.set_mju_user_warning(logging.getLogger("mujoco").info)
        yield


class View(NamedTuple):
    """What the agent is shown."""

    parts: dict[str, np.ndarray]
    mask: np.ndarray | None
    row: dict[str, Any] | None = None  # a dict observation as it came, text included, for a table's policy
    raw: Any = None  # any observation but an array as it came, for a function. It holds only until the next step
    goal: Any = None  # the observation's `desired_goal`, or the `goal` in the info of the episode's reset


class Outcome(NamedTuple):
    episode: int
    position: int  # steps before this one in its episode
    before: View
    after: View
    reward: float
    terminal: bool
    timeout: bool
    success: Any = None  # as the step's info has it


@dataclasses.dataclass
class Worker:
    env: gymnasium.Env
    view: View
    episode: int
    running: bool = True
    last_reward: float = 0.0
    actions: list[Any] = dataclasses.field(default_factory=list)  # of the current episode


class EnvPool:
    """Runs numbered episodes on `width` environments. Episode k's start depends only on the seed and k."""

    def __init__(
        self, env: EnvSource, width: int, seed: Sequence[int], episodes: float = np.inf, max_steps: int | None = None
    ):
        self._seed, self._episodes = tuple(seed), episodes
        envs = [make_env(env) for _ in range(width)]
        if len({id(env.unwrapped) for env in envs}) < width:
            raise OffrlError("The environment factory returned the same object twice; make a new one on each call.")
        self.workers = [Worker(env, self._reset(env, episode), episode) for episode, env in enumerate(envs)]
        self.max_steps = max_steps or getattr(envs[0].spec, "max_episode_steps", None) or MAX_EPISODE_STEPS
        self.capped = 0  # episodes that only `max_steps` ended
        self._started = width
        self._space = envs[0].action_space
        self._nested = isinstance(self._space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple)

    @property
    def running(self) -> bool:
        return any(worker.running for worker in self.workers)

    def step(self, actions: Sequence[Any]) -> list[Outcome | None]:
        """Steps every running worker, and starts the next episode where one ends."""
        return [
            self._step(worker, action) if worker.running else None
            for worker, action in zip(self.workers, actions, strict=True)
        ]

    def start_no_more(self) -> None:
        """The episodes that are open will be the last."""
        self._episodes = self._started

    def trace(self) -> dict[str, Any]:
        """Enough JSON to bring a new pool to this state. Environments cannot be saved without pickle."""
        workers = [[worker.episode, np.array(worker.actions).tolist()] for worker in self.workers]
        return {"started": self._started, "lanes": workers}

    def replay(self, trace: dict[str, Any]) -> None:
        self._started = trace["started"]
        for worker, (episode, actions) in zip(self.workers, trace["lanes"], strict=True):
            self._begin(worker, episode)
            for action in np.array(actions, worker.env.action_space.dtype):
                self._step(worker, action)

    def close(self) -> None:
        for worker in self.workers:
            worker.env.close()

    def _reset(self, env: gymnasium.Env, episode: int) -> View:
        seed = int(np.random.SeedSequence([*self._seed, episode]).generate_state(1)[0])
        tasks = getattr(env.unwrapped, "task_infos", None)
        observation, info = _reset_to_task(env, seed, episode % len(tasks) + 1) if tasks else env.reset(seed=seed)
        return _view(observation, info, copy.deepcopy(info.get("goal")))

    def _begin(self, worker: Worker, episode: int) -> None:
        worker.view, worker.episode, worker.last_reward, worker.actions = (
            self._reset(worker.env, episode),
            episode,
            0.0,
            [],
        )

    def _step(self, worker: Worker, action: Any) -> Outcome:
        given = env_action(action, self._space) if self._nested else action
        observation, reward, terminal, timeout, info = worker.env.step(given)
        position, after = len(worker.actions), _view(observation, info, worker.view.goal)
        capped = position + 1 >= self.max_steps and not (terminal or timeout)
        terminal, timeout = bool(terminal), bool(timeout) or capped
        success = info.get("success", info.get("is_success")) if info else None
        outcome = Outcome(worker.episode, position, worker.view, after, float(reward), terminal, timeout, success)
        self.capped += capped
        worker.view, worker.last_reward = after, outcome.reward
        worker.actions.append(action)
        if terminal or timeout:
            worker.running = self._started < self._episodes
            if worker.running:
                self._begin(worker, self._started)
                self._started += 1
        return outcome


def _reset_to_task(env: gymnasium.Env, seed: int, task: int) -> tuple[Any, dict[str, Any]]:
    """OGBench's environments number their evaluation goals, and draw their starts from NumPy's global generator."""
    state = np.random.get_state()
    np.random.seed(seed)
    env.action_space.seed(seed)
    try:
        return env.reset(seed=seed, options={"task_id": task})
    finally:
        np.random.set_state(state)


def _view(observation: Any, info: dict[str, Any], goal: Any) -> View:
    # Copies, because environments may reuse their arrays.
    if type(observation) is np.ndarray and "action_mask" not in info:
        return View({"": observation.copy()}, None, None, None, goal)
    raw = None if isinstance(observation, np.ndarray) else observation
    parts = {"": observation} if raw is None else observation_parts(observation)
    mask = None if info.get("action_mask") is None else np.array(info["action_mask"], bool)
    row = dict(observation) if isinstance(observation, dict) else None
    goal = copy.deepcopy(row[DESIRED]) if row and DESIRED in row else goal
    return View({name: np.array(part) for name, part in parts.items()}, mask, row, raw, goal)
