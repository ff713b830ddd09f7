"""The members' replay buffers, and the environments that fill them in a run that acts as it learns."""

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from offrl.data import Batch
from offrl.data.buffer import empty_buffer
from offrl.data.errors import OffrlError
from offrl.data.sampling import FRESH, LOG, NEW
from offrl.data.table import Table
from offrl.runtime.devices import hosts, trees
from offrl.runtime.interact.collector import Collector, compile_store
from offrl.runtime.interact.simulation import Simulation
from offrl.runtime.loop import rounds
from offrl.runtime.loop.population import Population
from offrl.runtime.policy.actor import Actor
from offrl.runtime.storage import workdir
from offrl.runtime.training.job import Job


class Experience:
    """A `simulation` for a JAX environment, or else `collectors` on the host. An offline run has neither."""

    def __init__(
        self, job: Job, states: list[Any], config: Any, actors_of: Callable[..., list[Actor]], folder: Path | None
    ):
        self._sampling, collection = job.sampling, job.sampling.collection
        self.collectors: list[Collector] = []
        self.simulation: Simulation | None = None
        self.env_states: list[Any] | None = None  # each member's first, in a simulation
        self.example: Batch | None = None  # the shapes of a round's fresh experience
        if not job.sampling.uses(FRESH):
            return
        assert job.env is not None
        members = list(zip(actors_of(states), job.members, strict=True))
        if simulation := Simulation.of(job.env, job.blueprint.algorithm, job.sampling):
            self.simulation, start = simulation, jax.jit(simulation.start)
            self.env_states = [
                start(rounds.key_for(member.seed, rounds.START_STREAM), actor.initial_memory(collection.envs))
                for actor, member in members
            ]
            inputs = states[0], config, job.blueprint.codec, self.env_states[0], jax.random.key(0), np.float32(0)
            self.example = jax.eval_shape(simulation.gather, *inputs)[1]
            return
        if hosts.several():
            raise OffrlError("Several processes cannot share a Gymnasium environment; use one, or a JaxEnv.")
        for index, (actor, member) in enumerate(members):
            journal = folder and folder / workdir.LABELS / f"{index}.jsonl"
            self.collectors.append(Collector(job.env, collection, actor, member.seed, job.expert, journal))
        self.example = self.collectors[0].example()

    def collect(self, population: Population, actors: list[Actor]) -> None:
        """Adds a segment to each member's buffer, and before the first update the random ones too."""
        store = compile_store(self._sampling.unit, population.layout)
        warmups = 0 if population.step else self._sampling.collection.warmup_rounds
        for step in [None] * warmups + [population.step]:
            gathered = [collector.gather(actor, step) for collector, actor in zip(self.collectors, actors, strict=True)]
            population.carry = store(population.carry, *population.layout.place(gathered))

    def snapshot(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        return trees.to_arrays(self._memories()), {"traces": [collector.trace() for collector in self.collectors]}

    def restore(self, arrays: Mapping[str, np.ndarray], record: Mapping[str, Any]) -> None:
        memories = trees.from_arrays(self._memories(), arrays)["memories"]
        for collector, trace, memory in zip(self.collectors, record["traces"], memories, strict=True):
            collector.replay(trace, memory)

    def close(self) -> None:
        for collector in self.collectors:
            collector.close()

    def _memories(self) -> dict[str, Any]:
        return {"memories": [collector.memory for collector in self.collectors]}


def empty_buffers(job: Job, data: rounds.DeviceData, state: Any, config: Any, fresh: Batch | None) -> dict[str, Table]:
    """One for each source that is not a log, no larger than the run can fill."""
    capacities = {source.name: source.capacity for source in job.sampling.sources if source.name not in (LOG, NEW)}
    count, buffers = math.ceil(job.steps / job.sampling.round_updates), {}

    def allocate(name: str, segment: Any, segments: int, codec: Any = None) -> None:
        needed = math.prod(segment.rewards.shape) * segments
        buffers[name] = empty_buffer(segment, min(capacities.pop(name), needed), codec)

    if fresh is not None:
        allocate(FRESH, fresh, count + job.sampling.collection.warmup_rounds, job.blueprint.codec)
    if job.blueprint.algorithm.refresh is not None:
        refresh = functools.partial(rounds.refresh_member, job.blueprint.algorithm, data, 0)
        for name, segment in jax.eval_shape(refresh, state, buffers, config, np.uint32(0))[1].items():
            if name not in capacities:
                raise OffrlError(f"The refresh hook fills {name!r}; list it among the sampling's sources.")
            allocate(name, segment, count)
    if capacities:
        raise OffrlError(f"Nothing fills the source {next(iter(capacities))!r}; return it from a refresh hook.")
    return buffers
