"""The compiled round: any JAX rollouts and `refresh`, then a block of sampled updates, for every member."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from offrl.algos.interface import Algorithm, Metrics
from offrl.data import Spec, buffer
from offrl.data.sampling import FRESH, LOG, NEW, Sampling, sample
from offrl.data.table import Table
from offrl.runtime.compiling import jit_quickly
from offrl.runtime.layout import EACH, SHARED, Layout
from offrl.runtime.simulation import Simulation

INIT_STREAM, SAMPLE_STREAM, UPDATE_STREAM, REFRESH_STREAM, PREPARE_STREAM, PROBE_STREAM = range(6)
START_STREAM, ROLLOUT_STREAM = 6, 7
RUNNING = -1
# Batches are gathered this far ahead: within a CPU's cache, and a whole round of them on an accelerator.
GATHER_BYTES = {"cpu": 2**21}
ACCELERATOR_GATHER_BYTES = 2**28


class Slots(NamedTuple):
    """All that changes in a round, stacked over members."""

    states: Any
    buffers: dict[str, Table]
    stopped_at: Any  # RUNNING, or the step of the state that was kept
    lanes: Any = ()  # the open episodes of a `Simulation`


class Shared(NamedTuple):
    log: Table
    prepared: dict[str, Any]
    new_log: Table | None = None

    def sources(self, buffers: dict[str, Table]) -> dict[str, Table]:
        return {LOG: self.log, **({} if self.new_log is None else {NEW: self.new_log}), **buffers}


def key_for(seed: Any, stream: int, step: Any = 0) -> Array:
    """Every random number derives from these three, so nothing else can change what is learned."""
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), step)


def at_step(state: Any, step: Any) -> Any:
    """The state with its `step` field, if it has one, set to this."""
    if not hasattr(state, "step"):
        return state
    return (state._replace if isinstance(state, tuple) else state.replace)(step=step)  # type: ignore[attr-defined]


def refresh_member(
    algorithm: Algorithm, shared: Shared, step: Any, state: Any, buffers: dict[str, Table], config: Any, seed: Any
) -> tuple[Any, Any]:
    assert algorithm.refresh is not None
    key = key_for(seed, REFRESH_STREAM, step)
    return algorithm.refresh(state, shared.sources(buffers), shared.prepared, key, config)


@functools.lru_cache(maxsize=16)
def compile_init(algorithm: Algorithm, spec: Spec) -> Callable[..., Any]:
    """Returns init(seed, config)."""
    return jit_quickly(lambda seed, config: algorithm.init(key_for(seed, INIT_STREAM), spec, config))


@functools.lru_cache(maxsize=16)
def compile_round(
    algorithm: Algorithm,
    sampling: Sampling,
    batch_size: int,
    updates: int,
    layout: Layout,
    simulation: Simulation | None = None,
) -> Callable[..., tuple[Slots, Metrics]]:
    """Returns round(slots, configs, seeds, shared, step)."""

    def block(shared: Shared, first: Array, state: Any, buffers: dict[str, Table], config: Any, seed: Array) -> Any:
        def gather(step: Array) -> Any:
            batch = sample(shared.sources(buffers), sampling, batch_size, key_for(seed, SAMPLE_STREAM, step), config)
            return batch, key_for(seed, UPDATE_STREAM, step)

        def update(state: Any, inputs: Any) -> tuple[Any, Metrics]:
            step, (batch, key) = inputs
            # The shared counter is not vmapped, so a `cond` on it runs one branch.
            return algorithm.update(at_step(state, step), layout.split(batch), key, config)

        def chunk(state: Any, steps: Array) -> tuple[Any, Metrics]:
            return jax.lax.scan(update, state, (steps, jax.vmap(gather)(steps)))

        ahead = _gather_ahead(jax.eval_shape(lambda step: gather(step)[0], first), updates, layout)
        state, metrics = jax.lax.scan(chunk, state, (first + jnp.arange(updates, dtype=first.dtype)).reshape(-1, ahead))
        return state, {name: jnp.mean(values, dtype=jnp.float32) for name, values in metrics.items()}

    def run(slots: Slots, configs: Any, seeds: Array, shared: Shared, step: Array) -> tuple[Slots, Metrics]:
        if simulation is not None:
            slots = _simulate(simulation, sampling.unit, layout, slots, configs, seeds, step)
        alive, states, buffers = slots.stopped_at == RUNNING, slots.states, dict(slots.buffers)
        if algorithm.refresh is not None:
            refresh = functools.partial(refresh_member, algorithm, shared, step)
            states, segments = layout.over_slots(refresh, alive, states, buffers, configs, seeds)
            for name, segment in segments.items():
                buffers[name] = jax.vmap(functools.partial(buffer.add, unit=sampling.unit))(buffers[name], segment)

        def advance(before: Any, alive: Array, *member: Any) -> tuple[Any, Metrics, Array]:
            state, metrics = block(shared, step, *member)
            good = alive & _is_finite(state, metrics)
            return jax.lax.cond(good, lambda: state, lambda: before), metrics, good

        states, metrics, good = layout.over_slots(advance, alive, slots.states, alive, states, buffers, configs, seeds)
        return Slots(states, buffers, jnp.where(alive & ~good, step, slots.stopped_at), slots.lanes), metrics

    return layout.compile(run, EACH, EACH, EACH, SHARED, SHARED)


@functools.lru_cache(maxsize=16)
def compile_store(unit: str, layout: Layout) -> Callable[..., Slots]:
    """Returns store(slots, segments, positions), which adds the collector's steps to each member's buffer."""
    return layout.compile(functools.partial(_store, unit), EACH, EACH, EACH)


def _store(unit: str, slots: Slots, segments: Any, positions: Array) -> Slots:
    fresh = jax.vmap(buffer.add, (0, 0, None, 0))(slots.buffers[FRESH], segments, unit, positions)
    return slots._replace(buffers=slots.buffers | {FRESH: fresh})


def _simulate(
    simulation: Simulation, unit: str, layout: Layout, slots: Slots, configs: Any, seeds: Array, step: Array
) -> Slots:
    """Adds one segment to each member's fresh experience, and before the first update the random ones too."""
    collection = simulation.collection
    warmups = jnp.where(step == 0, collection.warmup_rounds, 0)
    scheduled = jnp.interp(step, jnp.array([0, collection.epsilon_updates]), jnp.array(collection.epsilon))

    def segment(number: Array, slots: Slots) -> Slots:
        def gather(lanes: Any, state: Any, config: Any, codec: Any, seed: Array) -> Any:
            key = jax.random.fold_in(key_for(seed, ROLLOUT_STREAM, step), number)
            return simulation.gather(state, config, codec, lanes, key, jnp.where(number < warmups, 1, scheduled))

        # Stopped members play on, as on the host, so that their replays hold only real steps.
        everyone, codecs = jnp.ones(len(seeds), bool), slots.buffers[FRESH].codec
        lanes, *gathered = layout.over_slots(gather, everyone, slots.lanes, slots.states, configs, codecs, seeds)
        return _store(unit, slots._replace(lanes=lanes), *gathered)

    return jax.lax.fori_loop(0, warmups + 1, segment, slots)


def _gather_ahead(batch: Any, updates: int, layout: Layout) -> int:
    size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(batch))
    size *= layout.per_device if layout.vectorised else 1
    most = max(1, GATHER_BYTES.get(layout.platform, ACCELERATOR_GATHER_BYTES) // size)
    return max(count for count in range(1, min(most, updates) + 1) if updates % count == 0)


def _is_finite(state: Any, metrics: Metrics) -> Array:
    """A state may hold an infinity on purpose, such as the best loss so far, but never a NaN."""
    floats = [leaf for leaf in jax.tree.leaves(state) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    checks = [jnp.isfinite(value) for name, value in metrics.items() if "loss" in name]
    checks += [~jnp.isnan(leaf) for leaf in floats]
    # One reduction, since compiling one for each array would take a quarter of the start-up.
    return jnp.concatenate([jnp.ones(1, bool), *map(jnp.ravel, checks)]).all()
