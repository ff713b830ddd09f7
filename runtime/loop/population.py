"""The members in training, each with its own seed and settings, moved on a round at a time."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from offrl.algos.interface import Algorithm, Metrics
from offrl.runtime.devices import trees
from offrl.runtime.devices.layout import Layout
from offrl.runtime.loop import divergence, rounds
from offrl.runtime.loop.rounds import RUNNING, Carry
from offrl.runtime.loop.stopping import EarlyStopping
from offrl.runtime.loop.warmup import Warmup

STORED_ENV_STATES = "lanes"  # their name in checkpoints


def initial_states(algorithm: Algorithm, spec: Hashable, seeds: Sequence[int], configs: Sequence[Any]) -> list[Any]:
    init = rounds.compile_init(algorithm, spec)
    return [init(np.uint32(seed), as_arrays(config)) for seed, config in zip(seeds, configs, strict=True)]


def as_arrays(config: Any) -> Any:
    return jax.tree.map(lambda value: np.asarray(value, jax.dtypes.canonicalize_dtype(np.result_type(value))), config)


class Population:
    """Lists have an entry for each member. `data_at(step)` is what `sampler` draws from, already on the devices."""

    carry: Carry

    def __init__(
        self,
        algorithm: Algorithm,
        layout: Layout,
        states: list[Any],
        configs: Sequence[Any],
        seeds: Sequence[int],
        sampler: Callable[..., Any],
        data_at: Callable[[int], Any],
        *,
        buffers: Mapping[str, Any] | None = None,
        simulation: Any = None,
        env_states: Sequence[Any] | None = None,
        stopping: EarlyStopping | None = None,
        warmup: Warmup | None = None,
    ):
        self._warmup = warmup
        self._algorithm, self._sampler, self._data_at, self._simulation = algorithm, sampler, data_at, simulation
        self.layout, self.stopping, self.step, self._all_stopped = layout, stopping, 0, False
        self._configs, self._seeds = layout.place(list(map(as_arrays, configs))), layout.place(np.uint32(seeds))
        pairs = zip(states, env_states or [()] * len(states), strict=True)
        self._place([Carry(state, dict(buffers or {}), np.int32(RUNNING), own) for state, own in pairs])

    @property
    def stopped(self) -> bool:
        """Whether every member has stopped early, or had diverged when `stopped_at` last looked."""
        return self._all_stopped or (self.stopping is not None and bool(self.stopping.final.all()))

    def advance(self, updates: int) -> Metrics:
        """Starts one round, and returns its metrics without waiting for them."""
        run = rounds.compile_round(self._algorithm, self._sampler, updates, self.layout, self._simulation, self._warmup)
        self.carry, metrics = run(self.carry, self._configs, self._seeds, self._data_at(self.step), np.int32(self.step))
        self.step += updates
        if self.stopping:
            self.stopping.update(self.step, self.latest_states())
        return metrics

    def stopped_at(self) -> list[int]:
        """For each member, `RUNNING` or the step of its last finite state. It waits for the round."""
        steps: list[int] = trees.to_host(self.carry.stopped_at)[: self.layout.members].tolist()
        self._all_stopped = RUNNING not in steps
        return steps

    def fault(self, member: int, steps: range) -> str | None:
        """What stopped a member in the round of these steps. Any buffers must not have moved on since."""
        carry, config, seed = (self.layout.fetch(each)[member] for each in (self.carry, self._configs, self._seeds))
        data, state = trees.on_one_device(self._data_at(steps.start)), carry.states
        if self._algorithm.refresh is not None:
            refresh = jax.jit(functools.partial(rounds.refresh_member, self._algorithm))
            state = refresh(data, np.int32(steps.start), state, carry.buffers, config, seed)[0]
        update = rounds.compile_update(self._algorithm, self._sampler, self._warmup)
        return divergence.first_fault(functools.partial(update, data, carry.buffers, config, seed), state, steps)

    def stop(self, members: np.ndarray) -> None:
        """Spends no more time on the members that are flagged."""
        steps = np.where(members, self.step, self.stopped_at()).astype(np.int32)
        self.carry = self.carry._replace(stopped_at=self.layout.place(list(steps), idle=np.int32(0)))

    def replace_states(self, states: Mapping[int, Any]) -> None:
        """Those of the members with these indices."""
        carries = enumerate(self.layout.fetch(self.carry))
        self._place([carry._replace(states=states.get(index, carry.states)) for index, carry in carries])

    def latest_states(self) -> list[Any]:
        return self.layout.fetch(self.carry.states)

    def states(self) -> list[Any]:
        """The latest, or those that early stopping keeps."""
        return list(self.stopping.states) if self.stopping else self.latest_states()

    def snapshot(self) -> dict[str, np.ndarray]:
        """The arrays from which `restore` continues exactly, on any number of devices."""
        carry = jax.tree.map(lambda leaf: leaf[: self.layout.members], trees.to_host(self.carry))
        return trees.to_arrays(self._stored(carry))

    def restore(self, step: int, arrays: Mapping[str, np.ndarray]) -> None:
        members = range(self.layout.members)
        template = trees.stacked_shapes(jax.eval_shape(lambda carry: trees.member(carry, 0), self.carry), len(members))
        stored = trees.from_arrays(self._stored(template), arrays)
        if stopping := self.stopping:
            stopping.states = [trees.member(stored["states"], index) for index in members]
            stored["states"], stopping.marks, stopping.final = jax.tree.map(np.array, stored["stopping"])
        carry = Carry(stored["states"], stored["buffers"], stored["stopped_at"], stored[STORED_ENV_STATES])
        self._place([trees.member(carry, index) for index in members])
        self.step, self._all_stopped = step, RUNNING not in carry.stopped_at

    def _stored(self, carry: Carry) -> dict[str, Any]:
        """What a checkpoint holds. Its "states" are always those that the run would return."""
        stored = carry._asdict()
        stored[STORED_ENV_STATES] = stored.pop("env_states")
        if stopping := self.stopping:
            stored["states"] = trees.stack(stopping.states)
            stored["stopping"] = carry.states, *jax.tree.map(np.array, (stopping.marks, stopping.final))
        return stored

    def _place(self, carries: list[Carry]) -> None:
        self.carry = self.layout.place(carries, idle=carries[0]._replace(stopped_at=np.int32(0)))
