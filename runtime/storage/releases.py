"""What a run's record says about the software, and what it takes to resume it under a later release."""

import contextlib
import functools
import importlib.metadata
import platform
from collections.abc import Mapping
from typing import Any

PACKAGES = ("offrl", "jax", "jaxlib", "flax", "optax", "distrax", "numpy", "gymnasium", "mujoco")
TRACING = ("offrl", "jax", "flax", "optax", "distrax")  # under other versions, the same code is another program
UNRECORDED = {1: "offrl 0.1.0", 2: "offrl 0.2.0 or 0.3.0"}  # by the format of the run

# Values that were once the default, or a preset's, for every algorithm or for one with one kind of action.
_IQL: dict[str, list[Any]] = {
    "actor_learning_rate": [3e-4],
    "critic_learning_rate": [3e-4],
    "beta": [3.0],
    "reward_scaling": ["return_range", "rms"],
    "target_rate": [0.005],
}
FORMER_DEFAULTS: dict[tuple[str, str] | None, dict[str, list[Any]]] = {
    None: {"precision": ["float32"], "reward_scaling": ["rms"]},
    ("iql", "continuous"): _IQL,
    ("iql", "discrete"): _IQL,
    ("cql", "continuous"): {
        "actor_learning_rate": [1e-4],
        "critic_learning_rate": [3e-4],
        "hidden_sizes": [[256, 256, 256]],
        "proposals": [10],
    },
    ("rebrac", "continuous"): {"late_layer_norm": [False], "actor_leads": [False]},
    ("mpc", "continuous"): {"planning_members": [0]},
    ("mpc", "discrete"): {"planning_members": [0]},
}


@functools.cache
def _installed() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def versions() -> dict[str, str]:
    return dict(_installed())


def current() -> str:
    return ", ".join(f"{name} {versions().get(name)}" for name in TRACING)


def of_run(saved: Mapping[str, Any]) -> str:
    """The release that last trained the run that this config.json describes."""
    return str(saved.get("release") or UNRECORDED.get(saved["format"]))


def changed_since(saved: Mapping[str, Any]) -> bool:
    """Whether another release began the run."""
    return of_run(saved) != current() or bool(saved.get("release_changes"))


def former_defaults(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in which a run has the default of an earlier release that began it. The same call resumes it."""
    if not changed_since(saved):
        return {}
    former = FORMER_DEFAULTS[None] | _own_former_defaults(saved)
    return {name: value for name, value in stored_settings(saved).items() if value in former.get(name, ())}


def stored_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A run or a policy from before one of its algorithm's settings behaved as that setting's first value does."""
    return {name: values[0] for name, values in _own_former_defaults(saved).items()} | dict(saved["config"])


def _own_former_defaults(saved: Mapping[str, Any]) -> dict[str, list[Any]]:
    return FORMER_DEFAULTS.get((saved["algorithm"], saved["codec"]["actions"]["kind"]), {})


def note(change: Mapping[str, Any]) -> str:
    return f"The release changed at step {change['step']:,}, from {change['from']} to {change['to']}."
