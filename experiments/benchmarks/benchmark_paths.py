"""Seconds and peak memory of every reader, estimator and command, through Python and the command line.

Each path has a fresh process, and random logs of each size in `rows`. `first` is its first call in Python, with
imports and compiling, and `again` the same call once more. `command` runs from launch to exit, with the compilation
cache that the first call left. `collect` writes its log only as a command.
Whatever trains takes `steps` updates, so that time follows the size of the log.

`ratio` sets a call beside the least that it could take, in alternation: Arrow's own read of a text file, or one
environment's bare stepping.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import offrl
from offrl.devices import use_compilation_cache
from offrl.experiments.benchmarks.processes import in_fresh_process, peak_memory_mb
from offrl.experiments.launch import Rows, chosen, launch

FEATURES, ACTIONS = 17, 6
ENV, ENV_STEPS = "Pendulum-v1", 200
ROLES = 'observations = ["x*"]\naction = "a"\nreward = "r"\nepisode = "id"\nterminal = true\npropensity = "p"\n'
LOG = "--dataset=log.parquet --columns=roles.toml"
ESTIMATORS = "is wis pdis wpdis dr wdr magic fqe model mis dual_dice gen_dice best_dice"

# From the name of a new file or folder to the call that may write it, and the command, which writes `out`.
type Timed = tuple[Callable[[str], Any] | None, str]


def get_config() -> ConfigDict:
    return ConfigDict({"paths": "all", "rows": (50_000, 500_000), "episode_steps": 100, "steps": 100, "repeats": 3})


def write_inputs(folder: Path, rows: int, episode_steps: int) -> None:
    import h5py
    import pandas as pd

    rng, episodes = np.random.default_rng(0), np.arange(rows) // episode_steps
    arrays = {
        "observations": rng.standard_normal((rows, FEATURES), np.float32),
        "actions": rng.integers(ACTIONS, size=rows),
        "rewards": rng.standard_normal(rows, np.float32),
        "timeouts": np.diff(episodes, append=-1) != 0,
    }
    table = pd.DataFrame(arrays["observations"]).add_prefix("x")
    table = table.assign(a=arrays["actions"], r=arrays["rewards"], id=episodes, p=1 / ACTIONS)
    with contextlib.chdir(folder), h5py.File("log.hdf5", "w") as file:
        file.update(arrays)
        np.savez("log.npz", **arrays)  # type: ignore[arg-type]
        offrl.Dataset.from_arrays(**arrays, next_observations=np.roll(arrays["observations"], -1, 0)).save("log.minari")
        table.to_csv("log.csv", index=False)
        table.to_parquet("log.parquet")
        table.to_json("log.jsonl", orient="records", lines=True)
        Path("roles.toml").write_text(ROLES)
        offrl.train("bc", log(), 1, workdir="run", progress=False).policies[0].with_mode("sample").save("policy")
        offrl.fit_dynamics(log(), {"model_steps": 1}, progress=False).save("model")
        offrl.train("bc", offrl.collect("random", ENV, 2), 1, progress=False).policies[0].save("player")


def log() -> offrl.Dataset:
    return offrl.load("log.parquet", "roles.toml")


def paths(rows: int, steps: int) -> dict[str, Timed]:
    def reader(name: str, roles: str | None = None) -> Timed:
        flags = f"--dataset={name}" + (f" --columns={roles}" if roles else "")
        return lambda _: offrl.load(name, roles), f"inspect {flags}"

    def estimator(name: str) -> Timed:
        options: dict[str, Any] = {"config": {"steps": steps}} if name in ("wdr", "fqe") else {}
        flags = f"--steps={steps}" if options else ""
        if name == "model":
            options, flags = {"dynamics": "model"}, "--dynamics=model"
        return (
            lambda _: offrl.estimate(policy(), log(), name, **options),
            f"ope --policy=policy {LOG} --estimators={name} {flags}",
        )

    def policy(name: str = "policy") -> offrl.Policy:
        return offrl.load_policy(name)

    episodes = max(1, rows // ENV_STEPS)
    playing, training = f"--policy=player --env={ENV} --episodes={episodes}", f"--steps={steps} --workdir=out"
    return {
        **{kind: reader(f"log.{kind}") for kind in ("hdf5", "npz", "minari")},
        **{kind: reader(f"log.{kind}", "roles.toml") for kind in ("parquet", "csv", "jsonl")},
        **{name: estimator(name) for name in ESTIMATORS.split()},
        "train": (lambda out: offrl.train("iql", log(), steps, workdir=out), f"train --algo=iql {LOG} {training}"),
        "finetune": (
            lambda out: offrl.finetune("run", log(), steps, new_share=1, workdir=out),
            f"finetune --run=run {LOG} --new_share=1 {training}",
        ),
        "sweep": (
            lambda out: offrl.sweep(["bc", "cql"], ["log.hdf5"], out, steps=steps),
            f"sweep --algos=bc,cql --datasets=log.hdf5 {training}",
        ),
        "fit_dynamics": (
            lambda out: offrl.fit_dynamics(log(), {"model_steps": steps}).save(out),
            f"fit_dynamics {LOG} --config.model_steps={steps} --output=out",
        ),
        "select": (
            lambda out: offrl.select(log(), budget_minutes=0.25, workdir=out),
            f"select {LOG} --budget_minutes=0.25 --workdir=out",
        ),
        "evaluate": (lambda _: offrl.evaluate(policy("player"), ENV, episodes), f"evaluate {playing}"),
        "collect": (
            lambda _: offrl.collect(policy("player"), ENV, episodes),
            f"collect {playing} --output=out",
        ),
        "act": (
            lambda out: offrl.act(policy(), "log.csv", f"{out}.csv"),
            "act --policy=policy --input=log.csv --output=out.csv",
        ),
        "act_row": (lambda _: act_on_a_row(policy()), ""),
        "help": (None, "--help"),
        "algos": (None, "algos"),
        "mistake": (None, "train --stepz=1"),
        "export": (
            lambda out: offrl.export(policy(), out, "stablehlo"),
            "export --policy=policy --format=stablehlo --output=out",
        ),
        "report": (lambda out: offrl.report("run", out), "report run --output=out"),
    }


def act_on_a_row(policy: offrl.Policy) -> None:
    """So often that the seconds are one decision's milliseconds."""
    import pandas as pd

    row = pd.read_csv("log.csv", nrows=1)
    for _ in range(1000):
        policy.act(row)


