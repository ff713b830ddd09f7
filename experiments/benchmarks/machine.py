"""Checks a new machine, and with --workdir writes the outcome as machine.md.

Every learner makes a few updates and agrees with the CPU; a killed run resumes; `auto` scores on the suite in the
default precision as it does on a CPU in float32; and a few methods are timed. The checks run in parallel processes,
and the timings then run one at a time.
"""

import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import offrl
from offrl.devices import cores
from offrl.experiments.benchmarks import benchmark, machine_checks, suite
from offrl.experiments.benchmarks.processes import in_fresh_process
from offrl.experiments.launch import Rows, chosen, launch, save

CHECKS = ("agreement", "resume", "returns", "speed")
# Of how far the updates moved the parameters. Adam takes a full step on a gradient that is only rounding.
MOST_DIFFERENCE = 0.05
MOST_SHORTFALL = 10.0  # normalised points
MOST_WORKERS = 16


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "checks": ",".join(CHECKS),
            "algos": "all",  # of `agreement`
            "logs": "pendulum-random,maze-stitch,cartpole-random",  # of `returns`
            "timed": "iql,iql:32,td3_bc,rebrac,cql,sac_n,dt",  # of `speed`; a number of seeds may follow a name
            "timed_steps": 2000,
            "workers": 0,  # processes at a time; 0 is one for each core
            "cpu_devices": 0,  # if not 0, so many CPU devices stand in for an accelerator
        }
    )


