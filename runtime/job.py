"""Checks what a user asked to train, before anything compiles or is written."""

import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from offrl.algos import registry
from offrl.algos.interface import Algorithm
from offrl.data import Dataset, columns
from offrl.data.actions import DiscreteActions
from offrl.data.arguments import whole_number
from offrl.data.codec import Codec
from offrl.data.errors import OffrlError
from offrl.data.fields import describe_fields
from offrl.data.gym_spaces import action_options, with_environment_bounds
from offrl.data.sampling import FRESH, LOG, Collection, Sampling, Source
from offrl.data.shards import shard_count
from offrl.data.table import usable_steps
from offrl.envs.pool import EnvSource, make_env
from offrl.runtime.blueprint import CODEC_SETTINGS, Blueprint
from offrl.runtime.fit import check_fit, check_log
from offrl.runtime.members import Member, make_members
from offrl.runtime.rollouts import collect
from offrl.runtime.source_hash import source_hash

DEFAULT_BATCH_SIZE = 256
# Without a log, a few random episodes show the shapes and the size of the rewards.
PROBE_EPISODES = 10
# For a method that may learn online: a step for each update, after this many random ones.
ONLINE_ENVS, WARMUP_STEPS = 4, 1000


class Start(NamedTuple):
    """Where fine-tuning begins."""

    states: list[Any]
    origin: dict[str, Any]  # identifies them, and what is mixed in


@dataclasses.dataclass(frozen=True)
class Job:
    """All that decides what a run learns."""

    blueprint: Blueprint
    data: Dataset
    logged: bool  # False if `data` is only a few random episodes of the environment
    sampling: Sampling
    members: list[Member]
    steps: int
    env: EnvSource | None
    preset: str | None
    notes: list[str]
    shards: int  # 1 if the whole log stays on the device
    start: Start | None = None
    new_data: Dataset | None = None
    held_out: Dataset | None = None
    dynamics: Any = None  # a fitted model, in place of the one that the algorithm would prepare

    @property
    def batch_size(self) -> int:
        return int(getattr(self.blueprint.config, "batch_size", DEFAULT_BATCH_SIZE))

    @property
    def reward_range(self) -> tuple[float, float] | None:
        """In the learner's units. It is not known where an environment is still to pay."""
        if self.sampling.uses(FRESH):
            return None
        ranges = [self.blueprint.codec.spec(log).reward_range for log in (self.data, self.new_data) if log is not None]
        return min(low for low, _ in ranges), max(high for _, high in ranges)

    @functools.cached_property
    def source_hash(self) -> str:
        return source_hash(self.blueprint.algorithm)

    def description(self) -> dict[str, Any]:
        """The content of config.json."""
        blueprint = self.blueprint.to_json()
        env = self.env if self.env is None or isinstance(self.env, str) else "a factory"
        return {
            "dataset": self.data.name if self.logged else None,
            "data_hash": self.data.hash,
            "source_hash": self.source_hash,
            "preset": self.preset,
            "steps": self.steps,
            "shards": self.shards,
            "round_updates": self.sampling.round_updates,
            "members": [{"seed": member.seed, "settings": member.settings} for member in self.members],
            "env": env,
            "collected_in": env if self.sampling.uses(FRESH) else None,
            "finetunes": self.start and self.start.origin,
            "held_out": self.held_out and self.held_out.hash,
            "dynamics": self.dynamics and self.dynamics.hash,
            "actions": {key: value for key, value in blueprint["codec"]["actions"].items() if key != "origin"},
            **blueprint,
        }


def make_job(
    algo: Any,
    data: Dataset | None,
    *,
    steps: int,
    seeds: int | Sequence[int],
    seed: int,
    preset: str | None,
    settings: Any,
    sweep: Mapping[str, Any] | None,
    env: EnvSource | None,
    round_updates: int | None,
    memory_budget_mb: float | None = None,
    held_out: Dataset | float | None = None,
    dynamics: Any = None,
) -> Job:
    data, held_out = _set_aside(data, held_out)
    logged = data is not None
    if data is None:
        if env is None:
            raise OffrlError("There is nothing to learn from; give a dataset, or an env for an online algorithm.")
        data = collect("random", env, PROBE_EPISODES)
    env = data.env if env is None else env
    algorithm, steps = registry.resolve(algo, data.action_space.kind), whole_number("steps", steps)
    if not logged and hasattr(algorithm.Config, "observation_scaling"):
        # Random episodes say little about the states that a trained policy visits.
        algorithm = dataclasses.replace(algorithm, overrides={**algorithm.overrides, "observation_scaling": "none"})
    config = registry.make_config(algorithm, preset, settings, steps)
    members = make_members(config, seeds, seed, sweep)

    sampling = sampling_of(algorithm, config, round_updates, [data])
    sampling = _online(sampling) if sampling.online and not logged else sampling
    if sampling.uses(FRESH) and env is None:
        raise OffrlError(f"{algorithm.name} gathers its own experience; give it an env.")
    if not logged and (sampling.uses(LOG) or not sampling.uses(FRESH)):
        raise OffrlError(f"{algorithm.name} learns from a log; give it a dataset.")
    if held_out is not None and (algorithm.solve or algorithm.refresh or sampling.uses(FRESH)):
        raise OffrlError(f"{algorithm.name} has no loss on batches of the log alone; drop held_out.")
    for log in filter(None, (data, held_out) if logged else ()):
        check_data(algorithm.name, sampling, log, getattr(config, "frame_stack", 1))
    if env is not None:
        data = _fitted_to(env, data, collects=sampling.uses(FRESH))

    scaling: dict[str, Any] = {name: getattr(config, name) for name in CODEC_SETTINGS if hasattr(config, name)}
    codec, notes = Codec.fit(data, **scaling)
    notes = [*data.notes, *notes, *_unused(algorithm.name, sampling, data)] if logged else []
    notes += [] if held_out is None else check_log(held_out, codec)
    blueprint = Blueprint(algorithm, config, codec.spec(data), codec).also_trained_on([data] if logged else [])
    steps, shards = (0, 1) if algorithm.solve else (steps, count_shards(data, memory_budget_mb))
    if shards > 1:
        notes.append(
            f"The log takes {data.nbytes / 1e6:,.0f} MB, over the memory budget, so it streams in {shards} shards."
        )
    job = Job(blueprint, data, logged, sampling, members, steps, env, preset, notes, shards)
    return dataclasses.replace(job, held_out=held_out, dynamics=dynamics)


