"""The D4RL and Minari benchmark tasks: where their data is, and where they are scored."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import offrl
from offrl.envs import terminations
from offrl.envs.pool import EnvSource
from offrl.experiments.benchmarks.d4rl_files import FILES, File

# Gymnasium's name, D4RL's random and expert returns, and where an episode ends.
_BODIES = {
    "halfcheetah": ("HalfCheetah", (-280.178953, 12135.0), terminations.NEVER),
    "hopper": ("Hopper", (-20.272305, 3234.3), terminations.HOPPER),
    "walker2d": ("Walker2d", (1.629008, 4592.3), terminations.WALKER),
}
# Gymnasium-Robotics' name for each maze.
_MAZES = {
    "umaze": "UMaze",
    "umaze-diverse": "UMaze",
    "medium-play": "Medium",
    "medium-diverse": "Medium_Diverse_GR",
    "large-play": "Large",
    "large-diverse": "Large_Diverse_GR",
}


@dataclasses.dataclass(frozen=True)
class Task:
    source: File | str  # a D4RL file, or a Minari id
    version: str
    env: EnvSource
    references: tuple[float, float] | None
    presets: tuple[str, ...]  # without a record, an algorithm takes the first of these that it has
    dataset: str | None = None  # whose records apply
    simulator: str = ""  # how `env` differs from the one behind those records
    termination: terminations.Bounds | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def locate(self, data_dir: str | Path) -> str | Path:
        if isinstance(self.source, str):
            return self.source
        if not (path := self.source.under(data_dir)).is_file():
            raise offrl.OffrlError(f"There is no {path}; set --data_dir to a folder that has D4RL's {path.name}.")
        return path

    def load(self, data_dir: str | Path, **options: Any) -> offrl.Dataset:
        return offrl.load(self.locate(data_dir), reference_scores=self.references, **{**self.options, **options})


def _locomotion() -> dict[str, Task]:
    tasks = {}
    for (dataset, version), file in FILES.items():
        if (body := dataset.partition("-")[0]) in _BODIES:
            env, references, rule = _BODIES[body]
            # v4 keeps the bodies that D4RL was logged with; v5 changed Walker2d's.
            task = Task(file, version, f"{env}-v4", references, (body, "locomotion"), dataset, termination=rule)
            name = dataset if version == "v2" else f"{dataset}-{version}"
            tasks[name] = dataclasses.replace(task, simulator=f"{env}-v4, not mujoco-py's {env}-v2")
    for body, (env, _, rule) in _BODIES.items():
        for name in (f"mujoco/{body}/{level}-v0" for level in ("simple", "medium", "expert")):
            tasks[name] = Task(name, "Minari's v0", f"{env}-v5", None, (body, "locomotion"), termination=rule)
    return tasks


def _antmaze() -> dict[str, Task]:
    tasks, success, presets = {}, (0.0, 1.0), ("antmaze",)
    for maze, remake in _MAZES.items():
        name, minari_id = f"antmaze-{maze}", f"D4RL/antmaze/{maze}-v1"
        env, simulator = f"offrl.envs.antmaze:antmaze-{maze.partition('-')[0]}-v2", "MuJoCo, not mujoco-py"
        options = {"episode_ends": "timeouts"}
        tasks[name] = Task(FILES[name, "v2"], "v2", env, success, presets, name, simulator, options=options)
        env = f'gymnasium_robotics:AntMaze_{remake}-v4 {{"continuing_task": false}}'
        simulator = "Gymnasium-Robotics, with random starts and goals"
        tasks[minari_id] = Task(minari_id, "Minari's v1", env, success, presets, name, simulator)
    return tasks


TASKS = _locomotion() | _antmaze()
GROUPS = {
    "locomotion": [f"{body}-medium{level}" for body in _BODIES for level in ("", "-replay", "-expert")],
    "locomotion_v0": [name for name, task in TASKS.items() if task.version == "v0"],
    "antmaze": [f"antmaze-{maze}" for maze in _MAZES],
    "minari_locomotion": [name for name in TASKS if name.startswith("mujoco/")],
    "minari_antmaze": [name for name in TASKS if name.startswith("D4RL/")],
}
