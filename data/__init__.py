"""Logs: reading, checking, scaling and sampling them. Importing this package does not import JAX.

Its names load on first use, so that a command can report a mistake without waiting for NumPy.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from offrl.data.batch import Batch, Spec
    from offrl.data.dataset import Dataset

__all__ = ["Batch", "Dataset", "Spec"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'offrl.data' has no attribute {name!r}")
    return getattr(importlib.import_module("offrl.data.dataset" if name == "Dataset" else "offrl.data.batch"), name)
