"""Runs a sweep's cells as jobs of a submitit executor, and says in one line why each that failed did."""

import contextlib
import hashlib
import io
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from offrl.data.errors import OffrlError
from offrl.data.outputs import cache_folder, made_cache_folder

QUEUE_SECONDS = 30  # between two looks at Slurm's queue


class Failure(Exception):
    """Any error of a cell, in one line. submitit hands back only the text of a traceback, which then ends in it."""


@contextlib.contextmanager
def failing_plainly() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Failure(" ".join(f"{type(error).__name__}: {error}".split())[:500]) from error


def check_none_queued(sweep: Path) -> None:
    """Jobs outlive the command that submitted them."""
    if _listing(sweep).exists() and (alive := {*_listing(sweep).read_text().split()} & (_queued() or set())):
        array = min(alive).partition("_")[0]
        raise OffrlError(f"Job {array} is still at work on {sweep}; wait for it, or stop it with scancel {array}.")


def run(cells: Sequence[Callable[[], None]], executor: Any, sweep: Path) -> list[str | None]:
    """Each cell's failure, with the path of its job's log."""
    from submitit import SlurmJob
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    try:
        with contextlib.redirect_stderr(io.StringIO()):  # submitit prints what it then raises
            jobs = executor.submit_array(cells)
    except (FailedJobError, FailedSubmissionError) as error:
        raise OffrlError(f"Cannot submit the jobs: {str(error).strip().rpartition('\n')[2]}") from None
    if isinstance(jobs[0], SlurmJob):
        made_cache_folder()
        _listing(sweep).write_text(" ".join(job.job_id for job in jobs))
        print(f"Waiting for job {jobs[0].job_id.partition('_')[0]}.", file=sys.stderr)
        _wait(jobs)
    else:
        for job in jobs:
            job.wait()
    return [(cause := _cause(job)) and f"{cause} (log: {job.paths.stderr})" for job in jobs]


def _wait(jobs: list[Any]) -> None:
    """submitit learns of a killed job through `sacct`, which not every cluster has, so the queue is asked first."""
    while jobs:
        queued = _queued()
        # Also the time in which a shared disk comes to show the result of a job that has left the queue.
        for _ in range(QUEUE_SECONDS):
            if jobs := [job for job in jobs if not job.paths.result_pickle.exists()]:
                time.sleep(1)
        jobs = [job for job in jobs if (not job.done() if queued is None else job.job_id in queued)]


def _cause(job: Any) -> str | None:
    if not job.paths.result_pickle.exists():
        return "it was killed, or could not start"
    if (failure := job.exception()) is None:
        return None
    told = re.findall(rf"(?m)^{re.escape(__name__)}\.{Failure.__name__}: (.*)", str(failure))
    return told[-1] if told else "it failed before training"


def _queued() -> set[str] | None:
    """The ids of the user's jobs that wait or run, or None if Slurm does not answer."""
    if not shutil.which("squeue"):
        return None
    # These variables would narrow the list.
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    asked = subprocess.run(
        ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"],
        capture_output=True,
        text=True,
        env=unfiltered,
    )
    return None if asked.returncode else set(asked.stdout.split())


def _listing(sweep: Path) -> Path:
    """Of the ids of the jobs that were last submitted for it."""
    return cache_folder() / f"{hashlib.sha256(str(sweep).encode()).hexdigest()[:16]}.jobs"
