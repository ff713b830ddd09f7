"""The record of a run that result.json holds: scores, and all that it takes to reproduce them."""

import dataclasses
import itertools
import os
import platform
from typing import Any

import jax

from offrl.nets import precision
from offrl.runtime import workdir
from offrl.runtime.job import Job
from offrl.runtime.loop import Loop
from offrl.runtime.releases import versions
from offrl.runtime.scores import Score

DESCRIBED = (
    "algorithm",
    "dataset",
    "data_hash",
    "env",
    "task",
    "preset",
    "steps",
    "config",
    "finetunes",
    "dynamics",
)


def hardware() -> dict[str, Any]:
    devices = [device.device_kind for device in jax.devices()]
    return {
        "devices": devices,
        "processes": jax.process_count(),
        "machine": platform.machine(),
        "cores": os.cpu_count(),
    }


def make_result(job: Job, loop: Loop, references: tuple[float, float] | None, setup_seconds: float) -> dict[str, Any]:
    description, members = job.description(), loop.history.members
    returns, scores = None, []
    if loop.episode_returns is not None:
        returns = [float(episodes.mean()) for episodes in loop.episode_returns]
        for settings, pairs in itertools.groupby(zip(members, returns, strict=True), lambda pair: pair[0].settings):
            scores.append(
                {"settings": settings, **dataclasses.asdict(Score.of([value for _, value in pairs], references))}
            )
    steady = loop.seconds["later_rounds"]
    return {
        "format": workdir.FORMAT,
        **{key: description[key] for key in DESCRIBED},
        "step": loop.population.step,
        "interrupted": loop.interrupted,
        "checkpoint": "lowest held-out loss" if job.sampling.patience else "last",
        "members": [dataclasses.asdict(member) for member in members],
        "returns": returns,
        "episode_returns": loop.episode_returns and [episodes.tolist() for episodes in loop.episode_returns],
        "scores": scores,
        "reference_scores": references,
        "log_mean_return": float(job.data.returns.mean()) if job.logged and job.data.rewards is not None else None,
        "data": job.data.summary() if job.logged else None,
        "precision": precision.resolved(getattr(job.blueprint.config, "precision", "float32")),
        "notes": [*job.notes, *loop.history.alarms.values()],
        "diagnostics": loop.history.diagnostics(),
        "versions": versions(),
        "hardware": hardware(),
        "timings": {
            "setup_seconds": setup_seconds,
            **{f"{phase}_seconds": seconds for phase, seconds in loop.seconds.items()},
            "updates_per_second": len(members) * loop.later_steps / steady if steady else None,
        },
    }
