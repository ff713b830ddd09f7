"""Offline training, and then half as many online steps, after Kalashnikov and others (2018).

By default the log is two episodes of the built-in Pendulum one: too few to learn the task from alone.
"""

from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

import offrl
from offrl.experiments import figures
from offrl.experiments.launch import Rows, launch, save, scored, sizes, train


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "dataset": "demo/pendulum",
            "log_episodes": 2,  # 0 takes all
            "env": "Pendulum-v1",
            "algos": "qt_opt,iql,awac,cal_ql",
            "steps": 10_000,
            "online_share": 0.5,
            "new_share": 0.5,
            "seeds": 3,
            "episodes": 20,
            "width": 64,  # of two hidden layers; 0 keeps each method's own
        }
    )


def run(config: ConfigDict, workdir: Path | None) -> Rows:
    data = offrl.load(config.dataset)
    data = data.take(np.arange(min(config.log_episodes or data.episodes, data.episodes)))
    algos, online_steps = config.algos.split(","), max(1, round(config.online_share * config.steps))
    figure, (curves, ends) = figures.grid(["offline, then online", "last checkpoints"])
    rows, scoring = [], {"env": config.env, "episodes": config.episodes}
    for number, algo in enumerate(algos):
        offline = train(
            f"{algo}-offline", workdir, algo, data, config.steps, seeds=config.seeds, config=sizes(config), **scoring
        )
        options = {"steps": online_steps, "new_share": config.new_share, "using": offrl.finetune}
        online = train(f"{algo}-online", workdir, offline, **options, **scoring)
        figures.curve(curves, offline, "return", algo, color=f"C{number}")
        figures.curve(curves, online, "return", None, after=config.steps, color=f"C{number}")
        for phase, each in {"offline": offline, "online": online}.items():
            rows.append({"algo": algo, "phase": phase, "log_return": float(data.returns.mean()), **scored(each)})
    if workdir is not None:
        curves.axvline(config.steps, color="grey", linestyle=":")
        curves.legend()
        figures.bars(ends, [f"{row['algo']}, {row['phase']}" for row in rows], rows)
        save(figure, workdir / "finetune.png")
    return rows


if __name__ == "__main__":
    launch(run, get_config())
