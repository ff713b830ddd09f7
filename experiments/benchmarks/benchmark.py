"""Updates per second, start-up time and peak memory of `offrl.train`, on random data.

Each measurement is a fresh process. Updates per second are summed over seeds, leave out the first round, and
include sampling and logging. Start-up runs from the process's launch to the end of its first round, less the
time to make the data and the round's own updates. `act_ms` is one step of an evaluation of 20 episodes, without the
environment, and `arithmetic` gives the ceiling. With `d3rlpy_python`, d3rlpy takes turns with it on the same work.
"""

import importlib
import json
import math
import statistics
import subprocess
import time
import timeit
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import offrl
from offrl.algos import registry
from offrl.data.sampling import FRESH
from offrl.devices import use_compilation_cache, use_cpu_cores
from offrl.experiments.benchmarks import arithmetic
from offrl.experiments.benchmarks.processes import in_fresh_process, peak_memory_mb
from offrl.experiments.launch import Rows, launch

EPISODE_STEPS, ACTING_ROWS = 1000, 20
TRANSFORMER = {"context_size": 10, "num_heads": 1, "num_layers": 2, "hidden_sizes": [64], "attn_dropout": 0.0}
# By kind of action and our name: d3rlpy's name, and its settings that make its work equal to our default's.
D3RLPY: dict[str, dict[str, tuple[str, dict[str, Any]]]] = {
    registry.CONTINUOUS: {
        "awac": ("AWAC", {}),
        "bc": ("BC", {}),
        "bear": ("BEAR", {"warmup_steps": 0, "n_target_samples": 5, "n_mmd_action_samples": 5}),
        "cal_ql": ("CalQL", {"n_action_samples": 3}),
        "cql": ("CQL", {"n_action_samples": 3}),
        "dt": ("DecisionTransformer", TRANSFORMER),
        "iql": ("IQL", {}),
        "rebrac": ("ReBRAC", {"critic_layer_norm": True}),
        "sac": ("SAC", {}),
        "td3": ("TD3", {}),
        "td3_bc": ("TD3PlusBC", {}),
    },
    registry.DISCRETE: {
        "bc": ("DiscreteBC", {}),
        "bcq": ("DiscreteBCQ", {}),
        "cql": ("DiscreteCQL", {}),
        "dqn": ("DoubleDQN", {}),
        "sac": ("DiscreteSAC", {"n_critics": 2}),
    },
}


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
            "cache": False,  # the commands' compilation cache, which is warm from the second repeat on
            "env": "",  # of the same shapes, such as HalfCheetah-v5, for ten evaluations of 20 episodes
            "settings": "{}",  # more of them, such as {"proposals": 10}, for the algorithms that have them
            "d3rlpy_python": "",  # of an environment that has d3rlpy
            "d3rlpy_steps": 300,
        }
    )


def random_log(config: ConfigDict) -> offrl.Dataset:
    rng, rows = np.random.default_rng(0), config.rows
    return offrl.Dataset.from_arrays(
        observations=rng.standard_normal((rows, config.observation_size), np.float32),
        actions=rng.integers(config.action_size, size=rows)
        if config.discrete
        else np.tanh(rng.standard_normal((rows, config.action_size), np.float32)),
        rewards=rng.standard_normal(rows, np.float32),
        timeouts=np.arange(1, rows + 1) % EPISODE_STEPS == 0,
    )


def timed_run(algo: str, data: offrl.Dataset, config: ConfigDict) -> offrl.Run:
    asked = {name: config[name] for name in ("batch_size", "hidden_sizes", "precision")} | json.loads(config.settings)
    own = registry.resolve(algo, data.action_space.kind).Config
    settings = {name: value for name, value in asked.items() if hasattr(own, name)}
    options = {"seeds": config.seeds, "round_updates": config.round_updates, "progress": False}
    run = offrl.train(algo, data, config.steps, config=settings, env=config.env or None, **options)
    if run.result["timings"]["updates_per_second"] is None:
        raise offrl.OffrlError("The run ended within its first round; raise --config.steps.")
    return run


def measure(algo: str, config: ConfigDict, launched: float) -> dict[str, float]:
    before_data = time.time()
    data = random_log(config)
    data_seconds = time.time() - before_data
    use_cpu_cores(config.seeds)
    if config.cache:
        use_compilation_cache()
    importlib.import_module(offrl.train.__module__)  # it loads lazily, and counts as start-up
    imported = time.time()
    run = timed_run(algo, data, config)
    timings = run.result["timings"]
    training = config.seeds * config.steps / timings["updates_per_second"]
    compiling = timings["first_round_seconds"] + timings["later_rounds_seconds"] - training
    return {
        "updates_per_second": timings["updates_per_second"],
        "startup_seconds": imported - launched - data_seconds + timings["setup_seconds"] + compiling,
        "of_which_compiling": compiling,
        **({"run_over_training": 1 + timings["evaluation_seconds"] / training} if config.env else {}),
        "peak_memory_mb": peak_memory_mb(),
        "data_mb": data.nbytes / 1e6,
        "act_ms": 1000 * acting_seconds(run.policies[0], data.observations[:ACTING_ROWS]),
        "share_of_ceiling": timings["updates_per_second"] / arithmetic.ceiling(run),
    }


def acting_seconds(policy: offrl.Policy, observations: np.ndarray) -> float:
    return statistics.median(timeit.repeat(lambda: policy.act(observations), number=1, repeat=5))


def measure_d3rlpy(algo: str, config: ConfigDict) -> float:
    if (peer := D3RLPY[registry.DISCRETE if config.discrete else registry.CONTINUOUS].get(algo)) is None:
        return math.nan
    request = json.dumps([*peer, config.to_dict() | {"steps": config.d3rlpy_steps}])
    # Isolated, so that the modules beside the script hide none of d3rlpy's.
    command = [config.d3rlpy_python, "-I", str(Path(__file__).with_name("d3rlpy_timer.py")), request]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise offrl.OffrlError(f"d3rlpy failed on {algo}: {done.stderr[-300:]}")
    return float(done.stdout.split()[-1])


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
            results.append(in_fresh_process(measure, algo, config, time.time()))
            if config.d3rlpy_python:
                results[-1]["d3rlpy_updates_per_second"] = measure_d3rlpy(algo, config)
    return [
        {"algo": algo, **{name: statistics.median(result[name] for result in results) for name in results[0]}}
        for algo, results in measured.items()
    ]


if __name__ == "__main__":
    launch(run, get_config())