def floors(rows: int) -> dict[str, Callable[[], Any]]:
    import gymnasium
    from pyarrow import csv, json

    def stepping() -> None:
        env, action = gymnasium.make(ENV), np.zeros(1, np.float32)
        for _ in range(max(1, rows // ENV_STEPS)):
            env.reset()
            for _ in range(ENV_STEPS):
                env.step(action)

    texts = {"csv": lambda: csv.read_csv("log.csv"), "jsonl": lambda: json.read_json("log.jsonl")}
    return {**texts, "evaluate": stepping, "collect": stepping}


def seconds_of(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def measure(name: str, inputs: Path, rows: int, steps: int, repeats: int) -> dict[str, Any]:
    call, command = paths(rows, steps)[name]
    found: dict[str, Any] = dict.fromkeys(["first", "again", "ratio", "command", "peak_memory_mb"])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for each in inputs.iterdir():
            Path(each.name).symlink_to(each)
        os.environ["XDG_CACHE_HOME"] = folder
        if call:
            found["first"] = seconds_of(use_compilation_cache) + seconds_of(call, "first")
            found |= {"peak_memory_mb": peak_memory_mb(), "again": seconds_of(call, "again")}
        if call and (floor := floors(rows).get(name)):
            found["ratio"] = statistics.median(seconds_of(call, "") / seconds_of(floor) for _ in range(repeats))
        if command:
            words = [sys.executable, "-m", "offrl", *command.split()]
            found["command"] = seconds_of(subprocess.run, words, check=name != "mistake", stdout=subprocess.DEVNULL)
    return {"path": name, "rows": rows, **found}


def run(config: ConfigDict, workdir: Path | None) -> Rows:
    known = list(paths(1, 1))
    names, rows = chosen("path", config.paths, known, {"all": known}), []
    for size in config.rows:
        with tempfile.TemporaryDirectory() as inputs:
            in_fresh_process(write_inputs, Path(inputs), size, config.episode_steps)
            for name in names:
                rows.append(in_fresh_process(measure, name, Path(inputs), size, config.steps, config.repeats))
                print(rows[-1], file=sys.stderr)
    return sorted(rows, key=lambda row: names.index(row["path"]))


if __name__ == "__main__":
    launch(run, get_config())
