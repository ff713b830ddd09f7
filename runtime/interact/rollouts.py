"""Runs policies in Gymnasium environments, to score them or to log their episodes."""

import contextlib
import dataclasses
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

from offrl.data import Dataset
from offrl.data.actions import DiscreteActions
from offrl.data.arguments import whole_number
from offrl.data.codec import Codec
from offrl.data.errors import OffrlError, OffrlWarning
from offrl.data.gym_spaces import choices_of, flat_box, values_of
from offrl.envs.pool import EnvPool, EnvSource, Outcome, View
from offrl.envs.recording import dataset_of
from offrl.runtime.interact.functions import checked_action, observation_of
from offrl.runtime.policy.actor import Actor, TimeStep
from offrl.runtime.policy.compatibility import GIVES_NO_GOAL, check_fit, check_goal
from offrl.runtime.policy.policy import Policy

# More environments share the cost of a policy's call, and are made only where each will play several episodes.
PARALLEL_ENVS, MAX_PARALLEL_ENVS, EPISODES_EACH = 32, 256, 8
EPISODE_STREAM, NOISE_STREAM = 0, 1

type AnyPolicy = Policy | Callable[..., Any] | str


class Step(NamedTuple):
    outcome: Outcome
    action: Any  # as the environment received it
    probability: float | None


class Returns(np.ndarray):
    """Each episode's return. `successes` says which episodes succeeded, or is None if the environment never said."""

    successes: np.ndarray | None  # a slice or a copy has none, since it may hold other episodes

    def __new__(cls, returns: np.ndarray, successes: np.ndarray | None) -> Self:
        self = returns.view(cls)
        self.successes = successes
        return self

    @property
    def success_rate(self) -> float | None:
        return None if self.successes is None else float(self.successes.mean())

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Arithmetic gives plain arrays and scalars."""
        return array if array is self else np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = np.asarray(self)
        return (Returns, (plain, self.successes)) if hasattr(self, "successes") else plain.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class Driver:
    """Steps a pool of environments with an actor, and keeps each worker's memory."""

    def __init__(self, pool: EnvPool, actor: Actor, seed: Sequence[int]):
        self.pool, self._codec = pool, actor.blueprint.codec
        self._space = pool.workers[0].env.action_space
        check_fit(pool.workers[0].env, self._codec.fields, self._codec.actions, self._codec.schema)
        check_goal(pool.workers[0].view.goal, self._codec)
        self._box = (
            self._space if self._codec.discrete or isinstance(self._space, spaces.Box) else flat_box(self._space)
        )
        self.memory, self.clock = actor.initial_memory(len(pool.workers)), 0
        self._noise_seed = np.random.SeedSequence(list(seed)).generate_state(1)[0]

    def step(self, actor: Actor, sample: bool, epsilon: float, with_probability: bool) -> list[Step]:
        """One step of every worker that is still running."""
        return take_steps(self.pool, *self.choose(actor, sample, epsilon, with_probability))

    def choose(self, actor: Actor, sample: bool, epsilon: float, with_probability: bool) -> tuple[list[Any], list[Any]]:
        """Each worker's action as its environment takes it, and that action's probability or None."""
        workers = self.pool.workers
        parts, masks = stack_views([worker.view for worker in workers], self._codec, self._space)
        rewards = np.array([worker.last_reward for worker in workers], np.float32)
        first = np.array([not worker.actions for worker in workers])
        timestep = TimeStep(parts, rewards, masks, first, self._goals() if self._codec.goal_parts else None)
        seed = np.array([self._noise_seed, self.clock], np.uint32)
        chosen, probabilities, self.memory = actor.step(self.memory, timestep, seed, sample, epsilon, with_probability)
        self.clock += 1
        actions, space = self._codec.host_labels(chosen) if self._codec.discrete else chosen, self._space
        if isinstance(self._box, spaces.Box):
            actions = actions.clip(self._box.low.ravel(), self._box.high.ravel())
        if space.shape is not None:  # the actions of a Dict or a Tuple stay flat rows
            actions = actions.reshape(-1, *space.shape).astype(space.dtype)
        return list(actions), [None] * len(workers) if probabilities is None else list(probabilities)

    def _goals(self) -> dict[str, np.ndarray]:
        each = [self._codec.host_goals(worker.view.goal, None, 1) for worker in self.pool.workers]
        return jax.tree.map(lambda *rows: np.concatenate(rows), *each)  # type: ignore[no-any-return]


