"""The collector for JAX environments: pure functions, so that rollouts compile into the round."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from offrl.algos.interface import Algorithm
from offrl.data import Batch
from offrl.data.actions import DiscreteActions
from offrl.data.codec import Codec
from offrl.data.sampling import Collection
from offrl.envs.jax_env import JaxEnv
from offrl.envs.jax_libraries import jax_task
from offrl.envs.pool import MAX_EPISODE_STEPS, EnvSource
from offrl.runtime import actor
from offrl.runtime.collector import PROBABILITY


class Lanes(NamedTuple):
    """One member's open episodes."""

    states: Any
    observations: Array
    positions: Array
    last_rewards: Array
    memory: actor.Memory


@dataclasses.dataclass(frozen=True)
class Simulation:
    env: JaxEnv
    algorithm: Algorithm
    collection: Collection

    @classmethod
    def of(cls, env: EnvSource | None, algorithm: Algorithm, collection: Collection) -> Simulation | None:
        """None where the environment has to be stepped on the host."""
        if isinstance(env, str):
            env = jax_task(env)
        return cls(env, algorithm, collection) if collection.compiled and isinstance(env, JaxEnv) else None

    def start(self, key: Array, memory: actor.Memory) -> Lanes:
        count = self.collection.envs
        return Lanes(*self._reset(key), jnp.zeros(count, jnp.int32), jnp.zeros(count), memory)

    def gather(
        self, state: Any, config: Any, codec: Codec, lanes: Lanes, key: Array, epsilon: Array
    ) -> tuple[Lanes, Batch, Array]:
        """The lanes afterwards, a raw segment of shape (time, envs), and its positions in their episodes."""
        acting, count = (self.algorithm.acting_params(state), config, codec), self.collection.envs
        (field,) = codec.fields

        def parts(observations: Array) -> dict[str, Array]:
            return {field.name: observations.astype(field.dtype).reshape(count, *field.shape)}

        def step(lanes: Lanes, key: Array) -> tuple[Lanes, tuple[Batch, Array]]:
            act_key, step_key, reset_key = jax.random.split(key, 3)
            seen = actor.Seen(parts(lanes.observations), lanes.last_rewards, None, lanes.positions == 0)
            seed = jax.random.bits(act_key, (2,), jnp.uint32)
            actions, log_probs, memory = actor.traced_step(self.algorithm, acting, lanes.memory, seen, seed, epsilon)
            states, observations, rewards, terminals, timeouts = jax.vmap(self.env.step)(
                jax.random.split(step_key, count), lanes.states, self._for_env(actions, codec)
            )
            rewards, terminals = rewards.astype(jnp.float32).reshape(count), terminals.astype(bool).reshape(count)
            ends = terminals | timeouts.astype(bool).reshape(count) | (lanes.positions + 1 >= MAX_EPISODE_STEPS)
            observations = jax.vmap(self.env.in_space)(observations)
            states, following = jax.tree.map(
                lambda fresh, kept: jax.vmap(jnp.where)(ends, fresh, kept).astype(fresh.dtype),
                self._reset(reset_key),
                (states, observations),
            )
            extras = {PROBABILITY: jnp.zeros(count) if log_probs is None else jnp.exp(log_probs)}
            segment = Batch(seen.parts, actions, rewards, parts(observations), terminals, extras=extras)
            positions = jnp.where(ends, 0, lanes.positions + 1)
            return Lanes(states, following, positions, rewards, memory), (segment, lanes.positions)

        gathered: tuple[Batch, Array]
        lanes, gathered = jax.lax.scan(step, lanes, jax.random.split(key, self.collection.steps))
        return lanes, *gathered

    def _reset(self, key: Array) -> tuple[Any, Array]:
        states, observations = jax.vmap(self.env.reset)(jax.random.split(key, self.collection.envs))
        return states, jax.vmap(self.env.in_space)(observations)

    def _for_env(self, actions: Array, codec: Codec) -> Array:
        space: Any = self.env.action_space
        if isinstance(codec.actions, DiscreteActions):
            return jnp.array(codec.actions.labels)[actions]
        return actions.reshape(-1, *space.shape).clip(space.low, space.high)
