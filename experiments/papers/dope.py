"""Ranks locomotion policies from a log alone, in the manner of the DOPE benchmark (Fu and others, 2021).

A robot's candidates are the suite's eight checkpoints of an online SAC as they explore, and three of them acting
greedily. Their true values are discounted returns in the simulator. `regret` is the value lost by taking the
candidate with the best estimate, and `error` the mean absolute error; both are shares of the true values' range.
"""

import functools
import hashlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict
from scipy import stats

import offrl
from offrl.experiments import figures
from offrl.experiments.launch import Rows, chosen, launch, save
from offrl.runtime.ope.estimators import ESTIMATORS
from offrl.runtime.storage import releases
from offrl.runtime.suite.catalogue import LOCOMOTION, POLICIES, REPLAY_POLICIES, TASKS

ROBOTS = ("hopper", "walker2d", "halfcheetah")
EXPLORING, GREEDY = (*range(1, REPLAY_POLICIES + 1), "expert"), (3, REPLAY_POLICIES, "expert")
# Less than this share of a value lies past the steps that are played.
NEGLIGIBLE = 0.002


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "robots": ",".join(ROBOTS),
            "logs": "replay,medium-expert",  # the suite's, joined into one
            "estimators": "fqe",
            "discount": 0.995,
            "repeats": 3,  # seeds of the estimators
            "episodes": 32,  # for each true value
            "settings": "{}",  # JSON, for the fitted parts
        }
    )


def candidates(robot: str) -> list[offrl.Policy]:
    modes = [*((name, "sample") for name in EXPLORING), *((name, "greedy") for name in GREEDY)]
    return [offrl.load_policy(POLICIES / robot / str(name)).with_mode(mode) for name, mode in modes]


def true_values(robot: str, discount: float, episodes: int) -> list[float]:
    def value(policy: offrl.Policy) -> float:
        steps = int(np.log(NEGLIGIBLE) / np.log(discount)) if discount < 1 else None
        data = offrl.collect(policy, TASKS[robot].env, episodes, max_steps=steps)
        times = np.arange(len(data)) - data.episode_starts.repeat(data.episode_lengths)
        return float(data.rewards @ discount**times / episodes)

    return list(map(value, candidates(robot)))


def estimates(robot: str, logs: list[str], name: str, discount: float, settings: str, seed: int) -> list[float]:
    print(f"{robot}: {name}, seed {seed}", file=sys.stderr)
    first, *others = map(offrl.load, (f"suite/{log}" for log in logs))
    data = first.join(*others) if others else first
    found = offrl.estimate(candidates(robot), data, name, discount, config=json.loads(settings), seed=seed)
    return [estimate.value for estimate in found]


def remembered(workdir: Path | None, function: Callable[..., list[float]], *arguments: Any) -> np.ndarray:
    """Its result is kept in the workdir, so that the study resumes."""
    if workdir is None:
        return np.array(function(*arguments))
    digest = hashlib.sha256(repr((releases.current(), *arguments)).encode()).hexdigest()[:16]
    if not (path := workdir / f"{function.__name__}-{digest}.json").exists():
        save(json.dumps(function(*arguments)).encode(), path)
    return np.array(json.loads(path.read_bytes()))


def measures(found: np.ndarray, truth: np.ndarray) -> dict[str, Any]:
    """`found` has a row for each seed. An estimate that is not a number ranks last."""
    ranked = np.where(np.isnan(found), -np.inf, found)
    correlations = [float(stats.spearmanr(own, truth)[0]) for own in ranked]
    regrets = (truth.max() - truth[ranked.argmax(1)]) / np.ptp(truth)
    return {
        "rank_correlation": float(np.mean(correlations)),
        "correlations": np.round(correlations, 2).tolist(),
        "regret": float(regrets.mean()),
        "regrets": regrets.round(2).tolist(),
        "error": float(np.nanmean(np.abs(found - truth)) / np.ptp(truth)),
    }


def plot(truths: dict[str, np.ndarray], found: dict[tuple[str, str], np.ndarray]) -> Figure:
    figure, grid = figures.grid(list(truths))
    for (robot, truth), axes in zip(truths.items(), grid, strict=True):
        axes.axline((truth[0], truth[0]), slope=1, color="grey", linestyle=":")
        for name, values in ((name, values) for (own, name), values in found.items() if own == robot):
            axes.scatter(np.broadcast_to(truth, values.shape), values, 12, label=name)
        axes.set(xlabel="true value", ylabel="estimate")
    axes.legend()
    return figure


def run(config: ConfigDict, workdir: Path | None) -> Rows:
    names, recall = chosen("estimator", config.estimators, ESTIMATORS), functools.partial(remembered, workdir)
    truths, found = {}, {}
    for robot in chosen("robot", config.robots, ROBOTS):
        logs = chosen("log", ",".join(f"{robot}-{level}" for level in config.logs.split(",")), LOCOMOTION)
        truths[robot] = recall(true_values, robot, config.discount, config.episodes)
        for name in names:
            request = robot, logs, name, config.discount, config.settings
            found[robot, name] = np.stack([recall(estimates, *request, seed) for seed in range(config.repeats)])
    if workdir is not None:
        save(plot(truths, found), workdir / "dope.png")
    return [{"robot": robot, "estimator": name, **measures(own, truths[robot])} for (robot, name), own in found.items()]


if __name__ == "__main__":
    launch(run, get_config())
