"""Opens a job's loop, at its start or at its workdir's checkpoint, and keeps the run's record true."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

from offrl.data.errors import OffrlError, OffrlWarning
from offrl.runtime import releases, unused_settings, workdir
from offrl.runtime.job import Job
from offrl.runtime.loop import Loop, Schedule
from offrl.runtime.population import Population
from offrl.runtime.solved import Solved

type Record = dict[str, Any]


def open_loop(
    stack: contextlib.ExitStack, job: Job, schedule: Schedule, folder: Path | None, saved: Record | None
) -> Loop:
    """`saved` describes the run that the folder held. Code can be compared only within a release."""
    checkpoints = folder and folder / workdir.CHECKPOINTS
    if new := not (folder and _has_learned(folder)):
        unused_settings.check_encoder(job.blueprint)
    population = Solved(job) if job.blueprint.algorithm.solve else Population(job, folder)
    stack.callback(population.close)
    if new and isinstance(population, Population):
        unused_settings.check_settings(population.program, job.replaced)
    if folder is None or saved is None or releases.of_run(saved) != releases.current():
        return Loop(job, population, schedule, checkpoints)
    if not new and saved.get("program") != population.identity():
        raise workdir.differs(folder, "the algorithm's code")
    loop = Loop(job, population, schedule, checkpoints)
    if not population.host_code_agrees():
        hook = "solve" if isinstance(population, Solved) else "prepare"
        raise workdir.differs(folder, f"the algorithm's code, or in the chance draws of its {hook}")
    return loop


def _has_learned(folder: Path) -> bool:
    """A finished run's checkpoints may have been deleted to save space."""
    return (folder / workdir.CHECKPOINTS).exists() or (folder / workdir.RESULT).exists()


def has_finished(job: Job, folder: Path) -> bool:
    """It refuses a folder that holds another run."""
    if (saved := workdir.holding(folder, job.description())) is None or final_result(job, folder) is None:
        return False
    with contextlib.ExitStack() as stack:
        stack.enter_context(workdir.locked(folder))
        record(job, open_loop(stack, job, Schedule(1, 1, 1, 1), folder, saved), folder, saved)
    return True


def final_result(job: Job, folder: Path, step: int | None = None) -> Record | None:
    """The stored result, unless it lacks the scores that this job would give it."""
    result = workdir.read_result(folder, step)
    return result if result and (result["returns"] is not None or job.env is None) else None


def check_scoring(folder: Path, result: Record, episodes: int, references: tuple[float, float] | None) -> None:
    """A run has one score, so a request for another is refused."""
    same_references = references is None or list(references) == result["reference_scores"]
    if len(result["episode_returns"][0]) != episodes or not same_references:
        raise OffrlError(
            f"{folder} holds a run that was scored with other episodes or reference_scores; score its policies anew "
            "with evaluate, or choose another workdir."
        )


def record(job: Job, loop: Loop, folder: Path, saved: Record | None) -> list[Record]:
    """Notes the program and the release, so that later edits are told. Returns each change of release so far."""
    description, changes = job.description(), list((saved or {}).get("release_changes", ()))
    if saved is not None:
        if saved["env"]:  # `holding` has refused any other
            description |= {"env": saved["env"], "task": saved.get("task") or description["task"]}
        if releases.of_run(saved) != releases.current() and _has_learned(folder):
            changes.append({"step": loop.population.step, "from": releases.of_run(saved), "to": releases.current()})
            if not job.blueprint.algorithm.builtin:
                message = f"{folder} was stored by {releases.of_run(saved)}; your code is taken to be unchanged since."
                warnings.warn(message, OffrlWarning, stacklevel=4)
    workdir.write_config(folder, description | {"program": loop.population.identity(), "release_changes": changes})
    return changes
