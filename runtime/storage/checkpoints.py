"""Orbax checkpoints of named arrays and one JSON record. The two latest are kept."""

import shutil
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from offrl.data.errors import OffrlError, OffrlWarning
from offrl.data.outputs import check_room
from offrl.runtime.devices import hosts, trees
from offrl.runtime.storage import holding


class Checkpoint(NamedTuple):
    step: int
    arrays: dict[str, np.ndarray]
    record: dict[str, Any]


def _alone() -> ocp.options.MultiprocessingOptions:
    """Arrays are whole on every host, so Orbax has no other process to wait for."""
    own = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own} if hosts.several() else None)


def _handlers() -> dict[str, Any]:
    arrays = ocp.PyTreeCheckpointHandler(multiprocessing_options=_alone())
    return {"arrays": arrays, "record": ocp.JsonCheckpointHandler(multiprocessing_options=_alone())}


def _manager(folder: Path) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2,
        enable_async_checkpointing=False,
        create=False,
        multiprocessing_options=_alone(),
    )
    return ocp.CheckpointManager(folder.absolute(), options=options, item_handlers=_handlers())


def save(folder: Path, checkpoint: Checkpoint) -> None:
    if not hosts.leads():
        return
    holding.check(folder)
    # Numbered, because names may hold characters that the store reads as paths.
    arrays = {str(number): array for number, array in enumerate(checkpoint.arrays.values())}
    record = {"names": list(checkpoint.arrays), "digest": trees.digest(checkpoint.arrays), **checkpoint.record}
    folder.mkdir(parents=True, exist_ok=True)
    # Orbax would do this on a thread, which outlives an error here.
    for unfinished in folder.glob("*.orbax-checkpoint-tmp*"):
        shutil.rmtree(unfinished)
    check_room(folder, sum(array.nbytes for array in arrays.values()), "checkpoint")
    with _manager(folder) as manager:
        # Only a damaged checkpoint can be this far ahead of a run.
        for step in [step for step in manager.all_steps() if step >= checkpoint.step]:
            manager.delete(step)
        items = ocp.args.Composite(arrays=ocp.args.PyTreeSave(arrays), record=ocp.args.JsonSave(record))
        cure = "free some disk space, and run the same command to resume"
        try:
            manager.save(checkpoint.step, args=items, force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            raise OffrlError(f"Cannot write a checkpoint in {folder} ({error!s:.60}...); {cure}.") from error
    holding.upload(folder)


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
    options = ocp.CompositeOptions(multiprocessing_options=_alone())
    handler = ocp.CompositeCheckpointHandler(composite_options=options, **_handlers())
    with ocp.Checkpointer(handler, multiprocessing_options=_alone()) as reader:
        items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), record=ocp.args.JsonRestore())
        restored = reader.restore(folder.absolute() / str(step), items)
    record = restored["record"]
    arrays = {name: np.asarray(restored["arrays"][str(number)]) for number, name in enumerate(record.pop("names"))}
    if trees.digest(arrays) != record.pop("digest"):
        raise ValueError("The arrays do not match their digest.")
    return Checkpoint(step, arrays, record)
