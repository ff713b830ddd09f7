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
from offrl.data.sampling import FRESH, Collection, Sampling
from offrl.envs.jax_env import JaxEnv
from offrl.envs.jax_libraries import jax_task
from offrl.envs.pool import MAX_EPISODE_STEPS, EnvSource
from offrl.runtime.devices.layout import Layout
from offrl.runtime.interact.collector import PROBABILITY, store
from offrl.runtime.loop.rounds import ROLLOUT_STREAM, Carry, key_for
from offrl.runtime.policy import actor


class EnvStates(NamedTuple):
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
    unit: str  # that the buffer is sampled in

    @classmethod
    def of(cls, env: EnvSource | None, algorithm: Algorithm, sampling: Sampling) -> Simulation | None:
        """None where the environment has to be stepped on the host."""
        if isinstance(env, str):
            env = jax_task(env)
        if not (sampling.collection.compiled and isinstance(env, JaxEnv)):
            return None
        return cls(env, algorithm, sampling.collection, sampling.unit)

    def start(self, key: Array, memory: actor.Memory) -> EnvStates:
        count = self.collection.envs
        return EnvStates(*self._reset(key), jnp.zeros(count, jnp.int32), jnp.zeros(count), memory)

    def collect(self, layout: Layout, carry: Carry, configs: Any, seeds: Array, step: Array) -> Carry:
        """Adds a segment to each member's buffer, and before the first update the random ones too."""
        warmups = jnp.where(step == 0, self.collection.warmup_rounds, 0)
        epsilon = jnp.interp(step, jnp.array([0, self.collection.epsilon_updates]), jnp.array(self.collection.epsilon))

        def segment(number: Array, carry: Carry) -> Carry:
            def gather(envs: EnvStates, state: Any, config: Any, codec: Codec, seed: Array) -> Any:
                key = jax.random.fold_in(key_for(seed, ROLLOUT_STREAM, step), number)
                return self.gather(state, config, codec, envs, key, jnp.where(number < warmups, 1, epsilon))

            # Stopped members play on, as on the host, so that their replays hold only real steps.
            members = carry.env_states, carry.states, configs, carry.buffers[FRESH].codec, seeds
            envs, *gathered = layout.over_members(gather, jnp.ones(len(seeds), bool), *members)
            return store(self.unit, carry._replace(env_states=envs), *gathered)

        return jax.lax.fori_loop(0, warmups + 1, segment, carry)

    def gather(
        self, state: Any, config: Any, codec: Codec, envs: EnvStates, key: Array, epsilon: Array
    ) -> tuple[EnvStates, Batch, Array]:
        """The environments afterwards, a raw segment of shape (time, envs), and its positions in their episodes."""
        acting, count = (self.algorithm.acting_params(state), config, codec), self.collection.envs
        (field,) = codec.fields

        def parts(observations: Array) -> dict[str, Array]:
            return {field.name: observations.astype(field.dtype).reshape(count, *field.shape)}

        def step(envs: EnvStates, key: Array) -> tuple[EnvStates, tuple[Batch, Array]]:
            act_key, step_key, reset_key = jax.random.split(key, 3)
            timestep = actor.TimeStep(parts(envs.observations), envs.last_rewards, None, envs.positions == 0)
            seed = jax.random.bits(act_key, (2,), jnp.uint32)
            actions, log_probs, memory = actor.traced_step(self.algorithm, acting, envs.memory, timestep, seed, epsilon)
            states, observations, rewards, terminals, timeouts = jax.vmap(self.env.step)(
                jax.random.split(step_key, count), envs.states, self._for_env(actions, codec)
            )
            rewards, terminals = rewards.astype(jnp.float32).reshape(count), terminals.astype(bool).reshape(count)
            ends = terminals | timeouts.astype(bool).reshape(count) | (envs.positions + 1 >= MAX_EPISODE_STEPS)
            observations = jax.vmap(self.env.in_space)(observations)
            states, following = jax.tree.map(
                lambda fresh, kept: jax.vmap(jnp.where)(ends, fresh, kept).astype(fresh.dtype),
                self._reset(reset_key),
                (states, observations),
            )
            extras = {PROBABILITY: jnp.zeros(count) if log_probs is None else jnp.exp(log_probs)}
            segment = Batch(timestep.parts, actions, rewards, parts(observations), terminals, extras=extras)
            positions = jnp.where(ends, 0, envs.positions + 1)
            return EnvStates(states, following, positions, rewards, memory), (segment, envs.positions)

        gathered: tuple[Batch, Array]
        envs, gathered = jax.lax.scan(step, envs, jax.random.split(key, self.collection.steps))
        return envs, *gathered

    def _reset(self, key: Array) -> tuple[Any, Array]:
        states, observations = jax.vmap(self.env.reset)(jax.random.split(key, self.collection.envs))
        return states, jax.vmap(self.env.in_space)(observations)

    def _for_env(self, actions: Array, codec: Codec) -> Array:
        space: Any = self.env.action_space
        if isinstance(codec.actions, DiscreteActions):
            return jnp.array(codec.actions.labels)[actions]
        return actions.reshape(-1, *space.shape).clip(space.low, space.high)