def stack_views(views: Sequence[View], codec: Codec, space: spaces.Space) -> tuple[dict[str, np.ndarray], Any]:
    """Checked observations with a batch axis, and masks over the codec's actions if the environment gives any."""
    masks = None
    if isinstance(codec.actions, DiscreteActions) and isinstance(space, spaces.Discrete) and views[0].mask is not None:
        masks = np.array([view.mask for view in views])[:, np.array(codec.actions.labels, int) - space.start]
    if codec.schema and views[0].row:
        return codec.host_observations([view.row for view in views])[0], masks
    stacked = {f.name: np.array([view.parts[f.name] for view in views]).reshape(-1, *f.shape) for f in codec.fields}
    return codec.host_observations(stacked.get("", stacked))[0], masks


def evaluate(
    policy: AnyPolicy,
    env: EnvSource,
    episodes: int = 20,
    seed: int = 0,
    max_steps: int | None = None,
    video: str | os.PathLike[str] | None = None,
) -> Returns:
    """Each episode's undiscounted return, as an array that also has `successes` and `success_rate`.

    An episode succeeds if any step's `info` has a true `success` or `is_success`. Where none has either key, both
    attributes are None.

    Args:
        policy: a trained policy, "random", or a function from one observation to an action. One with a parameter
            `goal` is given the episode's.
        env: a factory, or a Gymnasium id that arguments and wrappers may follow: `ID {JSON} | WRAPPER {JSON}`.
        max_steps: cuts episodes; by default the environment's own limit, or 10,000 steps if it has none.
        video: a .gif or .mp4 file for the first episode.
    """
    returns = np.zeros(whole_number("episodes", episodes))
    successes, reported = np.zeros(len(returns), bool), False
    with _filming(env, video) as source, _playing(policy, source, episodes, seed, max_steps, False) as (_, steps):
        for outcome, _, _ in steps:
            returns[outcome.episode] += outcome.reward
            if outcome.success is not None:
                successes[outcome.episode] |= _succeeded(outcome.success)
                reported = True
    if not np.isfinite(returns).all():
        raise OffrlError("The environment gave a reward that is not a finite number; fix the environment.")
    return Returns(returns, successes if reported else None)


def _filming(env: EnvSource, video: str | os.PathLike[str] | None) -> contextlib.AbstractContextManager[EnvSource]:
    if video is None:
        return contextlib.nullcontext(env)
    from offrl.runtime.interact.video import filming

    return filming(env, video)


def _succeeded(report: Any) -> bool:
    # robomimic reports each stage of a task, and the whole under "task".
    flag = np.asarray(report.get("task") if isinstance(report, Mapping) else report)
    if flag.size != 1 or flag.dtype.kind not in "biuf" or flag.item() not in (0, 1):
        shown = " ".join(repr(report).split())
        raise OffrlError(f"The environment's info gives success as {shown:.60}; wrap it to give True or False.")
    return bool(flag.item())


