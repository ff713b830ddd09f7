"""Score against processor time, compiling included: `auto` at several lengths, beside the peers' stored curves.

Each run has a fresh process and no cache of compiled programs. The peers were timed on one core, so pin this to one.
With `speedups` it instead tells, for each log, how many times sooner `auto` has the best peer's final score.
"""

import statistics
import time
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib import ticker
from ml_collections import ConfigDict

import offrl
from offrl.data.errors import OffrlError
from offrl.experiments import figures, launch
from offrl.experiments.benchmarks import suite
from offrl.experiments.benchmarks.processes import in_fresh_process


def get_config() -> ConfigDict:
    logs = "hopper-medium-expert,walker2d-medium,halfcheetah-replay"
    return ConfigDict({"logs": logs, "steps": "500,2000,8000", "repeats": 3, "episodes": 0, "speedups": False})


def timed(name: str, steps: int, seed: int, episodes: int) -> dict[str, float]:
    data, start = suite.load(name), time.process_time()
    policy = offrl.train("auto", data, steps, seed=seed, progress=False).policies[0]
    return {"seconds": time.process_time() - start, "score": suite.score(name, policy, seed, episodes)}


def speedup(name: str, lengths: list[int], episodes: int) -> dict[str, Any]:
    """Compiling aside, for the first seed and the shortest run that gets there. It is 0 if none does."""
    finals = suite.peers().query("log == @name").groupby("peer").last()
    peer = finals.loc[finals["score"].idxmax()]
    offrl.train("auto", suite.load(name), 100, progress=False)  # compiles
    for steps in lengths:
        if reached := (ours := timed(name, steps, 0, episodes))["score"] >= peer["score"]:
            break
    ratio = reached * (peer["seconds"] - peer["start_seconds"]) / ours["seconds"]
    return {"log": name, "peer": peer.name, "peer_score": peer["score"], "updates": steps, **ours, "speedup": ratio}


def run(config: ConfigDict, workdir: Path | None) -> launch.Rows:
    names, lengths = suite.chosen_logs(config.logs), list(map(int, config.steps.split(",")))
    if config.speedups:
        rows = [speedup(name, lengths, config.episodes) for name in names]
        return [*rows, {"median_speedup": statistics.median(row["speedup"] for row in rows)}]
    peers = suite.peers().query("log in @names").groupby("peer").filter(lambda runs: set(runs["log"]) == set(names))
    if peers.empty:
        raise OffrlError(
            f"No peer has a curve on all of {config.logs}; choose from {', '.join(suite.peers()['log'].unique())}."
        )
    ours = [
        {
            "peer": "offrl auto",
            "log": name,
            "updates": steps,
            **in_fresh_process(timed, name, steps, seed, config.episodes),
        }
        for name in names
        for steps in lengths
        for seed in range(config.repeats)
    ]
    runs = pd.concat([pd.DataFrame(ours), peers]).rename(columns={"peer": "method"})
    curves = runs.groupby(["method", "updates"], sort=False)[["seconds", "score"]].mean().reset_index()
    if workdir is not None:
        figure, (axes,) = figures.grid(["Mean over " + ",\n".join(names)])
        figure.set_size_inches(6.5, 4.4)
        for method, curve in curves.groupby("method", sort=False):
            axes.semilogx(curve["seconds"], curve["score"], "o-", label=method)
        axes.set(xlabel="seconds of one core, compiling included", ylabel="normalised score", ylim=(0, None))
        axes.xaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), minor_formatter=ticker.NullFormatter())
        axes.xaxis.set_major_formatter("{x:g}")
        axes.legend()
        launch.save(figure, workdir / "time_to_policy.png")
    return list(curves.to_dict("records"))


if __name__ == "__main__":
    launch.launch(run, get_config())