class Workers:
    """Runs functions in fresh processes, on the devices under test or on one CPU device."""

    def __init__(self, config: ConfigDict):
        self._cpu_devices = config.cpu_devices
        self.machine = self.alone(machine_checks.describe)
        self.count = config.workers or min(len(cores()), MOST_WORKERS)
        self._on_cpu = ThreadPoolExecutor(self.count)
        # A TPU serves one process at a time.
        self._on_device = ThreadPoolExecutor(1) if self.machine["platform"] == "tpu" else self._on_cpu

    def alone(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return in_fresh_process(machine_checks.on_devices, self._cpu_devices, function, *arguments)

    def on_device(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self._on_device.submit(self.alone, function, *arguments)

    def on_cpu(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self._on_cpu.submit(in_fresh_process, machine_checks.on_devices, 1, function, *arguments)


def _row(check: str, subject: str, measured: float | str, limit: str = "", passed: bool = True) -> dict[str, Any]:
    shown = measured if isinstance(measured, str) else f"{measured:,.0f}" if measured > 99 else f"{measured:.3g}"
    return {"check": check, "of": subject, "measured": shown, "limit": limit, "passed": "yes" if passed else "NO"}


def _judged(check: str, subject: str, measure: Callable[[], float], limit: float = math.inf) -> dict[str, Any]:
    try:
        value = measure()
    except Exception as error:  # one fault must not hide the others
        return _row(check, subject, " ".join(f"{type(error).__name__}: {error}".split())[:200], passed=False)
    return _row(check, subject, value, f"{limit:g}" if limit < math.inf else "", value <= limit)


def difference(own: Any, reference: Any) -> float:
    """Between two of `machine_checks.moves`, as a share of the second. One that is 0 shows that nothing learned."""
    for fault in (each for each in (own, reference) if isinstance(each, str)):
        raise offrl.OffrlError(fault)
    return float(np.linalg.norm(own - reference) / size) if (size := np.linalg.norm(reference)) else math.inf


def agreement(config: ConfigDict, workers: Workers) -> Callable[[], Rows]:
    known = machine_checks.learners()
    every = list(dict.fromkeys(name for name, _ in known))
    names = chosen("algorithm", config.algos, every, {"all": every})
    cases = [case for case in known if case[0] in names]
    # Each process takes several, since starting one costs as much as a case does.
    shares = [share for index in range(workers.count) if (share := cases[index :: workers.count])]
    futures = [[run(machine_checks.moves, share) for share in shares] for run in (workers.on_device, workers.on_cpu)]

    def measure(index: int) -> float:
        return difference(*(each[index % workers.count].result()[index // workers.count] for each in futures))

    return lambda: [
        _judged("difference from the CPU", " ".join(case), lambda index=index: measure(index), MOST_DIFFERENCE)  # type: ignore[misc]
        for index, case in enumerate(cases)
    ]


def resume(config: ConfigDict, workers: Workers) -> Callable[[], Rows]:
    def measure() -> float:
        with tempfile.TemporaryDirectory() as folder:
            if not workers.on_device(machine_checks.until_killed, folder).exception():
                raise offrl.OffrlError("The run was not killed.")
            return difference(*workers.on_device(machine_checks.resumed_and_whole, folder).result())

    future = ThreadPoolExecutor(1).submit(measure)
    return lambda: [_judged("difference after a kill", "iql", future.result, MOST_DIFFERENCE)]


def returns(config: ConfigDict, workers: Workers) -> Callable[[], Rows]:
    logs = suite.chosen_logs(config.logs)
    own = [workers.on_device(machine_checks.suite_score, log, "auto") for log in logs]
    references = [workers.on_cpu(machine_checks.suite_score, log, "float32") for log in logs]

    def rows() -> Iterator[dict[str, Any]]:
        for log, score, reference in zip(logs, own, references, strict=True):
            if score.exception() or reference.exception():
                yield _judged("score of auto", log, (score if score.exception() else reference).result)
            else:
                least = reference.result() - MOST_SHORTFALL
                yield _row("score of auto", log, score.result(), f"{least:.0f} or more", score.result() >= least)

    return lambda: list(rows())


def speed(config: ConfigDict, workers: Workers) -> Callable[[], Rows]:
    def measure(word: str) -> float:
        own, (algo, _, seeds) = benchmark.get_config(), word.partition(":")
        own.update(steps=config.timed_steps, seeds=int(seeds or 1), settings=json.dumps({"proposals": 10}))
        return float(workers.alone(machine_checks.updates_per_second, algo, own))

    words = config.timed.split(",")
    return lambda: [
        _judged("updates a second", word.replace(":", ", seeds: "), lambda word=word: measure(word))  # type: ignore[misc]
        for word in words
    ]


def markdown(machine: dict[str, str], rows: Rows, seconds: float) -> str:
    """The learners that agree share one line."""
    agreed = [row for row in rows if row["check"] == "difference from the CPU" and row["passed"] == "yes"]
    shown = [row for row in rows if row not in agreed]
    if agreed:
        worst = max(agreed, key=lambda row: float(row["measured"]))
        shown.insert(0, worst | {"of": f"{len(agreed)} learners, at most ({worst['of']})"})
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in shown)]
    table = "".join(f"| {' | '.join(cell.replace('|', '/') for cell in line)} |\n" for line in lines)
    return "{devices}, with {precision} as the default; {release}.".format(**machine) + (
        f" The check took {seconds / 60:.1f} minutes.\n\n{table}"
    )


def run(config: ConfigDict, workdir: Path | None) -> Rows:
    names, began = chosen("check", config.checks, CHECKS), time.monotonic()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or the first process takes the GPU's memory
    workers = Workers(config)
    if workers.machine["platform"] == "cpu" and not config.cpu_devices:
        raise offrl.OffrlError("JAX finds no accelerator; install the extra cuda or tpu, or set cpu_devices=2.")
    print(f"Checking {workers.machine['devices']}.", file=sys.stderr)
    # All begin at once, the longest first. `speed` begins when its rows are asked for, after all the others'.
    waits = {
        check.__name__: check(config, workers)
        for check in (returns, resume, agreement, speed)
        if check.__name__ in names
    }
    rows = [row for name in CHECKS if name in waits for row in waits[name]()]
    if workdir is not None:
        save(markdown(workers.machine, rows, time.monotonic() - began).encode(), workdir / "machine.md")
    return rows


def failure(rows: Rows) -> str | None:
    failed = [f"{row['check']} ({row['of']})" for row in rows if row["passed"] != "yes"]
    return f"{len(failed)} of {len(rows)} checks failed; the first is the {failed[0]}." if failed else None


if __name__ == "__main__":
    launch(run, get_config(), failure)
