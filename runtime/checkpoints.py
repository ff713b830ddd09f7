"""Orbax checkpoints of named arrays and one JSON record. The two latest are kept."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orbax.checkpoint as ocp

from offrl.data.errors import OffrlError, OffrlWarning
from offrl.runtime import trees


class Checkpoint(NamedTuple):
    step: int
    arrays: dict[str, np.ndarray]
    record: dict[str, Any]


def _manager(folder: Path, read_only: bool) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2,
        enable_async_checkpointing=False,
        read_only=read_only,
        create=not read_only,
        cleanup_tmp_directories=not read_only,
    )
    return ocp.CheckpointManager(folder.absolute(), options=options)


def save(folder: Path, checkpoint: Checkpoint) -> None:
    # Numbered, because names may hold characters that the store reads as paths.
    arrays = {str(number): array for number, array in enumerate(checkpoint.arrays.values())}
    record = {"names": list(checkpoint.arrays), "digest": trees.digest(checkpoint.arrays), **checkpoint.record}
    with _manager(folder, read_only=False) as manager:
        # Only a damaged checkpoint can be this far ahead of a run.
        for step in [step for step in manager.all_steps() if step >= checkpoint.step]:
            manager.delete(step)
        items = ocp.args.Composite(arrays=ocp.args.PyTreeSave(arrays), record=ocp.args.JsonSave(record))
        manager.save(checkpoint.step, args=items, force=True)


def latest(folder: Path) -> Checkpoint | None:
    """The newest checkpoint that is whole."""
    steps = sorted((int(path.name) for path in folder.glob("*") if path.name.isdigit()), reverse=True)
    for step in steps:
        try:
            return _restore(folder, step)
        except Exception as error:  # Orbax and TensorStore have no common error for a damaged file.
            if step == steps[-1]:
                raise OffrlError(f"No checkpoint in {folder} is whole; restore it, or delete it to retrain.") from error
            warnings.warn(f"Checkpoint {step} is damaged; using the one before.", OffrlWarning, stacklevel=2)
    return None


def _restore(folder: Path, step: int) -> Checkpoint:
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
        items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), record=ocp.args.JsonRestore())
        restored = reader.restore(folder.absolute() / str(step), items)
    record = restored["record"]
    arrays = {name: np.asarray(restored["arrays"][str(number)]) for number, name in enumerate(record.pop("names"))}
    if trees.digest(arrays) != record.pop("digest"):
        raise ValueError("The arrays do not match their digest.")
    return Checkpoint(step, arrays, record)