def collect(
    policy: AnyPolicy,
    env: EnvSource,
    episodes: int = 100,
    seed: int = 0,
    max_steps: int | None = None,
    output: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Logs a policy, or "random", with its actions' probabilities. `output` is a new folder for a Minari copy.

    The policy may be a function from one observation to an action. Its log has no probabilities.
    """
    if output is not None:
        from offrl.data import minari_writer

        minari_writer.check_unused(output)
    with _playing(policy, env, whole_number("episodes", episodes), seed, max_steps, True) as (pool, steps):
        sample_env = pool.workers[0].env
        data = dataset_of(steps, sample_env, name="collected" if output is None else os.fspath(output))
    point_mass = (
        isinstance(policy, Policy) and policy.mode == "greedy" and len(getattr(data.action_space, "numbers", ())) > 0
    )
    if output is not None:
        minari_writer.write_minari(data, output, sample_env.spec, point_mass)
    return dataclasses.replace(data, propensities=None) if point_mass else data


@contextlib.contextmanager
def _playing(
    policy: AnyPolicy, env: EnvSource, episodes: int, seed: int, max_steps: int | None, with_probability: bool
) -> Any:
    """Yields a pool, and the steps of all its episodes, which are taken as they are asked for."""
    if not isinstance(policy, Policy) and not callable(policy) and not (isinstance(policy, str) and policy == "random"):
        shown = " ".join(repr(policy).split())
        raise OffrlError(
            f"Expected a policy, a function or 'random', not {shown:.80}; open a saved policy with offrl.load_policy."
        )
    seed = whole_number("seed", seed, least=0)
    limit = None if max_steps is None else whole_number("max_steps", max_steps)
    # A function gains nothing from a batch, and one that keeps a state would mix up episodes that ran side by side.
    width = min(episodes, PARALLEL_ENVS) if isinstance(policy, Policy | str) else 1
    if isinstance(policy, Policy):
        width = max(width, min(episodes // EPISODES_EACH, MAX_PARALLEL_ENVS))
    with contextlib.closing(EnvPool(env, width, [seed, EPISODE_STREAM], episodes, limit)) as pool:
        yield pool, _steps(policy, pool, [seed, NOISE_STREAM], with_probability)
    if pool.capped and max_steps is None:
        message = f"{pool.capped} episodes were cut after {pool.max_steps:,} steps; give the environment a time limit."
        warnings.warn(message, OffrlWarning, stacklevel=4)


def _steps(policy: AnyPolicy, pool: EnvPool, seed: list[int], with_probability: bool) -> Iterator[Step]:
    if isinstance(policy, Policy):
        driver = Driver(pool, policy.actor, seed)
        while pool.running:
            yield from driver.step(policy.actor, policy.mode == "sample", policy.epsilon, with_probability)
    elif callable(policy):
        yield from _function_steps(policy, pool)
    else:
        rng = np.random.default_rng(seed)
        while pool.running:
            drawn = [uniform_action(worker.env, worker.view, rng) for worker in pool.workers]
            yield from take_steps(pool, *zip(*drawn, strict=True))


def _function_steps(function: Callable[..., Any], pool: EnvPool) -> Iterator[Step]:
    (worker,) = pool.workers
    act = getattr(function, "act", function)  # `select` may hand back the user's own candidate, whose call takes rows
    space, first, takes_goal = worker.env.action_space, True, _takes_goal(act, worker.view)
    while worker.running:
        try:
            answer = act(observation_of(worker.view), **({"goal": worker.view.goal} if takes_goal else {}))
        except Exception as error:
            if not first or isinstance(error, OffrlError):
                raise
            raise OffrlError(
                f"The policy failed on its first observation with {' '.join(repr(error).split()):.120}; here it gets "
                "one observation, not a batch, so index it as observation[..., i]."
            ) from error
        first = False
        yield from take_steps(pool, [checked_action(answer, space, worker.view, "policy")], [None])


def _takes_goal(function: Callable[..., Any], view: View) -> bool:
    try:
        parameter = inspect.signature(function).parameters["goal"]
    except ValueError, KeyError:  # built-in functions have no signature
        return False
    if view.goal is None and parameter.default is parameter.empty:
        raise OffrlError(GIVES_NO_GOAL)
    return view.goal is not None


def take_steps(pool: EnvPool, actions: Sequence[Any], probabilities: Sequence[float | None]) -> list[Step]:
    return [Step(*step) for step in zip(pool.step(actions), actions, probabilities, strict=True) if step[0]]  # type: ignore[arg-type]


def uniform_action(env: gymnasium.Env, view: View, rng: np.random.Generator) -> tuple[Any, float | None]:
    space = env.action_space
    if isinstance(space, spaces.Discrete):
        allowed = np.array(values_of(space))
        allowed = allowed[view.mask] if view.mask is not None and view.mask.any() else allowed
        return allowed[rng.integers(len(allowed))], 1 / len(allowed)
    if isinstance(space, spaces.Box) and space.is_bounded():
        volume = np.prod(space.high - space.low, dtype=np.float64)
        return rng.uniform(space.low, space.high, space.shape).astype(space.dtype), float(1 / volume)
    if not (box := flat_box(space)).is_bounded():
        raise OffrlError(f"Uniformly random actions need bounds, unlike {space}.")
    # A choice is drawn as a number below its last label plus one, and rounded down.
    chosen = np.isin(np.arange(box.low.size), list(choices_of(space)))
    drawn = np.where(chosen, np.floor(drawn := rng.uniform(box.low, box.high + chosen)), drawn)
    action = drawn.astype(np.float32) if space.shape is None else drawn.reshape(space.shape).astype(space.dtype)
    return action, float(1 / np.prod(box.high + chosen - box.low, dtype=np.float64))
