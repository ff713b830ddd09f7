"""Learn, check and ship decision policies from logged data, in JAX.

Names load on first use, so importing this package imports no JAX and sets none of its options.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from offrl.data import Dataset
    from offrl.data.errors import OffrlError, OffrlWarning
    from offrl.loading import load
    from offrl.runtime.finetuning import finetune
    from offrl.runtime.policy import Policy, load_policy
    from offrl.runtime.rollouts import collect, evaluate
    from offrl.runtime.run import Run, load_run
    from offrl.runtime.training import train

_HOMES = {
    "Dataset": "data",
    "OffrlError": "data.errors",
    "OffrlWarning": "data.errors",
    "Policy": "runtime.policy",
    "Run": "runtime.run",
    "collect": "runtime.rollouts",
    "evaluate": "runtime.rollouts",
    "finetune": "runtime.finetuning",
    "load": "loading",
    "load_policy": "runtime.policy",
    "load_run": "runtime.run",
    "train": "runtime.training",
}
__all__ = [
    "Dataset",
    "OffrlError",
    "OffrlWarning",
    "Policy",
    "Run",
    "collect",
    "evaluate",
    "finetune",
    "load",
    "load_policy",
    "load_run",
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
