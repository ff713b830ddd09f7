"""The methods that learn from a log, with the same small networks and updates, on the suite's logs."""

from pathlib import Path

import pandas as pd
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
    logs = dict(list(pd.DataFrame(rows).groupby("log", sort=False)))
    figure, panels = figures.grid(list(map(str, logs)))
    figure.set_size_inches(figure.get_size_inches() * (1.6, 1.2))
    for axes, own in zip(panels, logs.values(), strict=True):
        ranked = own.sort_values("score", ascending=False).rename(
            columns={"score": "return", "log_score": "log_return"}
        )
        figures.bars(axes, list(ranked["algo"]), [dict(row) for _, row in ranked.iterrows()])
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
