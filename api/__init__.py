"""Learn, check and ship decision policies from logged data, in JAX.

Names load on first use, so importing this package imports no JAX and sets none of its options.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from offrl.data import Dataset
    from offrl.data.errors import OffrlError, OffrlWarning
    from offrl.envs.jax_env import JaxEnv
    from offrl.loading import load
    from offrl.runtime.deciding import act
    from offrl.runtime.dynamics import Dynamics, fit_dynamics, load_dynamics
    from offrl.runtime.export.exporting import export
    from offrl.runtime.finetuning import finetune
    from offrl.runtime.ope.estimation import estimate
    from offrl.runtime.ope.result import Estimate
    from offrl.runtime.policy import Policy, load_policy
    from offrl.runtime.report.page import report
    from offrl.runtime.rewards import Reward, load_reward
    from offrl.runtime.rollouts import collect, evaluate
    from offrl.runtime.run import Run, load_run
    from offrl.runtime.selection.selecting import Selection, select
    from offrl.runtime.training import train
    from offrl.sweeping import sweep

_HOMES = {
    "Dataset": "data",
    "Dynamics": "runtime.dynamics",
    "Estimate": "runtime.ope.result",
    "JaxEnv": "envs.jax_env",
    "OffrlError": "data.errors",
    "OffrlWarning": "data.errors",
    "Policy": "runtime.policy",
    "Reward": "runtime.rewards",
    "Run": "runtime.run",
    "Selection": "runtime.selection.selecting",
    "act": "runtime.deciding",
    "collect": "runtime.rollouts",
    "estimate": "runtime.ope.estimation",
    "evaluate": "runtime.rollouts",
    "export": "runtime.export.exporting",
    "finetune": "runtime.finetuning",
    "fit_dynamics": "runtime.dynamics",
    "load": "loading",
    "load_dynamics": "runtime.dynamics",
    "load_policy": "runtime.policy",
    "load_reward": "runtime.rewards",
    "load_run": "runtime.run",
    "report": "runtime.report.page",
    "select": "runtime.selection.selecting",
    "sweep": "sweeping",
    "train": "runtime.training",
}
__all__ = [
    "Dataset",
    "Dynamics",
    "Estimate",
    "JaxEnv",
    "OffrlError",
    "OffrlWarning",
    "Policy",
    "Reward",
    "Run",
    "Selection",
    "act",
    "collect",
    "estimate",
    "evaluate",
    "export",
    "finetune",
    "fit_dynamics",
    "load",
    "load_dynamics",
    "load_policy",
    "load_reward",
    "load_run",
    "report",
    "select",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("offrl")
    if name not in _HOMES:
        raise AttributeError(f"module 'offrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"offrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
