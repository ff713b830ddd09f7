"""One compiled step from raw observations to raw actions: codec, frame stack, algorithm and acting mode."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from offrl.algos.interface import Algorithm, Inputs
from offrl.data.batch import WithGoal
from offrl.data.codec import NEEDS_GOAL, Codec
from offrl.data.errors import OffrlError
from offrl.runtime.policy.blueprint import Blueprint


class TimeStep(NamedTuple):
    """Raw inputs with a batch axis."""

    parts: dict[str, Any]
    last_rewards: Any  # None stands for zeros, and is quicker to pass
    masks: Any
    first: Any  # True in the rows that start an episode; None if all do
    goals: Any = None  # as `Codec.host_goals` gives them

    @property
    def rows(self) -> int:
        return len(next(iter(self.parts.values())))


class Memory(NamedTuple):
    frames: dict[str, Any]  # the observations before this one; empty without a frame stack
    carry: Any


class Actor:
    """Acting parameters on the device. Actors of the same shape share their compiled functions."""

    def __init__(self, blueprint: Blueprint, params: Any, critics: Mapping[str, Any] | None = None):
        self.blueprint, self.params = blueprint, params
        self.critics = critics or {}  # from `value_params`; they stay on the host until they are asked
        # Flattened once, because walking the modules would cost more than the step itself.
        leaves, self._structure = jax.tree.flatten((params, blueprint.config, blueprint.codec))
        self._leaves = jax.device_put(leaves)
        self._functions: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def initial_memory(self, batch_size: int) -> Memory:
        codec, history = self.blueprint.codec, self.blueprint.codec.frame_stack - 1
        frames: dict[str, Any] = {
            f.name: np.zeros((batch_size, history, *f.shape), f.dtype) for f in codec.fields if history
        }
        return Memory(frames, self.blueprint.algorithm.init_carry(self.params, batch_size, self.blueprint.config))

    def step(
        self, memory: Memory, timestep: TimeStep, seed: np.ndarray, sample: bool, epsilon: float, with_probability: bool
    ) -> tuple[np.ndarray, np.ndarray | None, Memory]:
        """Actions as indices or flat rows, their probabilities if asked for and known, and the next memory."""
        step = self._compiled(_step, sample, epsilon > 0, with_probability)
        actions, log_probs, memory = step(
            self._leaves, memory, timestep, seed, np.float32(epsilon) if epsilon else None
        )
        return (
            np.asarray(actions).copy(),
            None if log_probs is None else np.exp(np.asarray(log_probs, np.float64)),
            memory,
        )

    def log_prob(self, memory: Memory, timestep: TimeStep, actions: np.ndarray) -> np.ndarray:
        return np.array(self._compiled(_log_prob)(self._leaves, memory, timestep, actions))

    def log_probs(self, memory: Memory, timestep: TimeStep) -> np.ndarray:
        """`log_prob` of every discrete action."""
        return np.array(self._compiled(_log_probs)(self._leaves, memory, timestep))

    def run(self, function: Callable[..., Any], memory: Memory, timestep: TimeStep, *arguments: Any) -> Any:
        """`function(context, *arguments)`, compiled."""
        return self._compiled(function)(self._leaves, memory, timestep, *arguments)

    def _compiled(self, *variant: Any) -> Callable[..., Any]:
        if variant not in self._functions:
            self._functions[variant] = _compile(self.blueprint.algorithm, self._structure, *variant)
        return self._functions[variant]


def actor_factory(blueprint: Blueprint, settings: list[dict[str, Any]]) -> Callable[[list[Any]], list[Actor]]:
    """From the members' states to their actors, which act in float32 whatever precision trained them."""
    exact, shapes = blueprint.for_acting()
    structure, blueprints = jax.tree.structure(shapes), [exact.with_settings(swept) for swept in settings]

    def actors(states: list[Any]) -> list[Actor]:
        if blueprint.algorithm.solve:
            return list(map(Actor, blueprints, states, strict=True))
        leaves = [jax.tree.leaves(blueprint.kept_by_policy(state)) for state in states]
        return [Actor(each, *jax.tree.unflatten(structure, own)) for each, own in zip(blueprints, leaves, strict=True)]

    return actors


def traced_step(
    algorithm: Algorithm,
    acting: tuple[Any, Any, Codec],
    memory: Memory,
    timestep: TimeStep,
    seed: Array,
    epsilon: Any,
    sample: bool = True,
) -> tuple[Array, Array | None, Memory]:
    """`Actor.step`, with log-probabilities, inside another program. `acting` is (params, config, codec)."""
    leaves, structure = jax.tree.flatten(acting)
    return _compile(algorithm, structure, _step, sample, epsilon is not None, True)(
        leaves, memory, timestep, seed, epsilon
    )


def traced_log_probs(algorithm: Algorithm, acting: tuple[Any, Any, Codec], memory: Memory, timestep: TimeStep) -> Array:
    leaves, structure = jax.tree.flatten(acting)
    return _compile(algorithm, structure, _log_probs)(leaves, memory, timestep)


