"""Any methods on the suite's logs: the last checkpoint's normalised score, beside the log's and the best peer's."""

import dataclasses
import functools
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

import offrl
from offrl.algos import registry
from offrl.algos.trees import behaviour
from offrl.data.fields import describe_fields
from offrl.envs import SUITE_PREFIX
from offrl.experiments import figures, launch
from offrl.experiments.benchmarks.benchmark import learners_from_logs
from offrl.runtime.suite.catalogue import LOCOMOTION, LOGS

GROUPS = {
    "tuned": [name for name, log in LOGS.items() if not log.held_out],
    "held_out": [name for name, log in LOGS.items() if log.held_out],
    "locomotion": list(LOCOMOTION),
    "all": list(LOGS),
}
RESAMPLES = 2000
TREES = ("dr_learner", "fqi", "rule_list")


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "logs": "all",  # groups or logs, separated by commas
            "algos": "auto,bc",  # names or files, or "all" that learn from a log with rewards
            "without": "",  # names that "all" leaves out
            "seeds": 3,
            "steps": 10_000,  # for the methods that do not choose their own
            "times_steps": 1.0,  # multiplies those of every method
            "width": 0,  # 0 keeps each algorithm's own networks
            "precision": "auto",
            "episodes": 0,  # 0 is each task's own number
        }
    )


def chosen_logs(words: str) -> list[str]:
    return list(dict.fromkeys(launch.chosen("log", words, LOGS, GROUPS)))


def normalised(name: str, returns: Any) -> Any:
    random, best = LOGS[name].task.reference_scores
    return 100 * (returns - random) / (best - random)


@functools.cache
def peers() -> pd.DataFrame:
    """Each peer's curve on each log that it was run on, with one seed and its own defaults."""
    curves = pd.read_csv(Path(__file__).resolve().with_name("suite_peers.csv"))
    return curves.assign(score=list(map(normalised, curves["log"], curves["return"], strict=True)))


def score(name: str, policy: offrl.Policy, seed: int, episodes: int = 0) -> float:
    task = LOGS[name].task
    return float(normalised(name, offrl.evaluate(policy, task.env, episodes or task.episodes, seed).mean()))


def load(name: str) -> offrl.Dataset:
    """Without its environment, as a user's log comes."""
    return dataclasses.replace(offrl.load(SUITE_PREFIX + name), env=None)


def interquartile_mean(scores: np.ndarray) -> tuple[float, float, float]:
    """Of (logs, seeds), with a 95% interval from resampling each log's seeds (Agarwal et al., 2021)."""
    from scipy.stats import trim_mean

    seeds = np.random.default_rng(0).integers(scores.shape[1], size=(RESAMPLES, *scores.shape))
    resampled = np.take_along_axis(scores[None], seeds, 2).reshape(RESAMPLES, -1)
    low, high = np.percentile(trim_mean(resampled, 0.25, axis=1), [2.5, 97.5])
    return float(trim_mean(scores.ravel(), 0.25)), float(low), float(high)


def methods(words: str, data: offrl.Dataset, without: str = "") -> list[str]:
    """Those of the names that take this log's kind of action. Dynamics models and trees take no images."""
    space, kind, names = data.action_space, data.action_space.kind, words.split(",")
    if words == "all":
        images = any(field.spatial for field in describe_fields(data))
        learners = [registry.resolve(name, kind) for name in learners_from_logs(kind)]
        learners = [
            each for each in learners if not (each.sampling(each.Config()).goals or (images and each.model_based))
        ]
        trees = () if images or (kind != registry.DISCRETE and space.size > behaviour.MAX_SIZE) else TREES
        names = [name for name in (*(each.name for each in learners), *trees) if name not in without.split(",")]
    return [algo for algo in names if registry.is_file(algo) or kind in registry.kinds(algo)]


def train(config: ConfigDict, algo: str, name: str, data: offrl.Dataset, workdir: Path | None) -> list[offrl.Policy]:
    """A policy for each seed. A solver's one policy stands for them all."""
    algorithm, folder = registry.resolve(algo, data.action_space.kind), f"{name}/{Path(algo).stem}"
    if algorithm.solve:
        return config.seeds * list(launch.train(folder, workdir, algo, data).policies)
    choose = algorithm.choose_settings
    steps = round(config.times_steps * ((choose and choose(data).steps) or config.steps))
    asked = launch.sizes(config) | ({} if config.precision == "auto" else {"precision": config.precision})
    settings = {setting: value for setting, value in asked.items() if hasattr(algorithm.Config, setting)}
    return list(launch.train(folder, workdir, algo, data, steps, seeds=config.seeds, config=settings).policies)


def on_log(config: ConfigDict, name: str, workdir: Path | None) -> launch.Rows:
    data, rows = load(name), []
    finals = peers().query("log == @name").groupby("peer")["score"].last()
    beside = {"log_score": float(normalised(name, data.returns.mean())), "best_peer": max(finals, default=None)}
    for algo in methods(config.algos, data, config.without):
        policies = train(config, algo, name, data, workdir)
        seeds = [round(score(name, policy, seed, config.episodes), 1) for seed, policy in enumerate(policies)]
        print(f"Score {name}/{algo}: {seeds}", file=sys.stderr)
        labels = {"log": name, "held_out": LOGS[name].held_out, "algo": algo}
        rows.append({**labels, "score": float(np.mean(seeds)), "seeds": seeds, **beside})
    return rows


def summaries(rows: launch.Rows) -> launch.Rows:
    found = []
    for group, names in GROUPS.items():
        for algo in dict.fromkeys(row["algo"] for row in rows):
            if (scores := np.array([row["seeds"] for row in rows if row["algo"] == algo and row["log"] in names])).size:
                summary = dict(zip(("iqm", "low", "high"), interquartile_mean(scores), strict=True))
                found.append({"group": group, "algo": algo, "logs": len(scores), "mean": scores.mean(), **summary})
    return found


def run(config: ConfigDict, workdir: Path | None) -> launch.Rows:
    names = sorted(chosen_logs(config.logs), key=lambda name: LOGS[name].held_out)
    rows = [row for name in names for row in on_log(config, name, workdir)]
    groups = summaries(rows)
    if workdir is not None and groups:
        figure, panels = figures.grid(titles := list(dict.fromkeys(row["group"] for row in groups)))
        for axes, title in zip(panels, titles, strict=True):
            own = pd.DataFrame([row for row in groups if row["group"] == title])
            axes.barh(own["algo"], own["high"] - own["low"], left=own["low"], color="lightsteelblue")
            axes.plot(own["iqm"], own["algo"], "k|", markersize=18)
            axes.set_xlabel("interquartile mean, and its 95% interval")
        launch.save(figure, workdir / "suite.png")
    return rows + groups


if __name__ == "__main__":
    launch.launch(run, get_config())
