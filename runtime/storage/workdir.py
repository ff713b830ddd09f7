"""A run's folder: who may write to it, and whether it holds this very run."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from offrl.data import stores
from offrl.data.errors import OffrlError
from offrl.data.outputs import writable
from offrl.runtime.storage import files
from offrl.runtime.storage.holding import checked, locked

FORMAT = 3
CONFIG, RESULT, METRICS = "config.json", "result.json", "metrics.csv"
CHECKPOINTS, POLICIES, TENSORBOARD, REPLAYS = "checkpoints", "policies", "tensorboard", "replays"
PREPARED, REWARDS, LABELS, KEPT = "prepared", "rewards", "labels", "kept"
SELECTION, REPORT = "selection.json", "report.html"
CONTENT = (RESULT, METRICS, CHECKPOINTS, POLICIES, TENSORBOARD, REPLAYS, PREPARED, REWARDS, LABELS, KEPT)
REREAD = " (if the log is the same, its release read it otherwise, and the changelog has the options that do)"
IDENTITY = {
    "algorithm": "the algorithm",
    "data_hash": "the data",
    "actions": "the action space",
    "config": "config",
    "members": "the seeds or the sweep",
    "steps": "steps",
    "round_updates": "round_updates",
    "shards": "the number of shards, which follows from memory_budget_mb",
    "collected_in": "the environment",
    "finetunes": "the run that it continues, the new data, new_share, warmup or fallback",
    "started_from": "start_from or start_parts",
    "held_out": "held_out",
    "dynamics": "the dynamics model",
    "expert": "the expert",
}


def read_config(folder: Path) -> dict[str, Any]:
    return files.read_versioned(folder / CONFIG, "run", FORMAT)


def write_config(folder: Path, description: dict[str, Any]) -> None:
    files.write_json(folder / CONFIG, {**description, "format": FORMAT})


def read_result(folder: Path, step: int | None = None) -> dict[str, Any] | None:
    """The result that the run wrote when it finished, if that was at this step."""
    result = files.read_versioned(folder / RESULT, "run", FORMAT) if (folder / RESULT).exists() else None
    return result if result and step in (None, result["step"]) else None


def of_a_run(name: PurePosixPath) -> bool:
    return not name.parts or name.parts[0] in (CONFIG, SELECTION, *CONTENT)


def is_record(name: PurePosixPath) -> bool:
    """Whether a report reads this file."""
    return name.name in (CONFIG, RESULT, METRICS, SELECTION, REPORT)


def description_at(workdir: str | os.PathLike[str] | None) -> dict[str, Any] | None:
    """That of the run in a workdir, which need not exist and is not held."""
    if workdir is not None and stores.is_url(workdir):
        workdir = stores.Copy(workdir, lambda name: str(name) == CONFIG).folder
    return stored(folder) if workdir is not None and (folder := checked(workdir)).exists() else None


def stored(folder: Path) -> dict[str, Any] | None:
    """The description of the run in a folder. Without one, the folder may hold nothing that a run would replace."""
    writable(folder / CONFIG, "run", lambda path: files.holds_keys(path, "format", "data_hash", "members"))
    if (folder / CONFIG).exists():
        return read_config(folder)
    for name in (*CONTENT, SELECTION):
        writable(folder / name, "run")
    return None


@contextlib.contextmanager
def claimed(folder: Path, description: dict[str, Any]) -> Iterator[dict[str, Any] | None]:
    """Holds a folder that is free of runs, or has the one described. It yields what `holding` returns."""
    holding(folder, description)
    with locked(folder):
        if (saved := holding(folder, description)) is None:
            write_config(folder, description)
        try:
            yield saved
        except Exception as error:
            # A run that failed before it learned anything must not block the corrected one.
            if saved is None and not (folder / CHECKPOINTS).exists() and not _is_worth_keeping(folder, error):
                for name in (TENSORBOARD, PREPARED, LABELS, KEPT):
                    shutil.rmtree(folder / name, ignore_errors=True)
                for name in (METRICS, CONFIG):
                    (folder / name).unlink(missing_ok=True)
            raise


def _is_worth_keeping(folder: Path, error: Exception) -> bool:
    """An expert's answers always are. A fitted model is, unless the request itself was wrong."""
    answered = any(path.stat().st_size for path in folder.glob(f"{LABELS}/*"))
    return answered or ((folder / PREPARED).exists() and not isinstance(error, OffrlError))


def holding(folder: Path, description: dict[str, Any]) -> dict[str, Any] | None:
    """The stored description if the folder holds this run, and None if it is free. Any other run is refused."""
    if (saved := stored(folder)) is None:
        return None
    wanted = json.loads(json.dumps(description, default=repr))
    if saved["format"] < 3 and saved.get("dynamics") and wanted["dynamics"]:
        wanted["dynamics"] = saved["dynamics"]  # that hash covered bytecode
    differences = [
        difference
        for key, label in IDENTITY.items()
        for difference in _differences(label, saved.get(key), wanted[key], by_key=key == "config")
    ]
    if differences:
        reread = saved["format"] < FORMAT and saved["data_hash"] != wanted["data_hash"]
        raise differs(folder, ", ".join(differences) + REREAD * reread)
    scored = saved if saved["env"] else read_result(folder) or saved
    if wanted["env"] and scored["env"] and (scored.get("task") or scored["env"]) not in (wanted["task"], wanted["env"]):
        raise OffrlError(
            f"{folder} holds a run that was scored in another environment ({scored['env']}); score its policies in "
            "this one with evaluate, or choose another workdir."
        )
    return saved


def differs(folder: Path, what: str) -> OffrlError:
    return OffrlError(f"{folder} holds a run that differs in {what}; choose another workdir.")


def _differences(label: str, saved: Any, wanted: Any, by_key: bool = False) -> Iterator[str]:
    if by_key and isinstance(saved, dict):
        for key in sorted(saved.keys() & wanted.keys()):
            yield from _differences(f"{label}.{key}", saved[key], wanted[key])
    elif saved != wanted:
        values = f" ({saved} there, {wanted} here)"
        yield label + (values if len(values) < 70 else "")