class Context(NamedTuple):
    algorithm: Algorithm
    params: Any
    config: Any
    codec: Codec
    memory: Memory  # with this observation's frames, and reset where an episode starts
    inputs: Inputs


@functools.lru_cache(maxsize=64)
def _compile(algorithm: Algorithm, structure: Any, function: Callable[..., Any], *switches: bool) -> Callable[..., Any]:
    def compiled(leaves: list[Array], memory: Memory, timestep: TimeStep, *arguments: Any) -> Any:
        params, config, codec = jax.tree.unflatten(structure, leaves)
        first = jnp.ones(timestep.rows, bool) if timestep.first is None else timestep.first

        def restart(fresh: Array, kept: Array) -> Array:
            return jnp.where(first.reshape(-1, *[1] * (kept.ndim - 1)), fresh, kept)

        frames = {name: part[:, None] for name, part in timestep.parts.items()}
        for name, earlier in memory.frames.items():
            frames[name] = jnp.concatenate([restart(frames[name], earlier), frames[name]], 1)
        carry = jax.tree.map(restart, algorithm.init_carry(params, timestep.rows, config), memory.carry)
        memory = Memory({name: frames[name][:, 1:] for name in memory.frames}, carry)
        last_rewards = jnp.where(
            first, 0, codec.encode_rewards(0 if timestep.last_rewards is None else timestep.last_rewards)
        )
        observations = codec.encode_observations(frames)
        if codec.goal_parts:
            if timestep.goals is None:
                raise OffrlError(NEEDS_GOAL)
            observations = WithGoal(observations, codec.encode_goals(timestep.goals))
        inputs = Inputs(observations, last_rewards, codec.masks(timestep.parts, timestep.masks))
        # Accelerators would otherwise round the products' operands. A CPU does not, and asking would slow it fivefold.
        platform = getattr(jax.config.values["jax_default_device"], "platform", jax.default_backend())
        with contextlib.nullcontext() if platform == "cpu" else jax.default_matmul_precision("float32"):
            return function(Context(algorithm, params, config, codec, memory, inputs), *arguments, *switches)

    return jax.jit(compiled)


def _step(
    context: Context, seed: Array, epsilon: Array, sample: bool, explore: bool, with_probability: bool
) -> tuple[Array, Array | None, Memory]:
    algorithm, params, config, codec, memory, inputs = context
    act_key, coin_key, uniform_key = jax.random.split(jax.random.wrap_key_data(seed, impl="threefry2x32"), 3)
    chosen, carry = algorithm.act(params, memory.carry, inputs.replace(sample=sample), act_key, config)
    actions = chosen = chosen if codec.discrete else chosen.clip(-1, 1)
    if explore:
        uniform, uniform_log_probs = _uniform(uniform_key, chosen, inputs.action_masks, codec)
        coins = jax.random.uniform(coin_key, chosen.shape[:1] + (1,) * (chosen.ndim - 1))
        actions = jnp.where(coins < epsilon, uniform, chosen)

    log_probs = None
    if with_probability and not sample:
        log_probs = jnp.log((actions == chosen).reshape(len(actions), -1).all(-1).astype(jnp.float32))
    elif with_probability and algorithm.log_prob is not None:
        log_probs = algorithm.log_prob(params, memory.carry, inputs, actions, config)
        log_probs = None if log_probs is None else codec.decode_log_density(log_probs, actions)
    if explore and log_probs is not None:
        log_probs = jnp.logaddexp(jnp.log1p(-epsilon) + log_probs, jnp.log(epsilon) + uniform_log_probs)
    return codec.decode_actions(actions), log_probs, Memory(memory.frames, carry)


def _uniform(key: Array, like: Array, masks: Array | None, codec: Codec) -> tuple[Array, Array]:
    if codec.discrete:
        allowed = jnp.ones((len(like), codec.actions.size), bool) if masks is None else masks
        return jax.random.categorical(key, jnp.where(allowed, 0, -jnp.inf)), -jnp.log(allowed.sum(-1))
    actions = jax.random.uniform(key, like.shape, minval=-1)
    return actions, codec.decode_log_density(jnp.float32(-like.shape[-1] * np.log(2)), actions)


def _log_prob(context: Context, raw_actions: Array) -> Array:
    algorithm, params, config, codec, memory, inputs = context
    assert algorithm.log_prob is not None
    actions = codec.encode_actions(raw_actions)
    if (log_probs := algorithm.log_prob(params, memory.carry, inputs, actions, config)) is None:
        raise OffrlError(f"With these settings {algorithm.name} has no density over actions; see its docstring.")
    return codec.decode_log_density(log_probs, actions)


def _log_probs(context: Context) -> Array:
    actions, rows = jnp.arange(context.codec.actions.size), len(jax.tree.leaves(context.inputs.observations)[0])
    return jax.vmap(lambda action: _log_prob(context, jnp.full(rows, action)), 0, 1)(actions)
