"""IQL against SARSA and cloning, on all that an online SAC agent saw while it learned to walk.

BipedalWalker needs the extra `box2d`.
"""

from pathlib import Path

from ml_collections import ConfigDict

from offrl.experiments import figures
from offrl.experiments.launch import Rows, launch, save, scored, sizes, train


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "env": "BipedalWalker-v3",
            "algos": "bc,sarsa,iql",
            "online_steps": 300_000,
            "steps": 100_000,
            "seeds": 3,
            "episodes": 10,
            "width": 0,  # of two hidden layers; 0 keeps each method's own
        }
    )


def run(config: ConfigDict, workdir: Path | None) -> Rows:
    options = {"env": config.env, "episodes": config.episodes}
    runs = {"online sac": train("sac", workdir, "sac", None, config.online_steps, config=sizes(config), **options)}
    log = runs["online sac"].replays[0]
    for algo in config.algos.split(","):
        runs[algo] = train(algo, workdir, algo, log, config.steps, seeds=config.seeds, config=sizes(config), **options)
    rows = [{"run": name, "log_return": float(log.returns.mean()), **scored(run)} for name, run in runs.items()]
    if workdir is not None:
        figure, (online, offline, ends) = figures.grid(["making the log", "learning from it", "last checkpoints"])
        for name, run in runs.items():
            figures.curve(offline if name in config.algos.split(",") else online, run, "return", name)
        offline.legend()
        figures.bars(ends, list(runs), rows)
        save(figure, workdir / "iql_bipedal.png")
    return rows


if __name__ == "__main__":
    launch(run, get_config())
