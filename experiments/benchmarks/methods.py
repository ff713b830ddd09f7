"""Every method that learns from a log, on one log of each kind of action, with the same networks and updates."""

from pathlib import Path

from ml_collections import ConfigDict

import offrl
from offrl.algos import registry
from offrl.experiments import figures, launch
from offrl.experiments.benchmarks.benchmark import learners_from_logs


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "datasets": "demo/pendulum,demo/cartpole",
            "envs": "Pendulum-v1,CartPole-v1",
            "algos": "all",  # or names separated by commas
            "seeds": 3,
            "steps": 5000,
            "width": 64,  # 0 keeps each algorithm's own networks
            "episodes": 20,
        }
    )


def on_log(config: ConfigDict, source: str, env: str, workdir: Path | None) -> launch.Rows:
    data, rows = offrl.load(source), []
    kind = data.action_space.kind
    for algo in learners_from_logs(kind):
        if config.algos != "all" and algo not in config.algos.split(","):
            continue
        sizes = launch.sizes(config) if hasattr(registry.resolve(algo, kind).Config, "hidden_sizes") else {}
        options = {"seeds": config.seeds, "env": env, "episodes": config.episodes, "eval_every": config.steps}
        run = launch.train(f"{Path(source).stem}/{algo}", workdir, algo, data, config.steps, config=sizes, **options)
        scored = {**launch.scored(run), "low": run.scores[0].low, "high": run.scores[0].high}
        rows.append({"log": source, "algo": algo, **scored, "log_return": run.result["log_mean_return"]})
    return rows


def run(config: ConfigDict, workdir: Path | None) -> launch.Rows:
    sources = config.datasets.split(",")
    tables = [on_log(config, *pair, workdir) for pair in zip(sources, config.envs.split(","), strict=True)]
    if workdir is not None:
        figure, panels = figures.grid(sources)
        figure.set_size_inches(7 * len(sources), 4)
        for axes, rows in zip(panels, tables, strict=True):
            ranked = sorted(rows, key=lambda row: -row["return"])
            figures.bars(axes, [row["algo"] for row in ranked], ranked)
        panels[0].legend()
        launch.save(figure, workdir / "methods.png")
    return [row for rows in tables for row in rows]


if __name__ == "__main__":
    launch.launch(run, get_config())
