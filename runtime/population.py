"""The members in training: their states, buffers and environments, moved on a round at a time."""

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from offrl.algos.interface import Algorithm, Metrics
from offrl.data import Dataset, Spec
from offrl.data.buffer import empty_buffer
from offrl.data.errors import OffrlError
from offrl.data.sampling import FRESH, LOG, NEW
from offrl.data.table import Table
from offrl.runtime import probes, rounds, trees
from offrl.runtime.actor import Actor, actor_factory
from offrl.runtime.collector import Collector, replay_dataset
from offrl.runtime.feed import Feed
from offrl.runtime.job import Job
from offrl.runtime.layout import Layout
from offrl.runtime.rounds import RUNNING, Slots


@functools.lru_cache(maxsize=16)
def _compile_init(algorithm: Algorithm, source_hash: str, spec: Spec) -> Any:
    return jax.jit(lambda seed, config: algorithm.init(rounds.key_for(seed, rounds.INIT_STREAM), spec, config))


class Population:
    _slots: Slots

    def __init__(self, job: Job, cache: Path | None):
        self._job, self._layout, self.step = job, Layout.of(len(job.members)), 0
        self._feed = Feed(job, self._layout, cache)
        self._held_out = job.held_out and self._feed.table_of(job.held_out)
        blueprint, seeds = job.blueprint, [np.uint32(member.seed) for member in job.members]
        configs = [_as_arrays(blueprint.with_settings(member.settings).config) for member in job.members]
        self._configs, self._seeds = self._layout.place(configs), self._layout.place(seeds)

        init = _compile_init(blueprint.algorithm, job.source_hash, blueprint.spec)
        states = job.start.states if job.start else list(map(init, seeds, configs))
        self._actors = actor_factory(blueprint, [member.settings for member in job.members])
        self._collectors = []
        if job.env is not None and job.sampling.uses(FRESH):
            self._collectors = [
                Collector(job.env, job.sampling.collection, actor, member.seed)
                for actor, member in zip(self._actors(states), job.members, strict=True)
            ]
        buffers = self._empty_buffers(states[0], configs[0])
        self._place([Slots(state, buffers, np.int32(RUNNING)) for state in states])

    def advance(self, updates: int) -> Metrics:
        """Starts one round, and returns its metrics without waiting for them."""
        job = self._job
        if self._collectors:
            self._collect()
        run = rounds.compile_round(
            job.blueprint.algorithm, job.source_hash, job.sampling, job.batch_size, updates, self._layout
        )
        self._slots, metrics = run(
            self._slots, self._configs, self._seeds, self._feed.at(self.step), np.int32(self.step)
        )
        self.step += updates
        return metrics

    def read(self, metrics: Metrics) -> tuple[dict[str, np.ndarray], list[int]]:
        """The metrics on the host, and where each member stopped."""
        values, stopped_at = jax.device_get((metrics, self._slots.stopped_at))
        return values, stopped_at[: self._layout.members].tolist()

    def probe(self) -> dict[str, np.ndarray]:
        """Each member's distance from the log and held-out losses."""
        job = self._job
        logs = trees.on_one_device((self._feed.at(self.step).log if job.logged else None, self._held_out))
        probe = probes.compile_probe(job.blueprint.algorithm, job.source_hash, job.sampling, job.batch_size)
        pairs = zip(self.states(), self._layout.fetch(self._configs), strict=True)
        return trees.stack(jax.device_get([probe(state, config, *logs) for state, config in pairs]))

    def states(self) -> list[Any]:
        return self._layout.fetch(self._slots.states)

    def actors(self) -> list[Actor]:
        return self._actors(self.states())

    def replays(self) -> Callable[[], list[Dataset]]:
        """A reader of each member's fresh experience so far. It does not keep the population alive."""
        buffers = self._layout.fetch(self._slots.buffers[FRESH]) if self._collectors and self.step else []
        codec = self._job.blueprint.codec
        return lambda: [replay_dataset(buffer, codec, "replay") for buffer in buffers]

    def snapshot(self) -> tuple[dict[str, np.ndarray], list[Any]]:
        """Arrays and JSON from which `restore` continues exactly, on any number of devices."""
        slots = jax.tree.map(lambda leaf: leaf[: self._layout.members], trees.to_host(self._slots))
        memories = [collector.driver.memory for collector in self._collectors]
        arrays = trees.to_arrays({**slots._asdict(), "memories": memories})
        return arrays, [collector.trace() for collector in self._collectors]

    def restore(self, step: int, arrays: Mapping[str, np.ndarray], traces: list[Any]) -> None:
        template = trees.stacked_shapes(
            jax.eval_shape(lambda slots: trees.member(slots, 0), self._slots), self._layout.members
        )
        memories = [collector.driver.memory for collector in self._collectors]
        restored = trees.from_arrays({**template._asdict(), "memories": memories}, arrays)
        for collector, trace, memory in zip(self._collectors, traces, restored.pop("memories"), strict=True):
            collector.replay(trace, memory)
        self._place([trees.member(Slots(**restored), index) for index in range(self._layout.members)])
        self.step = step

    def close(self) -> None:
        self._feed.close()
        for collector in self._collectors:
            collector.close()

    def _place(self, slots: list[Slots]) -> None:
        self._slots = self._layout.place(slots, idle=slots[0]._replace(stopped_at=np.int32(0)))

    def _collect(self) -> None:
        sampling, actors = self._job.sampling, self.actors()
        store = rounds.compile_store(sampling.unit, self._layout)
        for step in [None] * (sampling.collection.warmup_rounds if self.step == 0 else 0) + [self.step]:
            gathered = [
                collector.gather(actor, step) for collector, actor in zip(self._collectors, actors, strict=True)
            ]
            self._slots = store(self._slots, *self._layout.place(gathered))

    def _empty_buffers(self, state: Any, config: Any) -> dict[str, Table]:
        job, buffers = self._job, {}
        capacities = {source.name: source.capacity for source in job.sampling.sources if source.name not in (LOG, NEW)}
        count = math.ceil(job.steps / job.sampling.round_updates)

        def allocate(name: str, segment: Any, segments: int, codec: Any = None) -> None:
            needed = math.prod(segment.rewards.shape) * segments
            buffers[name] = empty_buffer(segment, min(capacities.pop(name), needed), codec)

        if self._collectors:
            warmup = job.sampling.collection.warmup_rounds
            allocate(FRESH, self._collectors[0].example(), count + warmup, job.blueprint.codec)
        if job.blueprint.algorithm.refresh is not None:
            refresh = functools.partial(rounds.refresh_member, job.blueprint.algorithm, self._feed.at(0), 0)
            for name, segment in jax.eval_shape(refresh, state, buffers, config, np.uint32(0))[1].items():
                if name not in capacities:
                    raise OffrlError(f"The refresh hook fills {name!r}; list it among the sampling's sources.")
                allocate(name, segment, count)
        if capacities:
            raise OffrlError(f"Nothing fills the source {next(iter(capacities))!r}; return it from a refresh hook.")
        return buffers


def _as_arrays(config: Any) -> Any:
    return jax.tree.map(lambda value: np.asarray(value, jax.dtypes.canonicalize_dtype(np.result_type(value))), config)
