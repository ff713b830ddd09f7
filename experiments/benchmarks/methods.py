"""The methods that learn from a log, with the same small networks and updates, on the suite's logs."""

from pathlib import Path

from matplotlib.figure import Figure
from ml_collections import ConfigDict

from offrl.experiments import figures, launch
from offrl.experiments.benchmarks import suite


def get_config() -> ConfigDict:
    config = suite.get_config()
    config.update(logs="halfcheetah-replay,acrobot-noisy", algos="all", steps=5000, width=64)
    config.without = "maple,mpc,off_policy_pg"  # each would take as long as many others together
    return config


def plot(rows: launch.Rows) -> Figure:
    logs = list(dict.fromkeys(row["log"] for row in rows))
    figure, panels = figures.grid(logs)
    figure.set_size_inches(figure.get_size_inches() * (1.6, 1.2))
    for axes, log in zip(panels, logs, strict=True):
        ranked = sorted((row for row in rows if row["log"] == log), key=lambda row: -row["score"])
        bars = [row | {"return": row["score"], "log_return": row["log_score"]} for row in ranked]
        figures.bars(axes, [row["algo"] for row in ranked], bars)
        axes.set_ylabel("normalised score")
    panels[0].legend()
    return figure


def run(config: ConfigDict, workdir: Path | None) -> launch.Rows:
    rows = [row for name in suite.chosen_logs(config.logs) for row in suite.on_log(config, name, workdir)]
    if workdir is not None and rows:
        launch.save(plot(rows), workdir / "methods.png")
    return rows


if __name__ == "__main__":
    launch.launch(run, get_config())
