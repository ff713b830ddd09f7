"""Goals, stitching and going online, in four studies. Scores are those of the last checkpoint.

`mazes` trains the goal-conditioned methods on the suite's point mazes, and draws their paths and values. With
`ogbench_code`, OGBench's own agents follow, on the same log, updates and network sizes. `online` sets `rlpd` and a
fine-tuned `auto` against `sac`, and `models` sets `combo` against `mopo`. `ogbench` runs OGBench's published tasks
from the files in --data_dir, under its settings and beside its scores.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import offrl
from offrl.algos.settings import settings_of
from offrl.envs import SUITE_PREFIX
from offrl.envs.pool import make_env
from offrl.experiments.benchmarks import ogbench_peer, ogbench_tasks, suite
from offrl.experiments.launch import Rows, chosen, launch, save, sizes, train
from offrl.experiments.papers import finetune, goal_figures
from offrl.runtime.suite.catalogue import GOAL_LOGS
from offrl.runtime.training.history import SUCCESS_RATE

ALGOS = ("gcbc", "gciql", "crl", "hiql")
MODEL_LOGS = "hopper-medium,halfcheetah-replay,walker2d-expert,pendulum-noisy,maze-stitch,cartpole-random"
MODEL_STEPS = 5000
PEER_TASKS = {"routes": "pointmaze-medium-navigate-v0", "pieces": "pointmaze-medium-stitch-v0"}


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "studies": "mazes,online,models",  # or ogbench
            "algos": ",".join(ALGOS),
            "logs": "all",  # of `mazes`: names, or medium or large
            "model_logs": MODEL_LOGS,
            "ogbench_code": "",  # a clone of seohongpark/ogbench
            "tasks": "pointmaze",  # of `ogbench`: names, or groups such as antmaze, cube and all
            "data_dir": "~/.ogbench/data",
            "seeds": 3,
            "steps": 0,  # 0 is each study's own number, and so for the next two. `online` keeps its steps and widths
            "episodes": 0,
            "width": 0,
        }
    )


def scores(rates: Any) -> dict[str, Any]:
    return {"success": float(np.mean(rates)), "seeds": np.round(rates, 2).tolist()}


def beside_peer(config: ConfigDict, log: str, data: offrl.Dataset, run: offrl.Run, workdir: Path | None) -> Any:
    """OGBench's agent, under its published settings for the like task. A workdir keeps its result."""
    algo, ours = run.policies[0].algorithm, settings_of(run.policies[0].config)
    settings = ogbench_tasks.TASKS[PEER_TASKS[log.rpartition("-")[2]]].settings(algo)
    settings |= {name: ours[name] for name in ("hidden_sizes", "batch_size", "latent_size") if name in ours}
    episodes, found = len(run.result["episode_returns"][0]), []
    for seed in range(config.seeds):
        path = workdir and workdir / "peer" / f"{log}-{algo}-{run.step}-{episodes}-{config.width}-{seed}.json"
        if path and path.exists():
            found.append(json.loads(path.read_bytes()))
            continue
        policy, rate = ogbench_peer.train(algo, data, settings, run.step, seed)
        found.append([offrl.evaluate(policy, str(data.env), episodes, seed).success_rate, rate])
        if path:
            save(json.dumps(found[-1]).encode(), path)
    rates, speeds = zip(*found, strict=True)
    return {f"peer_{name}": value for name, value in (scores(rates) | {"updates/s": np.mean(speeds)}).items()}


def mazes(config: ConfigDict, workdir: Path | None) -> Rows:
    groups = {size: [name for name in GOAL_LOGS if size in name] for size in ("medium", "large")}
    logs, rows, drawn = chosen("log", config.logs, GOAL_LOGS, groups | {"all": GOAL_LOGS}), [], {}
    if config.ogbench_code:
        ogbench_peer.use_code(config.ogbench_code)
    for log in logs:
        data = offrl.load(SUITE_PREFIX + log)
        for algo in chosen("algorithm", config.algos, ALGOS):
            # Evaluated once, at the end.
            options = {"seeds": config.seeds, "episodes": config.episodes or 100, "eval_every": 10**9}
            run = train(f"{log}/{algo}", workdir, algo, data, config.steps or None, config=sizes(config), **options)
            timings = run.result["timings"]
            row = {"log": log, "algo": algo, **scores(run.result["evaluations"][SUCCESS_RATE])}
            row["seconds"] = sum(spent for name, spent in timings.items() if name.endswith("_seconds"))
            row["updates/s"] = timings["updates_per_second"]
            rows.append(row | (beside_peer(config, log, data, run, workdir) if config.ogbench_code else {}))
            drawn[log.removeprefix("pointmaze-"), algo] = run.policies[0], str(data.env)
    if workdir is not None:
        save(goal_figures.mazes(drawn), workdir / "mazes.png")
    return rows


def _with_sizes(own: ConfigDict, config: ConfigDict) -> ConfigDict:
    """Another launcher's settings, with those of these that are given."""
    own.update({name: config[name] for name in ("seeds", "steps", "episodes", "width") if config[name]})
    return own


def online(config: ConfigDict, workdir: Path | None) -> Rows:
    return finetune.against_sac(_with_sizes(finetune.get_config(), config), workdir)


def models(config: ConfigDict, workdir: Path | None) -> Rows:
    own = _with_sizes(suite.get_config(), config)
    own.update(algos="mopo,combo", steps=config.steps or MODEL_STEPS)
    return [row for log in suite.chosen_logs(config.model_logs) for row in suite.on_log(own, log, workdir)]


def ogbench(config: ConfigDict, workdir: Path | None) -> Rows:
    names = chosen("task", config.tasks, ogbench_tasks.TASKS, ogbench_tasks.GROUPS)
    algos, steps, rows = chosen("algorithm", config.algos, ALGOS), config.steps or ogbench_tasks.STEPS, []
    # A run takes hours, so whatever is missing is named before the first one.
    for task in map(ogbench_tasks.TASKS.__getitem__, names):
        task.locate(config.data_dir)
        make_env(task.env).close()
    changed = ", ".join(name for name in ("steps", "episodes", "width") if config[name])
    for name in names:
        task = ogbench_tasks.TASKS[name]
        data = offrl.load(task.locate(config.data_dir))
        options = {"seeds": config.seeds, "env": task.env, "episodes": config.episodes or ogbench_tasks.EPISODES}
        options |= {"preset": "ogbench", "eval_every": max(steps // ogbench_tasks.EVALUATIONS, 1)}
        for algo in algos:
            run = train(
                f"{name}/{algo}", workdir, algo, data, steps, config=task.settings(algo) | sizes(config), **options
            )
            curve = run.history.dropna(subset=SUCCESS_RATE).groupby("step")[SUCCESS_RATE].mean()
            row = {"task": name, "algo": algo, **scores(run.result["evaluations"][SUCCESS_RATE])}
            row |= {"last_three": curve.iloc[-ogbench_tasks.AVERAGED :].mean(), "published": task.published(algo)}
            rows.append(row | {"flags": changed and f"not the published {changed}"})
    return rows


STUDIES = {"mazes": mazes, "online": online, "models": models, "ogbench": ogbench}


def run(config: ConfigDict, workdir: Path | None) -> Rows:
    return [row for study in chosen("study", config.studies, STUDIES) for row in STUDIES[study](config, workdir)]


if __name__ == "__main__":
    launch(run, get_config())
