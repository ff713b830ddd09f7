"""Logs a mediocre controller, trains on that log alone, and compares the results. It writes no files."""

from typing import Any

from absl import flags

import offrl
from offrl.commands import shared

DATASET = "demo/pendulum"
CLONING: dict[str, Any] = {"steps": 3000, "config": {"hidden_sizes": (128, 128)}}


def define(options: flags.FlagValues) -> None:
    flags.DEFINE_integer("seed", 0, "The seed of training and evaluation.", flag_values=options)


def run(options: flags.FlagValues, rest: list[str]) -> dict[str, float]:
    data = offrl.load(DATASET)
    print(f"Logged {data.episodes} episodes of a careless controller on {data.env}.")
    returns = {"log": float(data.returns.mean())}
    for algo, own in {"bc": CLONING, "auto": {}}.items():
        run = offrl.train(algo, data, seed=options.seed, episodes=100, **own)
        if run.interrupted:
            raise KeyboardInterrupt
        returns[algo] = run.scores[0].mean
    return returns


def describe(returns: dict[str, Any]) -> str:
    labels = {"log": "the logged controller", "bc": "its clone (bc)", "auto": "offline RL on its log (auto)"}
    rows = [(f"  {label}", f"{returns[key]:8.1f}") for key, label in labels.items()]
    return f"Mean return, higher is better:\n{shared.table(rows)}"
