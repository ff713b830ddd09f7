"""Updates per second, start-up time and peak memory of `offrl.train`, on random data.

Each measurement is a fresh process. Updates per second are summed over seeds, leave out the first round, and
include sampling and logging. Start-up runs from the process's launch to the end of its first round, less the
time to make the data and the round's own updates.
"""

import json
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import offrl
from offrl.algos import registry
from offrl.data.sampling import FRESH
from offrl.devices import use_cpu_cores
from offrl.experiments.launch import Rows, launch

EPISODE_STEPS = 1000


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "algos": "iql",  # names separated by commas, or "all" that learn from a log of this kind of action
            "discrete": False,
            "seeds": 1,
            "steps": 2000,
            "repeats": 3,
            "rows": 1_000_000,
            "observation_size": 17,
            "action_size": 6,
            "batch_size": 256,
            "hidden_sizes": (256, 256),
            "precision": "auto",
            "round_updates": 100,
            "settings": "{}",  # more of them, such as {"proposals": 10}, for the algorithms that have them
        }
    )


def random_log(config: ConfigDict) -> "offrl.Dataset":
    rng, rows = np.random.default_rng(0), config.rows
    return offrl.Dataset.from_arrays(
        observations=rng.standard_normal((rows, config.observation_size), np.float32),
        actions=rng.integers(config.action_size, size=rows)
        if config.discrete
        else np.tanh(rng.standard_normal((rows, config.action_size), np.float32)),
        rewards=rng.standard_normal(rows, np.float32),
        timeouts=np.arange(1, rows + 1) % EPISODE_STEPS == 0,
    )


def peak_memory_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure(algo: str, config: ConfigDict, launched: float) -> dict[str, float]:
    before_data = time.time()
    data = random_log(config)
    data_seconds = time.time() - before_data
    use_cpu_cores(config.seeds)
    train = offrl.train
    imported = time.time()
    asked = {name: config[name] for name in ("batch_size", "hidden_sizes", "precision")} | json.loads(config.settings)
    own = registry.resolve(algo, data.action_space.kind).Config
    settings = {name: value for name, value in asked.items() if hasattr(own, name)}
    options = {"seeds": config.seeds, "round_updates": config.round_updates, "progress": False}
    run = train(algo, data, config.steps, config=settings, **options)
    timings = run.result["timings"]
    if timings["updates_per_second"] is None:
        raise offrl.OffrlError("The run ended within its first round; raise --config.steps.")
    compiling = timings["first_round_seconds"] + timings["later_rounds_seconds"]
    compiling -= config.seeds * config.steps / timings["updates_per_second"]
    return {
        "updates_per_second": timings["updates_per_second"],
        "startup_seconds": imported - launched - data_seconds + timings["setup_seconds"] + compiling,
        "of_which_compiling": compiling,
        "peak_memory_mb": peak_memory_mb(),
        "data_mb": data.nbytes / 1e6,
    }


def algo_names(config: ConfigDict) -> list[str]:
    if config.algos != "all":
        return config.algos.split(",")
    return learners_from_logs(registry.DISCRETE if config.discrete else registry.CONTINUOUS)


def learners_from_logs(kind: str) -> list[str]:
    found = [registry.resolve(name, kind) for name in registry.names() if kind in registry.kinds(name)]
    return [each.name for each in found if each.update and not each.sampling(registry.make_config(each)).uses(FRESH)]


def run(config: ConfigDict, workdir: Path | None) -> Rows:
    measured: dict[str, list[dict[str, Any]]] = {algo: [] for algo in algo_names(config)}
    # Algorithms take turns, so that a machine's drift falls on all alike.
    for _ in range(config.repeats):
        for algo, results in measured.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results.append(process.submit(measure, algo, config, time.time()).result())
    return [
        {"algo": algo, **{name: statistics.median(result[name] for result in results) for name in results[0]}}
        for algo, results in measured.items()
    ]


if __name__ == "__main__":
    launch(run, get_config())
