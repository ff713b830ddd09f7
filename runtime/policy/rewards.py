"""A reward that imitation has learned, in the user's units of observations and actions."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np
from jax import Array

from offrl.data import Dataset
from offrl.data.batch import Observations
from offrl.data.errors import OffrlError
from offrl.data.gym_spaces import observation_parts
from offrl.data.table import Table
from offrl.envs.pool import EnvSource, make_env
from offrl.runtime.devices import trees
from offrl.runtime.devices.compiling import in_chunks
from offrl.runtime.policy.blueprint import Blueprint
from offrl.runtime.policy.compatibility import as_seen_by, check_env
from offrl.runtime.storage import policy_file

KIND = "reward"
REQUIRED = {"arrays", "algorithm", "builtin", "config", "spec", "codec"}


class Reward:
    """`reward(observation, action)` rewards one step or a batch of them. It is 0 after a terminal."""

    def __init__(self, blueprint: Blueprint, arrays: dict[str, np.ndarray]):
        self._blueprint, self._arrays, self._codec = blueprint.for_acting()[0], arrays, blueprint.codec
        algorithm, config = self._blueprint.algorithm, self._blueprint.config
        if algorithm.reward is None or algorithm.reward_params is None:
            raise OffrlError(f"{algorithm.name} learns no reward; train maxent_irl, airl or gail.")
        shapes = None if algorithm.solve else jax.eval_shape(algorithm.reward_params, self._blueprint.state_shapes())
        params, reward = trees.from_arrays(shapes, arrays), algorithm.reward

        def of_encoded(observations: Observations, actions: Array) -> Array:
            with jax.default_matmul_precision("float32"):
                return reward(params, observations, actions, config)

        self._of_rows = jax.jit(lambda log, rows: of_encoded(*log.read(rows)[:2]))
        self._of_frames = jax.jit(
            lambda frames, actions: of_encoded(
                self._codec.encode_observations(frames), self._codec.encode_actions(actions)
            )
        )

    def __repr__(self) -> str:
        return f"Reward({self._blueprint.algorithm.name})"

    def __call__(self, observation: Any, action: Any) -> Any:
        if self._codec.frame_stack > 1:
            raise OffrlError("This reward reads a stack of frames; use relabel or wrap, which keep the earlier ones.")
        parts, batched = self._codec.host_observations(observation)
        rewards = self._reward_of({name: part[:, None] for name, part in parts.items()}, action)
        return rewards if batched else float(rewards[0])

    def relabel(self, data: Dataset) -> Dataset:
        """The log with these rewards in place of its own, if it had any."""
        log, rows = jax.device_put(Table.from_dataset(as_seen_by(self._codec, data), self._codec)), np.arange(len(data))
        rewards = in_chunks(functools.partial(self._of_rows, log), rows, data.store.parts, data.action_space)
        return dataclasses.replace(data, rewards=rewards, name=f"{data.name}, relabelled", reference_scores=None)

    def wrap(self, env: EnvSource) -> Callable[[], gymnasium.Env]:
        """A factory of environments that pay this reward. Their own is in `info["env_reward"]`."""
        check_env(env, self._codec)
        return lambda: _Paid(make_env(env), self._codec.frame_stack, self._of_history)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder of JSON and arrays, which `offrl.load_reward` opens."""
        policy_file.write(path, self._blueprint.to_json(), self._arrays, KIND)

    def _of_history(self, history: list[dict[str, np.ndarray]], action: Any) -> float:
        frames: dict[str, Any] = {
            field.name: np.array([[parts[field.name].reshape(field.shape) for parts in history]], field.dtype)
            for field in self._codec.fields
        }
        return float(self._reward_of(frames, action)[0])

    def _reward_of(self, frames: dict[str, np.ndarray], action: Any) -> np.ndarray:
        rows, space, actions = len(next(iter(frames.values()))), self._codec.actions, np.ravel(action)
        if actions.size != rows * (1 if self._codec.discrete else space.size):
            raise OffrlError(f"The action has shape {np.shape(action)}; give one ({space}) for each observation.")
        actions = self._codec.host_actions(actions if self._codec.discrete else actions.reshape(rows, -1))
        return np.array(self._of_frames(frames, actions))


class _Paid(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, frames: int, reward_of: Callable[[list[dict[str, np.ndarray]], Any], float]):
        super().__init__(env)
        self._frames, self._reward_of = frames, reward_of
        self._history: collections.deque[dict[str, np.ndarray]] = collections.deque(maxlen=frames)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        self._remember(observation, self._frames)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = self._reward_of(list(self._history), action)
        observation, own, terminal, timeout, info = self.env.step(action)
        self._remember(observation, 1)
        return observation, reward, terminal, timeout, info | {"env_reward": own}

    def _remember(self, observation: Any, times: int) -> None:
        self._history += [{name: np.array(part) for name, part in observation_parts(observation).items()}] * times


def rewards_of(blueprint: Blueprint, settings: list[dict[str, Any]], states: list[Any]) -> list[Reward]:
    params = blueprint.algorithm.reward_params or (lambda state: ())
    return [
        Reward(blueprint.with_settings(swept), trees.to_arrays(params(state)))
        for swept, state in zip(settings, states, strict=True)
    ]


def load_reward(path: str | os.PathLike[str], algo: Any = None) -> Reward:
    """Opens a saved reward. It imports nothing that the file names; `algo` is the module of a user's algorithm."""
    description, arrays = policy_file.read(path, KIND, REQUIRED)
    return Reward(Blueprint.from_json(description, algo), arrays)
