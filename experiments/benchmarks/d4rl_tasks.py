"""The D4RL and Minari benchmark tasks: where their data is, where they are scored, and what has been published."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium

import offrl
from offrl.envs.pool import EnvSource

# Normalised last scores on D4RL v2, as rerun by CORL (Tarasov, Nikulin, Akimov, Kurenkov and Kolesnikov, 2023).
_ALGOS = ("bc", "td3_bc", "awac", "cql", "iql", "sac_n", "edac", "dt", "rebrac")
_PUBLISHED = {
    "halfcheetah-medium": (42.4, 48.1, 49.5, 47.0, 48.3, 68.2, 67.7, 42.2, 64.0),
    "halfcheetah-medium-replay": (35.7, 44.8, 44.7, 45.0, 44.5, 60.7, 62.1, 38.9),
    "halfcheetah-medium-expert": (56.0, 90.8, 93.6, 95.6, 94.7, 99.0, 104.8, 91.6),
    "hopper-medium": (53.5, 60.4, 74.5, 59.1, 67.5, 40.8, 101.7, 65.1, 102.3),
    "hopper-medium-replay": (29.8, 64.4, 96.4, 95.1, 97.4, 100.3, 99.7, 81.8),
    "hopper-medium-expert": (52.3, 101.2, 52.7, 99.3, 107.4, 101.3, 105.2, 110.4),
    "walker2d-medium": (63.2, 82.7, 66.5, 80.8, 80.9, 87.5, 93.4, 67.6, 85.8),
    "walker2d-medium-replay": (21.8, 85.6, 82.2, 73.1, 82.2, 79.0, 87.1, 59.9),
    "walker2d-medium-expert": (99.0, 110.0, 49.4, 109.6, 111.7, 114.9, 114.8, 107.1),
    "antmaze-umaze": (55.3, 70.8, 57.8, 92.8, 77.0, 0.0, 0.0, 57.0),
    "antmaze-umaze-diverse": (47.3, 44.8, 58.0, 37.3, 54.3, 0.0, 0.0, 51.8),
    "antmaze-medium-play": (0.0, 0.3, 0.0, 65.8, 65.8, 0.0, 0.0, 0.0),
    "antmaze-medium-diverse": (0.8, 0.3, 0.0, 67.3, 73.8, 0.0, 0.0, 0.0),
    "antmaze-large-play": (0.0, 0.0, 0.0, 20.8, 42.0, 0.0, 0.0, 0.0),
    "antmaze-large-diverse": (0.0, 0.0, 0.0, 20.5, 30.3, 0.0, 0.0, 0.0),
}
# Gymnasium's name, D4RL's random and expert returns, and the steps in its medium-replay log.
_BODIES = {
    "halfcheetah": ("HalfCheetah", (-280.178953, 12135.0), 202_000),
    "hopper": ("Hopper", (-20.272305, 3234.3), 402_000),
    "walker2d": ("Walker2d", (1.629008, 4592.3), 302_000),
}
# D4RL's name of the maze, whether its starts and its goals vary, and Gymnasium-Robotics' name.
_MAZES = {
    "umaze": ("u-maze", False, False, "UMaze"),
    "umaze-diverse": ("u-maze", True, True, "UMaze"),
    "medium-play": ("big-maze", True, False, "Medium"),
    "medium-diverse": ("big-maze", True, True, "Medium_Diverse_GR"),
    "large-play": ("hardest-maze", True, False, "Large"),
    "large-diverse": ("hardest-maze", True, True, "Large_Diverse_GR"),
}
MILLION = 1_000_000


@dataclasses.dataclass(frozen=True)
class Task:
    source: str  # a D4RL file's name, or a Minari id
    version: str
    env: EnvSource | None
    references: tuple[float, float] | None
    presets: tuple[str, ...]  # an algorithm takes the first of these that it has
    steps: int | None = None  # in the D4RL file
    published: Mapping[str, float] = dataclasses.field(default_factory=dict)
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Where this differs from what the published scores were measured on.
    other_simulator: str | None = None
    other_data: str | None = None

    def locate(self, data_dir: str | Path) -> str | Path:
        if self.steps is None:
            return self.source
        if not (path := Path(data_dir).expanduser() / self.source).is_file():
            raise offrl.OffrlError(f"There is no {path}; set --data_dir to a folder that has D4RL's {self.source}.")
        return path

    def load(self, data_dir: str | Path) -> offrl.Dataset:
        return offrl.load(self.locate(data_dir), reference_scores=self.references, **self.options)

    def flags(self, data: offrl.Dataset, env: str = "") -> list[str]:
        """`env` is one that replaces the task's own."""
        found = {"other data": self.other_data, "other simulator": env or self.other_simulator}
        if self.steps is not None and abs(len(data) - self.steps) > 0.01 * self.steps:
            found["other data"] = f"{len(data):,} steps, not {self.version}'s {self.steps:,}"
        return [f"{kind}: {how}" for kind, how in found.items() if how]


def _published(name: str) -> dict[str, float]:
    return dict(zip(_ALGOS, _PUBLISHED.get(name, ()), strict=False))


def _locomotion() -> dict[str, Task]:
    tasks = {}
    for body, (env, references, replay_steps) in _BODIES.items():
        presets = (body, "locomotion")
        sizes = {"random": MILLION, "medium": MILLION, "medium-replay": replay_steps, "medium-expert": 2 * MILLION}
        for level, steps in sizes.items():
            name, file = f"{body}-{level}", f"{body}_{level.replace('-', '_')}-v2.hdf5"
            # v4 keeps the bodies that D4RL was logged with; v5 changed Walker2d's.
            caveat = f"{env}-v4, not mujoco-py's {env}-v2"
            tasks[name] = Task(file, "v2", f"{env}-v4", references, presets, steps, _published(name), {}, caveat)
        for level in ("simple", "medium", "expert"):
            name = f"mujoco/{body}/{level}-v0"
            tasks[name] = Task(name, "v0", f"{env}-v5", None, presets, other_data="Minari's own")
    return tasks


def _antmaze() -> dict[str, Task]:
    tasks, success, presets = {}, (0.0, 1.0), ("antmaze",)
    for maze, (layout, starts, goals, env) in _MAZES.items():
        name, minari_id = f"antmaze-{maze}", f"D4RL/antmaze/{maze}-v1"
        file = f"Ant_maze_{layout}_noisy_multistart_{starts}_multigoal_{goals}_sparse_fixed.hdf5"
        caveat = "none, as Gymnasium has no copy of D4RL's ant; give one as --config.env"
        options = {"episode_ends": "timeouts"}
        tasks[name] = Task(file, "v2", None, success, presets, MILLION, _published(name), options, caveat)
        factory = functools.partial(gymnasium.make, f"gymnasium_robotics:AntMaze_{env}-v4", continuing_task=False)
        caveats = ("Gymnasium-Robotics, with random starts and goals", "Minari's remake")
        tasks[minari_id] = Task(minari_id, "v1", factory, success, presets, None, _published(name), {}, *caveats)
    return tasks


TASKS = _locomotion() | _antmaze()
GROUPS = {
    "locomotion": [name for name in _PUBLISHED if not name.startswith("antmaze")],
    "antmaze": [name for name in _PUBLISHED if name.startswith("antmaze")],
    "minari_locomotion": [name for name in TASKS if name.startswith("mujoco/")],
    "minari_antmaze": [name for name in TASKS if name.startswith("D4RL/")],
}
