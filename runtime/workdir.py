"""A run's folder: who may write to it, and whether it holds this very run."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from offrl.data.errors import OffrlError
from offrl.runtime import files

FORMAT = 2
CONFIG, RESULT, METRICS = "config.json", "result.json", "metrics.csv"
CHECKPOINTS, POLICIES, TENSORBOARD, REPLAYS = "checkpoints", "policies", "tensorboard", "replays"
PREPARED, REWARDS, LABELS = "prepared", "rewards", "labels"
SELECTION, REPORT = "selection.json", "report.html"
IDENTITY = {
    "algorithm": "the algorithm",
    "source_hash": "the algorithm's code (or the Python that compiled it)",
    "data_hash": "the data",
    "actions": "the action space",
    "config": "config",
    "members": "the seeds or the sweep",
    "steps": "steps",
    "round_updates": "round_updates",
    "shards": "the number of shards, which follows from memory_budget_mb",
    "collected_in": "the environment",
    "finetunes": "the run that it continues, the new data or new_share",
    "held_out": "held_out",
    "dynamics": "the dynamics model",
    "expert": "the expert",
}


def read_config(folder: Path) -> dict[str, Any]:
    return files.read_versioned(folder / CONFIG, "run", FORMAT)


def read_result(folder: Path, step: int | None = None) -> dict[str, Any] | None:
    """The result that the run wrote when it finished, if that was at this step."""
    result = files.read_versioned(folder / RESULT, "run", FORMAT) if (folder / RESULT).exists() else None
    return result if result and step in (None, result["step"]) else None


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and holds it for one process."""
    if folder.is_file():
        raise OffrlError(f"The workdir {folder} is a file; choose a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise OffrlError(f"Another run is writing to {folder}; wait for it, or choose another workdir.") from None
    with lock:
        yield


@contextlib.contextmanager
def claimed(folder: Path, description: dict[str, Any]) -> Iterator[None]:
    """Holds a folder that is free of runs, or has the one described."""
    holds(folder, description)
    with locked(folder):
        if new := not holds(folder, description):
            files.write_json(folder / CONFIG, {"format": FORMAT, **description})
        try:
            yield
        except OffrlError:
            # A run that was refused before it learned anything must not block the corrected one.
            if new and not (folder / CHECKPOINTS).exists():
                for name in (TENSORBOARD, PREPARED):
                    shutil.rmtree(folder / name, ignore_errors=True)
                for name in (METRICS, CONFIG):
                    (folder / name).unlink(missing_ok=True)
            raise


def holds(folder: Path, description: dict[str, Any]) -> bool:
    """Whether the folder holds this run. If it holds anything else that would be overwritten, this raises."""
    if not (folder / CONFIG).exists():
        for name in (RESULT, METRICS, CHECKPOINTS, POLICIES, TENSORBOARD, REPLAYS, PREPARED, REWARDS, SELECTION):
            if (folder / name).exists():
                raise OffrlError(f"{folder} holds a {name} that no offrl run describes; choose another workdir.")
        return False
    saved, wanted = read_config(folder), json.loads(json.dumps(description, default=repr))
    differences = [
        difference
        for key, label in IDENTITY.items()
        for difference in _differences(label, saved.get(key), wanted[key], by_key=key == "config")
    ]
    if differences:
        raise OffrlError(f"{folder} holds a run that differs in {', '.join(differences)}; choose another workdir.")
    return True


def _differences(label: str, saved: Any, wanted: Any, by_key: bool = False) -> Iterator[str]:
    if by_key and isinstance(saved, dict):
        for key in sorted(saved.keys() & wanted.keys()):
            yield from _differences(f"{label}.{key}", saved[key], wanted[key])
    elif saved != wanted:
        values = f" ({saved} there, {wanted} here)"
        yield label + (values if len(values) < 70 else "")
