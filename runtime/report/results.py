"""`offrl.results`: finds runs, names their methods and tasks, and lists their members' scores."""

import collections
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from offrl.data import stores
from offrl.data.errors import OffrlError
from offrl.runtime.storage import workdir
from offrl.runtime.training.history import RETURN
from offrl.runtime.training.result import Score, describe
from offrl.runtime.training.run import Run

type Folder = str | os.PathLike[str]
type Runs = Run | Folder | Sequence[Runs] | Mapping[str, Runs]

LAST, NORMALIZED = "last", "normalized_score"
LABELS = ("method", "task", "seed", "member", "workdir", "step", "checkpoint")


class Point(NamedTuple):
    """A run's seeds at one point of its sweep."""

    method: str
    task: str
    settings: dict[str, Any]  # those that were swept, or in which the algorithm's runs differ
    seeds: dict[int, int]  # by the member's index in its run
    history: pd.DataFrame
    result: dict[str, Any]  # of the whole run; empty in an unfinished workdir
    diagnosis: list[str]
    folder: Path | None


class _Source(NamedTuple):
    """A run, from memory or from disk."""

    name: str  # the user's for its method, or else the algorithm's
    config: dict[str, Any]
    result: dict[str, Any]
    history: pd.DataFrame
    folder: Path | None

    @property
    def checkpoint(self) -> str:
        return str(self.result.get("checkpoint", LAST))

    def settings(self, member: Mapping[str, Any]) -> dict[str, Any]:
        config = self.config
        origin = {"algorithm": config["algorithm"], "builtin": config["builtin"]}
        origin["finetuned"] = bool(config.get("finetunes"))
        started = config.get("started_from")
        origin["start_parts"] = "+".join(started["parts"] or ["all"]) if started else "none"
        settings = {**origin, **config["config"], "steps": config["steps"], **member["settings"]}
        return {name: value for name, value in settings.items() if name != "total_steps"}


def results(runs: Runs) -> pd.DataFrame:
    """A row for each member of each run. Reading a workdir needs none of the code that trained it.

    The columns are `method`, `task`, `seed`, the settings that were swept or that differ between an algorithm's
    runs, `member`, `workdir`, `step`, `checkpoint`, `return`, `normalized_score` and each of your own scores.
    What was not measured is empty.

    Args:
        runs: a `Run`, a workdir or a folder of them, a list of those, or a dict from methods' names to those.
    """
    return frame_of(points_of(runs))


def points_of(runs: Runs) -> list[Point]:
    """A method is named by its algorithm or by the user, and by what differs between its runs on one task."""
    sources = list(dict(_sources(runs)).values())
    tasks = _tasks(sources)
    in_name = _varied(sources, tasks, lambda source: source.name)
    in_columns = _varied(sources, tasks, lambda source: source.config["algorithm"])
    kinds = _grouped((source.name, source.checkpoint) for source in sources)
    points = []
    for source, task in zip(sources, tasks, strict=True):
        config, result, history = source.config, source.result, source.history
        members: dict[str, dict[int, int]] = collections.defaultdict(dict)
        for index, member in enumerate(config["members"]):
            members[repr(member["settings"])][index] = member["seed"]
        for seeds in members.values():
            settings = source.settings(config["members"][min(seeds)])
            named = [name for name in settings if name in in_name[source.name]]
            method = " ".join([source.name, *(f"{name}={settings[name]}" for name in named)])
            if len(kinds[source.name]) > 1:
                method = labelled(method, source.checkpoint)
            shown = {name: v for name, v in settings.items() if name in {*named, *in_columns[config["algorithm"]]}}
            last = [each for index, each in enumerate(result.get("diagnostics", ())) if index in seeds]
            said = describe(last, config["spec"]["discrete"]) if result else ["It has not finished."]
            rows = history[history["member"].isin(list(seeds))]
            points.append(Point(method, task, shown, seeds, rows, result, said, source.folder))
    return points


def frame_of(points: Sequence[Point]) -> pd.DataFrame:
    own = {name: f"scores.{name}" if name in (*LABELS, NORMALIZED) else name for name in own_scores(points)}
    scores = [RETURN, NORMALIZED, *own.values()]
    settings = {
        name: f"config.{name}" if name in (*LABELS, *scores) else name for point in points for name in point.settings
    }
    rows = []
    for point in points:
        result, folder = point.result, point.folder and str(point.folder)
        for index, seed in point.seeds.items():
            row: dict[str, Any] = {"method": point.method, "task": point.task, "seed": seed, "member": index}
            row |= {"workdir": folder, "step": _step(result, index), "checkpoint": result.get("checkpoint", LAST)}
            row |= {settings[name]: _hashable(value) for name, value in point.settings.items()}
            row |= {own[name]: values[index] for name, values in (result.get("evaluations") or {}).items()}
            if (returns := result.get("returns")) and (value := returns[index]) is not None:
                row |= {RETURN: value, NORMALIZED: Score.of([value], result.get("reference_scores")).normalized}
            rows.append(row)
    frame = pd.DataFrame(rows, columns=[*LABELS[:3], *settings.values(), *LABELS[3:], *scores])
    return frame.astype({"step": "Int64", **dict.fromkeys(scores, float)})


