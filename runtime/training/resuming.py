"""Opens a job's learner, at its start or at its workdir's checkpoint, and keeps the run's record true."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offrl.algos.settings import settings_with_code
from offrl.data.errors import OffrlError, OffrlWarning
from offrl.runtime.devices import hosts
from offrl.runtime.policy import unused_settings
from offrl.runtime.storage import holding, releases, workdir
from offrl.runtime.training.job import Job
from offrl.runtime.training.learner import Learner, Schedule
from offrl.runtime.training.solver import Solver
from offrl.runtime.training.trainer import Trainer

type Record = dict[str, Any]


@contextlib.contextmanager
def opened(
    job: Job, schedule: Schedule, folder: Path | None, saved: Record | None, progress: bool
) -> Iterator[Learner]:
    """`saved` describes the run that the folder held. Code can be compared only within a release."""
    if new := not (folder and _has_learned(folder)):
        unused_settings.check_encoder(job.blueprint)
    solves, config = job.blueprint.algorithm.solve, job.blueprint.config
    learner = Solver(job, schedule, folder) if solves else Trainer(job, schedule, folder, progress)
    with contextlib.closing(learner):
        if new and isinstance(learner, Trainer) and not schedule.eager:
            unused_settings.check_settings(learner.program, job.replaced)
        if folder is None or saved is None or releases.of_run(saved) != releases.current():
            learner.resume()
        else:
            if not new and saved.get("program") != learner.identity():
                raise workdir.differs(folder, " or ".join(["the algorithm's code", *settings_with_code(config)]))
            learner.resume()
            if not learner.host_code_agrees():
                hook = "solve" if solves else "prepare"
                raise workdir.differs(folder, f"the algorithm's code, or in the chance draws of its {hook}")
        if hosts.several() and len(set(hosts.from_each([f"{learner.step:12}{job.data.hash}"]).flat)) > 1:
            raise OffrlError("The processes differ in their data or checkpoint; give all the same, in shared folders.")
        yield learner


def _has_learned(folder: Path) -> bool:
    """A finished run's checkpoints may have been deleted to save space."""
    return (folder / workdir.CHECKPOINTS).exists() or (folder / workdir.RESULT).exists()


def has_finished(job: Job, folder: Path) -> bool:
    """It refuses a folder that holds another run."""
    if (saved := workdir.holding(folder, job.description())) is None or final_result(job, folder) is None:
        return False
    with holding.locked(folder), opened(job, Schedule(), folder, saved, progress=False) as learner:
        record(learner, folder, saved)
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


def record(learner: Learner, folder: Path, saved: Record | None) -> list[Record]:
    """Notes the program and the release, so that later edits are told. Returns each change of release so far."""
    job = learner.job
    description, changes = job.description(), list((saved or {}).get("release_changes", ()))
    if saved is not None:
        if saved["env"]:  # `holding` has refused any other
            description |= {"env": saved["env"], "task": saved.get("task") or description["task"]}
        if releases.of_run(saved) != releases.current() and _has_learned(folder):
            changes.append({"step": learner.step, "from": releases.of_run(saved), "to": releases.current()})
            if not job.blueprint.algorithm.builtin:
                message = f"{folder} was stored by {releases.of_run(saved)}; your code is taken to be unchanged since."
                warnings.warn(message, OffrlWarning, stacklevel=4)
    workdir.write_config(folder, description | {"program": learner.identity(), "release_changes": changes})
    return changes