def sampling_of(algorithm: Algorithm, config: Any, round_updates: int | None, logs: list[Dataset]) -> Sampling:
    sampling = algorithm.sampling(config)
    if round_updates is not None:
        sampling = dataclasses.replace(sampling, round_updates=whole_number("round_updates", round_updates))
    if sampling.unit == "episodes" and sampling.length is None and logs:
        sampling = dataclasses.replace(sampling, length=max(int(log.episode_lengths.max()) for log in logs))
    return sampling


def _online(sampling: Sampling) -> Sampling:
    steps = math.ceil(sampling.round_updates / ONLINE_ENVS)
    collection = Collection(steps, ONLINE_ENVS, warmup_rounds=math.ceil(WARMUP_STEPS / (steps * ONLINE_ENVS)))
    return dataclasses.replace(sampling, sources=(Source(FRESH),), collection=collection)


def _set_aside(data: Dataset | None, held_out: Any) -> tuple[Dataset | None, Dataset | None]:
    if held_out is None or isinstance(held_out, Dataset):
        return data, held_out
    if data is None or not isinstance(held_out, numbers.Real) or not 0 < float(held_out) < 1:
        raise OffrlError(f"held_out must be a Dataset, or a share of a log between 0 and 1, not {held_out!r}.")
    return data.split(1 - float(held_out))


def _unused(name: str, sampling: Sampling, data: Dataset) -> list[str]:
    if not sampling.uses(LOG):
        return [f"{name} draws no batches from the log, which only sets its scalers."]
    if sampling.unit == "sarsa" and (left_out := len(data) - usable_steps(data, "sarsa").sum()):
        return [f"{name} leaves out {left_out:,} of {len(data):,} rows, whose next action is not logged."]
    return []


def count_shards(data: Dataset, memory_budget_mb: float | None) -> int:
    return shard_count(data, _budget_bytes(memory_budget_mb))


def _budget_bytes(megabytes: float | None) -> float:
    if megabytes is None:
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        return limit / 2 if limit else columns.host_budget()
    if not megabytes > 0:
        raise OffrlError(f"memory_budget_mb must be above 0, not {megabytes!r}.")
    return megabytes * 1e6


def check_data(name: str, sampling: Sampling, data: Dataset, frame_stack: int) -> None:
    if sampling.needs_rewards and data.rewards is None:
        raise OffrlError(f"{name} needs rewards, and {data.name} has none; add them, or clone the log with bc.")
    in_order = sampling.unit in ("sarsa", "episodes") or frame_stack > 1 or sampling.before + (sampling.length or 1) > 1
    if in_order and (breaks := (~data.store.continues & ~data.ends).sum()) > (~data.ends).sum() / 2:
        raise OffrlError(
            f"{name} needs steps in order, but {breaks:,} of {len(data):,} rows are not followed by their next "
            "observation; sort the log by episode and time."
        )
    if not usable_steps(data, sampling.unit).any():
        raise OffrlError(
            f"No step of {data.name} terminates or is followed by another, so {name} has nothing to learn from; "
            "mark one-step decisions as terminal."
        )


def _fitted_to(env: EnvSource, data: Dataset, collects: bool) -> Dataset:
    with contextlib.closing(make_env(env)) as instance:
        check_fit(instance, describe_fields(data), data.action_space)
        space = instance.action_space
    if collects and (labels := action_options(space).get("action_labels")) and len(labels) > data.action_space.size:
        # A learner that explores needs the actions that the log never tried.
        return dataclasses.replace(data, action_space=DiscreteActions(tuple(labels), "environment"))
    return with_environment_bounds(data, space)