def own_scores(points: Sequence[Point]) -> list[str]:
    return list(dict.fromkeys(name for point in points for name in point.result.get("evaluations") or ()))


def labelled(method: str, checkpoint: str) -> str:
    """A chosen checkpoint flatters a score, so the method's name says how it was chosen."""
    return method if checkpoint == LAST else f"{method.removesuffix(f' ({checkpoint})')} ({checkpoint})"


def _sources(runs: Any, name: str | None = None) -> Iterator[tuple[Any, _Source]]:
    """Each comes with a key, so that a run that is given twice counts once."""
    if isinstance(runs, Run):
        config = {**runs.result, "builtin": runs.blueprint.algorithm.builtin}
        config["spec"] = {"discrete": runs.blueprint.spec.discrete}
        config = json.loads(json.dumps(config, default=repr))  # settings must equal those read from a workdir
        history = runs.history if runs.rows else _no_history()
        yield (name, id(runs)), _Source(name or config["algorithm"], config, runs.result, history, None)
    elif isinstance(runs, str | os.PathLike):
        for folder in _runs_in(root := stores.local(runs, workdir.is_record)):
            config, result = workdir.read_config(folder), workdir.read_result(folder) or {}
            logged = (metrics := folder / workdir.METRICS).exists() and metrics.stat().st_size
            history = pd.read_csv(metrics) if logged else _no_history()
            place = stores.as_path(runs) / folder.relative_to(root) if stores.is_url(runs) else folder
            key = name, os.fspath(place if stores.is_url(runs) else folder.resolve())
            yield key, _Source(name or config["algorithm"], config, result, history, place)
    elif not isinstance(runs, Mapping | list | tuple):
        raise OffrlError(
            f"Cannot read results from a {type(runs).__name__}; give a Run, a workdir, or a list or dict of those."
        )
    elif not runs:
        raise OffrlError(f"There are no runs{f' for {name!r}' if name else ''}; give at least one Run or workdir.")
    elif isinstance(runs, Mapping):
        for key, each in runs.items():
            yield from _sources(each, f"{name} {key}" if name else str(key))
    else:
        for each in runs:
            yield from _sources(each, name)


def _runs_in(folder: Path) -> list[Path]:
    found = [path.parent for path in sorted(folder.rglob(workdir.CONFIG))]
    contents = (workdir.CHECKPOINTS, workdir.METRICS)
    if not (found := [run for run in found if any((run / name).exists() for name in contents)]):
        raise OffrlError(f"There is no run in {folder}; give the workdir of train, sweep or select.")
    return found


def _no_history() -> pd.DataFrame:
    return pd.DataFrame({"step": [], "member": []})


def _tasks(sources: Sequence[_Source]) -> list[str]:
    """The log's name or the environment's. Runs that share a name but not the data or the environment are set apart."""
    names = [str(source.config["dataset"] or source.config["env"]) for source in sources]
    logs = [source.config["dataset"] and source.config["data_hash"] for source in sources]
    envs = [source.result.get("env") or source.config["env"] for source in sources]
    logs_of, envs_of = (_grouped(pair for pair in zip(names, each, strict=True) if pair[1]) for each in (logs, envs))
    return [
        name
        + (f" #{log[:6]}" if log and len(logs_of[name]) > 1 else "")
        + (f" in {env}" if env and len(envs_of[name]) > 1 else "")
        for name, log, env in zip(names, logs, envs, strict=True)
    ]


def _varied(sources: Sequence[_Source], tasks: Sequence[str], group: Callable[[_Source], str]) -> dict[str, set[str]]:
    """For each group of runs, the settings that were swept or that take several values on one task."""
    members = [
        (source, task, member)
        for source, task in zip(sources, tasks, strict=True)
        for member in source.config["members"]
    ]
    values = _grouped(
        ((group(source), name, task), repr(value))
        for source, task, member in members
        for name, value in source.settings(member).items()
    )
    swept = [(group(source), name) for source, _, member in members for name in member["settings"]]
    return _grouped([*swept, *(key[:2] for key, seen in values.items() if len(seen) > 1)])


def _grouped(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, set[Any]]:
    groups = collections.defaultdict(set)
    for key, value in pairs:
        groups[key].add(value)
    return groups


def _step(result: Mapping[str, Any], index: int) -> int | None:
    """Of the checkpoint that was scored, where the result records it."""
    if chosen := result.get("chosen_steps"):
        return chosen[index]
    if not result or result.get("checkpoint", LAST) != LAST:
        return None
    stopped = result["members"][index].get("stopped_at")
    return result["step"] if stopped is None else stopped


def _hashable(value: Any) -> Any:
    """So that a setting's column can be grouped by."""
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return json.dumps(value) if isinstance(value, dict) else value
