"""Logs: reading, checking, scaling and sampling them. Importing this package does not import JAX."""

from offrl.data.batch import Batch, Spec
from offrl.data.dataset import Dataset

__all__ = ["Batch", "Dataset", "Spec"]
