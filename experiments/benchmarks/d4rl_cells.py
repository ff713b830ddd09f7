"""One method on one task: what it runs with, and how that departs from its record."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from offrl.algos import registry
from offrl.algos.interface import Algorithm
from offrl.algos.settings import changed_settings, settings_of
from offrl.data import Dataset
from offrl.data.errors import OffrlError
from offrl.data.store import UNKNOWN
from offrl.envs.pool import EnvSource
from offrl.experiments.benchmarks.d4rl_records import RECORDS, Record
from offrl.experiments.benchmarks.d4rl_sources import ALGORITHMS, Protocol
from offrl.experiments.benchmarks.d4rl_tasks import TASKS, Task
from offrl.experiments.launch import sizes


@dataclasses.dataclass(frozen=True)
class Cell:
    task_name: str
    task: Task
    method: str
    algo: str  # what `train` takes for the method
    algorithm: Algorithm
    record: Record | None
    env: EnvSource
    steps: int
    seeds: int
    episodes: int
    preset: str | None
    settings: dict[str, Any]

    @classmethod
    def of(cls, task_name: str, method: str, config: ConfigDict) -> Cell:
        task, algo = TASKS[task_name], ALGORITHMS.get(method, method)
        algorithm, record = registry.resolve(algo, registry.CONTINUOUS), RECORDS.get((method, task.dataset or ""))
        preset = next((name for name in (method, *task.presets) if name in algorithm.presets), None)
        protocol = record or Protocol(source="", preset=preset)
        preset, settings = (protocol.preset, dict(protocol.settings)) if config.presets else (None, {})
        asked = {name: value for name, value in given_settings(config).items() if hasattr(algorithm.Config, name)}
        budget = config.steps or protocol.steps, config.seeds, config.episodes or protocol.episodes
        env = config.env or task.env
        return cls(task_name, task, method, algo, algorithm, record, env, *budget, preset, settings | asked)

    @property
    def name(self) -> str:
        return f"{self.task_name}/{self.method}"

    @property
    def config(self) -> Any:
        return registry.make_config(self.algorithm, self.preset, self.settings)

    @property
    def model_settings(self) -> dict[str, Any]:
        return {name: value for name, value in settings_of(self.config).items() if name.startswith("model_")}

    def load(self, data_dir: str | Path) -> Dataset:
        """The task's log, with its episodes ending as they do in the record's source."""
        if self.record is None or isinstance(self.task.source, str):
            return self.task.load(data_dir)
        data = self.task.load(data_dir, **{"episode_ends": "any"} if self.record.goal_ends else {})
        if self.record.time_limits != "dropped":
            return data
        # A step that has no successor, and does not terminate, is no transition.
        successors = np.where(data.timeouts, UNKNOWN, data.store.successors)
        return dataclasses.replace(data, store=dataclasses.replace(data.store, successors=successors))

    def flags(self, other_file: bool) -> list[str]:
        """`other_file` says that the data is not what its checksum stands for."""
        found = ["other data: its checksum is not D4RL's"] * other_file
        if (record := self.record) is None:
            return [*found, "no record"]
        pairs = {
            "data": (self.task.version, record.version),
            "steps": (f"{self.steps:,}", f"{record.steps:,}"),
            "seeds": (self.seeds, record.seeds or self.seeds),
            "episodes": (self.episodes, record.episodes),
            "checkpoint": ("last", record.checkpoint or "last"),
        }
        recorded = registry.make_config(self.algorithm, record.preset, record.settings)
        config = self.config
        pairs |= {name: (getattr(config, name), was) for name, was in changed_settings(recorded, config).items()}
        found += [f"other {name}: {ours}, not {theirs}" for name, (ours, theirs) in pairs.items() if ours != theirs]
        found.append(f"other simulator: {self.task.simulator if self.env == self.task.env else self.env}")
        if unknown := [name for name in ("seeds", "checkpoint") if getattr(record, name) is None]:
            found.append(f"not known: the source's {' and '.join(unknown)}")
        return found + [f"the source {difference}" for difference in record.differences]


def given_settings(config: ConfigDict) -> dict[str, Any]:
    """The launcher's own, which win over any record."""
    try:
        return {**sizes(config), **json.loads(config.settings)}
    except TypeError, ValueError:
        raise OffrlError(f'The settings {config.settings} are no JSON object; write {{"batch_size": 64}}.') from None
