"""IQL, SARSA and `auto` against cloning, on all that an online SAC agent saw while it learned to walk.

BipedalWalker needs the extra `box2d`.
"""

from pathlib import Path

from ml_collections import ConfigDict

from offrl.experiments import figures
from offrl.experiments.benchmarks.suite_policies import BALANCING
from offrl.experiments.launch import Rows, launch, save, scored, sizes, train

AGENT_SETTINGS = BALANCING | {"batch_size": 128, "entropy_per_dimension": -1.0}


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "env": "BipedalWalker-v3",
            "algos": "bc,sarsa,iql,auto",
            "online_steps": 240_000,
            "steps": 30_000,  # `auto` chooses its own
            "seeds": 3,
            "episodes": 10,
            "width": 128,  # of two hidden layers; 0 keeps each method's own
        }
    )


def run(config: ConfigDict, workdir: Path | None) -> Rows:
    options, names = {"env": config.env, "episodes": config.episodes}, config.algos.split(",")
    agent = train("sac", workdir, "sac", None, config.online_steps, config=AGENT_SETTINGS | sizes(config), **options)
    log, runs = agent.replays[0], {"online sac": agent}
    for algo in names:
        own = {} if algo == "auto" else {"steps": config.steps, "config": sizes(config)}
        runs[algo] = train(algo, workdir, algo, log, seeds=config.seeds, eval_every=config.steps, **own, **options)
    rows = [{"run": name, "log_return": float(log.returns.mean()), **scored(run)} for name, run in runs.items()]
    if workdir is not None:
        figure, (online, ends) = figures.grid(["making the log", "last checkpoints"])
        figures.curve(online, agent, "return", None)
        figures.bars(ends, list(runs), rows)
        ends.legend()
        save(figure, workdir / "iql_bipedal.png")
    return rows


if __name__ == "__main__":
    launch(run, get_config())
