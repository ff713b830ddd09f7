"""What `machine` runs in each of its processes."""

import collections
import os
import signal
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

import offrl
from offrl.algos import registry
from offrl.algos.settings import settings_of
from offrl.data.sampling import FRESH
from offrl.experiments.benchmarks import benchmark, suite
from offrl.nets import precision
from offrl.runtime.loop.population import initial_states
from offrl.runtime.storage import releases

UPDATES, SEEDS, SUITE_SEEDS = 8, 2, 3
ENVS = {registry.CONTINUOUS: "Pendulum-v1", registry.DISCRETE: "CartPole-v1"}
# For the learners that have these settings.
SMALL = {"hidden_sizes": (64, 64), "batch_size": 32, "precision": "float32", "rollouts": 64}
SMALL |= {"model_members": 3, "model_hidden_sizes": (32, 32), "model_steps": 20}


def on_devices(cpu_devices: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """With 0, on whatever JAX finds."""
    warnings.simplefilter("ignore", offrl.OffrlWarning)
    if cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    return function(*arguments)


def describe() -> dict[str, str]:
    kinds = collections.Counter(device.device_kind for device in jax.devices())
    return {
        "platform": jax.default_backend(),
        "devices": ", ".join(f"{kind} ({count})" for kind, count in kinds.items()),
        "precision": precision.resolved("auto"),
        "release": releases.current(),
    }


def learners() -> list[tuple[str, str]]:
    """Names and kinds of action. Solvers and trees never leave the host."""
    return [(name, kind) for name, kind in registry.TABLE if registry.resolve(name, kind).update]


def _log(kind: str) -> offrl.Dataset:
    if kind in ENVS:
        return offrl.collect("random", ENVS[kind], episodes=10)
    rng = np.random.default_rng(0)
    actions = np.stack([rng.integers(3, size=200), rng.normal(size=200)], 1)
    ends = np.arange(200) % 20 == 19
    return offrl.Dataset.from_arrays(rng.normal(size=(200, 3)), actions, actions[:, 1], ends, discrete_columns=[0])


def _train(name: str, kind: str, steps: int, **options: Any) -> offrl.Run:
    algorithm = registry.resolve(name, kind)
    config = registry.make_config(algorithm)
    settings = {key: value for key, value in SMALL.items() if key in settings_of(config)}
    if (sampling := algorithm.sampling(config)).uses(FRESH):
        options |= {"env": ENVS[kind], "episodes": 1}
    if sampling.collection.expert_share:
        options["expert"] = lambda observation: int(observation[2] > 0) if kind == registry.DISCRETE else [0.5]
    options |= {"seeds": SEEDS, "config": settings, "round_updates": UPDATES, "progress": False}
    # An accelerator would otherwise round the operands of float32 products.
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        return offrl.train(name, _log(kind), steps, **options)


def _move(run: offrl.Run) -> np.ndarray:
    """How the parameters that act have changed since the run began."""
    blueprint, seeds = run.blueprint, [member.seed for member in run.members]
    first = initial_states(blueprint.algorithm, blueprint.spec, seeds, [blueprint.config] * len(seeds))
    before, after = (
        jax.tree.leaves(list(map(blueprint.algorithm.acting_params, each))) for each in (first, run.states)
    )
    old, new = (np.concatenate(list(map(np.ravel, leaves)), dtype=float) for leaves in (before, after))
    bounded = ~(np.isinf(old) | np.isinf(new))  # a model's limits may be endless
    return new[bounded] - old[bounded]


def moves(cases: list[tuple[str, str]]) -> list[np.ndarray | str]:
    """Of each learner in a few updates, or its error."""
    found: list[np.ndarray | str] = []
    for name, kind in cases:
        try:
            found.append(_move(_train(name, kind, UPDATES)))
        except Exception as error:  # the others are still to be checked
            found.append(f"{type(error).__name__}: {error}")
    return found


def until_killed(folder: str) -> None:
    def kill(shown: Any) -> None:
        if shown.step == 2 * UPDATES:
            while not Path(folder, "checkpoints", str(UPDATES)).exists():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

    _train("iql", registry.CONTINUOUS, 3 * UPDATES, workdir=folder, callback=kill)


def resumed_and_whole(folder: str) -> list[np.ndarray]:
    if not (saved := offrl.load_run(folder)).interrupted:
        raise offrl.OffrlError(f"The run reached step {saved.step}, so there is nothing to resume.")
    return [_move(_train("iql", registry.CONTINUOUS, 3 * UPDATES, workdir=each)) for each in (folder, None)]


def suite_score(log: str, setting: str) -> float:
    run = offrl.train("auto", suite.load(log), seeds=SUITE_SEEDS, config={"precision": setting}, progress=False)
    return float(np.mean([suite.score(log, policy, seed) for seed, policy in enumerate(run.policies)]))


def updates_per_second(algo: str, config: ConfigDict) -> float:
    return float(
        benchmark.timed_run(algo, benchmark.random_log(config), config).result["timings"]["updates_per_second"]
    )
