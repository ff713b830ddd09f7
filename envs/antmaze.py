"""D4RL's AntMaze v2 (Fu, Kumar, Nachum, Tucker and Levine, 2020), on today's MuJoCo where D4RL used mujoco-py.

Importing this registers the ids, so `offrl.envs.antmaze:antmaze-umaze-v2` names one wherever an environment is taken.
The ant sees its 15 positions, x and y first, and its 14 velocities, but not the goal. An episode ends with a reward of
1 at the goal, and falling over does not end it.
"""

from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.envs.mujoco.mujoco_env import MujocoEnv

# Rows run along y. The ant starts at S, which is the origin, and the goal is drawn near G.
MAZES = {
    "umaze": (
        "#####",
        "#S..#",
        "###.#",
        "#G..#",
        "#####",
    ),
    "medium": (
        "########",
        "#S.##..#",
        "#..#...#",
        "##...###",
        "#..#...#",
        "#.#..#.#",
        "#...#.G#",
        "########",
    ),
    "large": (
        "############",
        "#S...#.....#",
        "#.##.#.#.#.#",
        "#......#...#",
        "#.####.###.#",
        "#..#.#.....#",
        "##.#.#.#.###",
        "#..#...#.G.#",
        "############",
    ),
}
TIME_LIMITS = {"umaze": 700, "medium": 1000, "large": 1000}
CELL, WALL_HEIGHT, GOAL_RADIUS, START_NOISE = 4.0, 2.0, 0.5, 0.1
# All that sets D4RL's ant apart from Gymnasium's.
TIME_STEP, GEAR, CONTACT_IMPEDANCE = 0.02, 30.0, (0.8, 0.8, 0.01)


class AntMaze(MujocoEnv):
    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["human", "rgb_array"], "render_fps": 10}  # type: ignore[misc]

    def __init__(self, maze: str, **rendering: Any):
        self._cells = np.array([list(row) for row in MAZES[maze]])
        self.goal = self._centres("G")[0]
        super().__init__("ant.xml", 5, gymnasium.spaces.Box(-np.inf, np.inf, (29,), np.float64), **rendering)

    def _centres(self, kind: str) -> np.ndarray:
        return CELL * (np.argwhere(self._cells == kind) - np.argwhere(self._cells == "S"))[:, ::-1]

    def _initialize_simulation(self) -> tuple[Any, Any]:
        import mujoco

        spec = mujoco.MjSpec.from_file(self.fullpath)
        spec.option.timestep = TIME_STEP
        spec.visual.global_.offwidth, spec.visual.global_.offheight = self.width, self.height
        for x, y in self._centres("#"):
            size = CELL / 2, CELL / 2, WALL_HEIGHT / 2
            spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, pos=(x, y, size[2]), size=size, conaffinity=1)
        for geom in spec.geoms:
            geom.solimp[:3] = CONTACT_IMPEDANCE
        for actuator in spec.actuators:
            actuator.gear[0] = GEAR
        model = spec.compile()
        return model, mujoco.MjData(model)

    def reset_model(self) -> np.ndarray:
        random = self.np_random
        # D4RL adds two offsets, neither of them centred.
        self.goal = self._centres("G")[0] + random.uniform(0, CELL / 4, 2) + random.uniform(0, CELL / 8, 2)
        positions = self.init_qpos + random.uniform(-START_NOISE, START_NOISE, self.model.nq)
        positions[3:7] /= np.linalg.norm(positions[3:7])  # the torso's quaternion
        self.set_state(positions, START_NOISE * random.standard_normal(self.model.nv))
        return self.state_vector()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        self.do_simulation(action, self.frame_skip)
        reached = bool(np.linalg.norm(self.data.qpos[:2] - self.goal) <= GOAL_RADIUS)
        if self.render_mode == "human":
            self.render()
        return self.state_vector(), float(reached), reached, False, {}


for _maze, _limit in TIME_LIMITS.items():
    gymnasium.register(f"antmaze-{_maze}-v2", f"{__name__}:AntMaze", max_episode_steps=_limit, kwargs={"maze": _maze})
