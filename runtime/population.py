"""The members in training: their states, buffers and environments, moved on a round at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from offrl.algos.interface import Metrics
from offrl.data import Batch, Dataset
from offrl.data.buffer import empty_buffer
from offrl.data.errors import OffrlError
from offrl.data.sampling import FRESH, LOG, NEW
from offrl.data.table import Table
from offrl.runtime import hosts, probes, rounds, trees, workdir
from offrl.runtime.actor import Actor, actor_factory
from offrl.runtime.collector import QUERIES, Collector, replay_dataset
from offrl.runtime.feed import Feed
from offrl.runtime.history import Q_CEILING, RETURN
from offrl.runtime.job import Job
from offrl.runtime.layout import Layout
from offrl.runtime.logs import LABELS
from offrl.runtime.programs import PARTS, Program
from offrl.runtime.rounds import RUNNING, Slots
from offrl.runtime.simulation import Simulation
from offrl.runtime.stopping import KEPT_LOSS, KEPT_STEP, Stopping

OWN_COLUMNS = (*LABELS, RETURN, Q_CEILING, probes.ACTION_DISTANCE, KEPT_STEP, KEPT_LOSS, QUERIES)


class Population:
    _slots: Slots

    def __init__(self, job: Job, folder: Path | None):
        self._job, self.step = job, 0
        self._layout = Layout.of(len(job.members), jax.devices(), job.split_batch)
        self._feed = Feed(job, self._layout, folder and folder / workdir.PREPARED)
        self._held_out = job.held_out and self._feed.table_of(job.held_out)
        blueprint, seeds = job.blueprint, [np.uint32(member.seed) for member in job.members]
        configs = [_as_arrays(blueprint.with_settings(member.settings).config) for member in job.members]
        self._configs, self._seeds = self._layout.place(configs), self._layout.place(seeds)

        self.program = Program(blueprint.algorithm, blueprint.config, blueprint.spec, job.sampling, job.batch_size)
        init = rounds.compile_init(self.program.shared_by("init"), blueprint.spec)
        states = job.start.states if job.start else list(map(init, seeds, configs, strict=True))
        self._actors = actor_factory(blueprint, [member.settings for member in job.members])
        self._stopping = Stopping(job.sampling.patience, states) if job.sampling.patience else None
        self._simulation: Simulation | None = None
        self._collectors: list[Collector] = []
        lanes, segment = [()] * len(states), None
        if job.sampling.uses(FRESH):
            lanes, segment = self._open_environments(states, configs[0], folder)
        buffers = self._empty_buffers(states[0], configs[0], segment)
        self._place([Slots(state, buffers, np.int32(RUNNING), own) for state, own in zip(states, lanes, strict=True)])
        inputs = trees.shapes_of((self._feed.at(0), buffers, self._feed.unprepared))
        self.program = dataclasses.replace(self.program, inputs=inputs)
        self._algorithm = self.program.shared_by(*PARTS)
        self._simulation = self._simulation and dataclasses.replace(self._simulation, algorithm=self._algorithm)

    def identity(self) -> str:
        return self.program.digest(*PARTS)

    def host_code_agrees(self) -> bool:
        """A user's `prepare` that cannot be traced is known by its result. offrl's own fits a model, and is trusted."""
        hook = getattr(self._algorithm.module, "prepare", None)
        own = str(getattr(hook, "__module__", "")).startswith("offrl.")
        return own or self.program.trace("prepare") is not None or self._feed.prepares_as_cached()

    @property
    def stopped_early(self) -> bool:
        return self._stopping is not None and bool(self._stopping.final.all())

    def advance(self, updates: int) -> Metrics:
        """Starts one round, and returns its metrics without waiting for them."""
        job = self._job
        if self._collectors:
            self._collect()
        run = rounds.compile_round(
            self._algorithm,
            job.sampling,
            job.batch_size,
            updates,
            self._layout,
            self._simulation,
        )
        self._slots, metrics = run(
            self._slots, self._configs, self._seeds, self._feed.at(self.step), np.int32(self.step)
        )
        self.step += updates
        if self._stopping:
            self._stopping.note(self.step, self._latest_states(), self.probe())
        return metrics

    def read(self, metrics: Metrics) -> tuple[dict[str, np.ndarray], list[int]]:
        """The metrics on the host, and where each member stopped."""
        values, stopped_at = trees.to_host((metrics, self._slots.stopped_at))
        for name in [name for name in values if name in OWN_COLUMNS or name.startswith(probes.HELD_OUT)]:
            free = name
            while free in values:
                free = f"update_{free}"
            values[free] = values.pop(name)
        if self._stopping:
            values |= self._stopping.marks
        if self._job.expert is not None:
            values[QUERIES] = np.array([collector.steps_taken for collector in self._collectors])
        return values, stopped_at[: self._layout.members].tolist()

    def probe(self) -> dict[str, np.ndarray]:
        """Each member's distance from the log and held-out losses."""
        job = self._job
        logs = trees.on_one_device((self._feed.at(self.step).log if job.logged else None, self._held_out))
        probe = probes.compile_probe(self._algorithm, job.sampling, job.batch_size)
        pairs = zip(self._latest_states(), self._layout.fetch(self._configs), strict=True)
        return trees.stack(jax.device_get([probe(state, config, *logs) for state, config in pairs]))

    def states(self) -> list[Any]:
        """The latest, or those that early stopping keeps."""
        return list(self._stopping.states) if self._stopping else self._latest_states()

    def actors(self) -> list[Actor]:
        return self._actors(self.states())

    def replays(self) -> Callable[[], list[Dataset]]:
        """A reader of each member's fresh experience so far. It does not keep the population alive."""
        buffers = self._layout.fetch(self._slots.buffers[FRESH]) if FRESH in self._slots.buffers and self.step else []
        codec = self._job.blueprint.codec
        return lambda: [replay_dataset(buffer, codec, "replay") for buffer in buffers]

    def snapshot(self) -> tuple[dict[str, np.ndarray], list[Any]]:
        """Arrays and JSON from which `restore` continues exactly, on any number of devices."""
        slots = jax.tree.map(lambda leaf: leaf[: self._layout.members], trees.to_host(self._slots))
        return trees.to_arrays(self._saved(slots)), [collector.trace() for collector in self._collectors]

    def restore(self, step: int, arrays: Mapping[str, np.ndarray], traces: list[Any]) -> None:
        template = trees.stacked_shapes(
            jax.eval_shape(lambda slots: trees.member(slots, 0), self._slots), self._layout.members
        )
        restored = trees.from_arrays(self._saved(template), arrays)
        if stopping := self._stopping:
            stopping.states = [trees.member(restored["states"], index) for index in range(self._layout.members)]
            restored["states"], stopping.marks, stopping.final = jax.tree.map(np.array, restored.pop("stopping"))
        for collector, trace, memory in zip(self._collectors, traces, restored.pop("memories"), strict=True):
            collector.replay(trace, memory)
        self._place([trees.member(Slots(**restored), index) for index in range(self._layout.members)])
        self.step = step

    def close(self) -> None:
        self._feed.close()
        for collector in self._collectors:
            collector.close()

    def _latest_states(self) -> list[Any]:
        return self._layout.fetch(self._slots.states)

    def _saved(self, slots: Slots) -> dict[str, Any]:
        """What a checkpoint holds. Its "states" are always those that the run would return."""
        saved = {**slots._asdict(), "memories": [collector.memory for collector in self._collectors]}
        if stopping := self._stopping:
            saved |= {
                "states": trees.stack(stopping.states),
                "stopping": (slots.states, stopping.marks, stopping.final),
            }
        return saved

    def _open_environments(self, states: list[Any], config: Any, folder: Path | None) -> tuple[list[Any], Batch]:
        """Sets up a simulation, or else collectors. Returns each member's lanes, and the shapes of a segment."""
        job, collection, actors = self._job, self._job.sampling.collection, self._actors(states)
        assert job.env is not None
        if simulation := Simulation.of(job.env, job.blueprint.algorithm, collection):
            self._simulation, start = simulation, jax.jit(simulation.start)
            keys = [rounds.key_for(member.seed, rounds.START_STREAM) for member in job.members]
            lanes = [start(key, actor.initial_memory(collection.envs)) for key, actor in zip(keys, actors, strict=True)]
            example = states[0], config, job.blueprint.codec, lanes[0], keys[0], np.float32(0)
            return lanes, jax.eval_shape(simulation.gather, *example)[1]
        if hosts.several():
            raise OffrlError("Several processes cannot share a Gymnasium environment; use one, or a JaxEnv.")
        for index, (actor, member) in enumerate(zip(actors, job.members, strict=True)):
            journal = folder and folder / workdir.LABELS / f"{index}.jsonl"
            self._collectors.append(Collector(job.env, collection, actor, member.seed, job.expert, journal))
        return [()] * len(states), self._collectors[0].example()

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

    def _empty_buffers(self, state: Any, config: Any, fresh: Batch | None) -> dict[str, Table]:
        job, buffers = self._job, {}
        capacities = {source.name: source.capacity for source in job.sampling.sources if source.name not in (LOG, NEW)}
        count = math.ceil(job.steps / job.sampling.round_updates)

        def allocate(name: str, segment: Any, segments: int, codec: Any = None) -> None:
            needed = math.prod(segment.rewards.shape) * segments
            buffers[name] = empty_buffer(segment, min(capacities.pop(name), needed), codec)

        if fresh is not None:
            allocate(FRESH, fresh, count + job.sampling.collection.warmup_rounds, job.blueprint.codec)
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
