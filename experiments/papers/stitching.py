"""IQL on a U maze, after Figure 2 of Kostrikov, Nair and Levine (2022).

Exact: IQL's fixed point on the slippery maze's true dynamics, for the action frequencies of 1 optimal and 99 random
episodes. An expectile of 0.5 gives SARSA's values, and higher ones approach the optimum.

Deep: `iql` in the maze without slips, on short random walks from anywhere, none of which is long enough to get from
the start to the goal. A policy that gets there has joined pieces of different episodes.
"""

import dataclasses
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

import offrl
from offrl.algos.exact import planning
from offrl.envs import tasks
from offrl.envs.tabular import TabularMDP
from offrl.experiments.launch import Rows, launch, save

WALK_STEPS = 8  # the shortest path has 14 moves


def get_config() -> ConfigDict:
    return ConfigDict({"expectiles": (0.5, 0.7, 0.9, 0.99), "seeds": 3, "steps": 4000, "walks": 1000})


def logged_behaviour(mdp: TabularMDP, optimal: np.ndarray) -> np.ndarray:
    """Each state's action frequencies in the log; uniform where it has none."""
    counts = np.zeros(mdp.rewards.shape)
    for log in (mdp.sample(optimal, episodes=1), mdp.sample(episodes=99, seed=1)):
        np.add.at(counts, (log.observations.astype(int), log.actions), 1)
    counts[~counts.any(1)] = 1
    return counts / counts.sum(1, keepdims=True)


def exact(config: ConfigDict, workdir: Path | None) -> Rows:
    mdp = tasks.u_maze()
    optimal = planning.value_iteration(mdp)
    behaviour = logged_behaviour(mdp, optimal.policy)
    plans = {("sarsa", None): planning.greedy_plan(mdp.q_values(behaviour))._replace(values=mdp.values(behaviour))}
    plans |= {("exact iql", each): planning.expectile_iteration(mdp, behaviour, each) for each in config.expectiles}
    plans["optimal", None] = optimal
    if workdir is not None:
        values = {f"{method} {expectile or ''}": plan.values for (method, expectile), plan in plans.items()}
        save(_maps(values), workdir / "stitching.png")
    return [
        {
            "method": method,
            "expectile": expectile,
            "start_value": float(mdp.initial @ plan.values),
            "policy_value": mdp.policy_value(plan.policy),
        }
        for (method, expectile), plan in plans.items()
    ]


def deep(config: ConfigDict, workdir: Path | None) -> Rows:
    mdp = tasks.u_maze(slip=0)
    anywhere = dataclasses.replace(mdp, initial=np.full(mdp.states, 1 / mdp.states))
    log = anywhere.sample(episodes=config.walks, max_steps=WALK_STEPS)
    settings = {"discount": mdp.discount, "reward_scaling": "none", "hidden_sizes": (64, 64), "batch_size": 64}
    settings |= {"actor_learning_rate": 1e-3, "critic_learning_rate": 1e-3, "target_rate": 0.05}
    sweep, folder = {"expectile": config.expectiles}, workdir and workdir / "iql"
    trained = offrl.train("iql", log, config.steps, seeds=config.seeds, config=settings, sweep=sweep, workdir=folder)
    values = np.reshape([mdp.policy_value(policy) for policy in trained.policies], (-1, config.seeds))
    from_start = mdp.initial[log.initial_observations.astype(int)] > 0
    return [
        {"method": "walks from the start", "reached_goal": float((log.returns[from_start] > 0).mean())},
        *(
            {"method": "deep iql", "expectile": expectile, **_summary(each)}
            for expectile, each in zip(config.expectiles, values, strict=True)
        ),
        {"method": "optimal, no slips", **_summary(mdp.initial @ planning.value_iteration(mdp).values)},
    ]


def run(config: ConfigDict, workdir: Path | None) -> Rows:
    return exact(config, workdir) + deep(config, workdir)


def _summary(values: np.ndarray) -> dict[str, float]:
    return {"policy_value": float(np.mean(values)), "reached_goal": float(np.mean(values > 1e-9))}


def _maps(values: dict[str, np.ndarray]) -> Figure:
    figure, cells = (
        Figure(figsize=(2.4 * len(values), 2.2), layout="constrained"),
        np.array(tasks.maze_cells(tasks.U_MAZE)),
    )
    for axes, (title, each) in zip(figure.subplots(1, len(values)), values.items(), strict=True):
        grid = np.full(cells.max(0) + 1, np.nan)
        grid[tuple(cells.T)] = each
        image = axes.imshow(grid, norm="log", vmin=1e-3, vmax=10)
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=figure.axes, label="V")
    return figure


if __name__ == "__main__":
    launch(run, get_config())
