"""`offrl.sweep`: a grid of algorithms, datasets and settings, with a workdir for each cell."""

import dataclasses
import functools
import inspect
import itertools
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import offrl
from offrl import cluster
from offrl.algos import registry
from offrl.data import Dataset, stores
from offrl.data.errors import OffrlError, unknown
from offrl.runtime.report import page
from offrl.runtime.storage import holding
from offrl.runtime.storage import workdir as folders
from offrl.runtime.training.resuming import has_finished
from offrl.runtime.training.train import execute, plan

SAVED = (f"{folders.CHECKPOINTS}/", f"{folders.PREPARED}/")
MOST_IDLE_REQUEUES = 10  # in a row: a time limit that is shorter than the start-up would requeue for ever


@dataclasses.dataclass(frozen=True)
class Cell:
    """One run. It holds no arrays, so that it can be sent to another machine."""

    folder: Path
    algo: str
    dataset: str
    loading: dict[str, Any]
    learning: dict[str, Any]  # what identifies the run
    logging: dict[str, Any]
    # Since its last requeue: the checkpoints that it had, and how many requeues in a row found just those.
    progress: tuple[frozenset[str], int] = (frozenset(), 0)

    @cluster.failing_plainly()
    def __call__(self, load: Callable[[str], Dataset] | None = None) -> None:
        data = load(self.dataset) if load else offrl.load(self.dataset, **self.loading)
        if offrl.train(self.algo, data, workdir=self.folder, **self.learning, **self.logging).interrupted:
            raise KeyboardInterrupt

    def checkpoint(self) -> Any:
        """submitit calls this on pre-emption or at the time limit. The cell is queued again, and resumes."""
        from submitit.helpers import DelayedSubmission

        saved = frozenset(name for name in stores.names_in(self.folder) if name.startswith(SAVED))
        idle = self.progress[1] + 1 if saved == self.progress[0] else 0
        if idle >= MOST_IDLE_REQUEUES:
            raise OffrlError(f"It was queued {idle} times without reaching a checkpoint; give it more time.")
        return DelayedSubmission(dataclasses.replace(self, progress=(saved, idle)))

    def is_finished(self, data: Dataset) -> bool:
        """This also refuses a cell that could not run, or whose folder holds another run."""
        job = plan(self.algo, data, self.folder, **self.learning)
        if folders.description_at(self.folder) is None:
            return False
        with holding.local_folder(self.folder, folders.of_a_run) as folder:
            return has_finished(job, folder)


def sweep(
    algos: Sequence[str],
    datasets: Sequence[str | os.PathLike[str]],
    workdir: str | os.PathLike[str],
    grid: Mapping[str, Sequence[Any]] | None = None,
    *,
    steps: int | None = None,
    seeds: int = 1,
    seed: int = 0,
    preset: str | None = None,
    envs: Sequence[str] | None = None,
    loading: Mapping[str, Any] | None = None,
    executor: Any = None,
    **logging: Any,
) -> list[dict[str, Any]]:
    """Trains every cell that is not finished, writes report.html, and returns a row for each cell.

    Args:
        algos: names, or paths of .py files.
        datasets: whatever `offrl.load` opens by name, with the options in `loading`.
        grid: values to try for settings. Each applies to the algorithms that have it.
        envs: one Gymnasium id to evaluate in, or one for each dataset.
        executor: one of submitit's, to run the cells as a job array. Without it they run here, in turn.
        logging: `episodes`, `eval_every` and the other logging options of `offrl.train`.
    """
    algos, datasets, listed = map(_listed, (algos, datasets, envs or None))
    root = stores.as_path(workdir) if stores.is_url(workdir) else holding.checked(workdir).absolute()
    grid = {name: _listed(values) for name, values in (grid or {}).items()}
    if not (algos and datasets and all(grid.values())) or len(listed) not in (1, len(datasets)):
        raise OffrlError("A sweep needs algorithms, datasets, values for each setting, and one env or one per dataset.")
    for name in (name for name, values in grid.items() if any(" at 0x" in repr(value) for value in values)):
        raise OffrlError(f"A cell's folder is named by its settings, so give {name} as numbers or names, not as code.")
    if not stores.is_url(root):
        page.checked(root / folders.REPORT)
    cluster.check_none_queued(root)
    load = functools.lru_cache(1)(functools.partial(offrl.load, **(loading or {})))
    common: dict[str, Any] = {"steps": steps, "seeds": seeds, "seed": seed, "preset": preset}
    common |= {name: logging.pop(name) for name in list(logging) if name not in inspect.signature(execute).parameters}
    for name in common.keys() - inspect.signature(offrl.train).parameters.keys():
        raise unknown("option", name, inspect.signature(offrl.train).parameters)
    cells, finished, known = [], set(), set()
    for dataset, env in zip(map(os.fspath, datasets), itertools.cycle(listed)):
        for algo in algos:
            names = [
                each.name for each in dataclasses.fields(registry.resolve(algo, load(dataset).action_space.kind).Config)
            ]
            known |= set(names)
            axes = {name: values for name, values in grid.items() if name in names}
            for point in (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())):
                name = "-".join([Path(algo).stem, *(f"{name}={value}" for name, value in point.items())])
                folder = root / _folder_name(dataset) / _folder_name(name)
                learning = {**common, "config": point, "env": env}
                cells.append(cell := Cell(folder, algo, dataset, dict(loading or {}), learning, logging))
                finished |= {folder} if cell.is_finished(load(dataset)) else set()
    for name in grid.keys() - known:
        raise unknown("setting", name, known)
    if len({cell.folder for cell in cells}) < len(cells):
        raise OffrlError("Two cells would share a folder; list each algorithm, dataset and value once.")

    pending = [cell for cell in cells if cell.folder not in finished]
    print(f"{len(finished)} of {len(cells)} cells are finished.", file=sys.stderr)
    if executor is not None and pending:
        failures = cluster.run(pending, executor, root)
    else:
        failures = [_in_turn(cell, load) for cell in pending]
    errors = {cell.folder: failure for cell, failure in zip(pending, failures, strict=True) if failure}
    if len(errors) < len(cells):
        offrl.report(root)
    return [_row(cell, errors.get(cell.folder), cell.folder in finished) for cell in cells]


def _in_turn(cell: Cell, load: Callable[[str], Dataset]) -> str | None:
    try:
        cell(load)
    except cluster.Failure as failure:  # one cell must not cost the others their turn
        return str(failure)
    return None


def _listed(values: Any) -> list[Any]:
    return list(values) if hasattr(values, "__iter__") and not isinstance(values, str) else [values]


def _folder_name(text: str) -> str:
    return re.sub(r"[^\w=.+-]+", "_", text).strip("._")[-150:]


def _row(cell: Cell, error: str | None, skipped: bool) -> dict[str, Any]:
    result = None if error else folders.read_result(stores.local(cell.folder, folders.is_record))
    return {
        "dataset": cell.dataset,
        "algo": cell.algo,
        "settings": cell.learning["config"],
        "workdir": str(cell.folder),
        "status": "failed" if error else "skipped" if skipped else "trained",
        "returns": result and result["returns"],
        "error": error,
    }
