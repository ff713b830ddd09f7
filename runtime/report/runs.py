"""The parts of a report on training runs."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from offrl.runtime.report import figures, statistics
from offrl.runtime.report.markup import bullets, image, table, tag
from offrl.runtime.storage import workdir
from offrl.runtime.training.history import RETURN
from offrl.runtime.training.result import Score, describe


class Point(NamedTuple):
    """A run's seeds at one point of its sweep."""

    method: str
    task: str
    history: pd.DataFrame
    returns: list[float] | None
    result: dict[str, Any]
    diagnosis: list[str]


def points_of(folders: Sequence[Path]) -> list[Point]:
    """A method is named by its algorithm, and by the settings in which its runs on one task differ."""
    runs = [(folder, workdir.read_config(folder)) for folder in folders]
    values = collections.defaultdict(set)
    for _, config in runs:
        for name, value in {**config["config"], "steps": config["steps"]}.items():
            values[config["algorithm"], config["data_hash"], name].add(repr(value))
    varied = {(algo, name) for (algo, _, name), seen in values.items() if len(seen) > 1 and name != "total_steps"}
    points = []
    for folder, config in runs:
        result = workdir.read_result(folder) or {}
        logged = (metrics := folder / workdir.METRICS).exists() and metrics.stat().st_size
        history = pd.read_csv(metrics) if logged else pd.DataFrame({"step": [], "member": []})
        algo, members = config["algorithm"], collections.defaultdict(list)
        own = {name: v for name, v in {**config["config"], "steps": config["steps"]}.items() if (algo, name) in varied}
        for index, member in enumerate(config["members"]):
            members[" ".join([algo, *(f"{name}={v}" for name, v in (own | member["settings"]).items())])].append(index)
        for method, indices in members.items():
            returns = result.get("returns") and [result["returns"][index] for index in indices]
            last = [each for index, each in enumerate(result.get("diagnostics", ())) if index in indices]
            said = describe(last, config["spec"]["discrete"]) if result else ["It has not finished."]
            task = str(config["dataset"] or config["env"])
            points.append(Point(method, task, history[history["member"].isin(indices)], returns, result, said))
    return points


def scores(points: Sequence[Point]) -> Iterator[str]:
    returns: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    for point in (point for point in points if point.returns):
        returns[point.task, point.method] += point.returns or ()
    if not returns:
        return
    results = {point.task: point.result for point in points if point.returns}
    yield tag("h2", "Returns at the last checkpoint")
    yield table(
        ("task", "method", "seeds", "mean", "95% low", "95% high", "the log's mean"),
        [
            (
                task,
                method,
                len(own),
                (score := Score.of(own)).mean,
                score.low,
                score.high,
                results[task]["log_mean_return"],
            )
            for (task, method), own in returns.items()
        ],
    )
    axis, ranges = _scales(returns, results)
    scaled, partial = {}, []
    for method in dict.fromkeys(method for _, method in returns):
        if all((task, method) in returns for task in results):
            scaled[method] = [
                100 * (np.array(returns[task, method]) - low) / span for task, (low, span) in ranges.items()
            ]
        else:
            partial.append(method)
    if partial:
        yield tag("p", f"Not run on every task, and so left out of the comparison: {', '.join(partial)}.")
    if scaled:
        rows = [(method, *statistics.interquartile_mean(by_task)) for method, by_task in scaled.items()]
        yield tag("h3", "Interquartile means, with 95% bootstrap intervals over seeds")
        yield image(figures.forest(rows, axis), "Interquartile means")
        yield tag("h3", "Performance profiles")
        yield image(figures.profiles(scaled, axis), "Performance profiles")


def _scales(returns: dict[tuple[str, str], list[float]], results: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """What scores mean, and for each task the return that scores 0 and the gain that adds 100."""
    if all(result["reference_scores"] for result in results.values()):
        ends = {task: result["reference_scores"] for task, result in results.items()}
        axis = "normalised score: 0 is random, 100 the expert"
    elif len(results) == 1:
        ends, axis = dict.fromkeys(results, (0, 100)), "return"
    else:
        each = {task: [v for (own, _), values in returns.items() if own == task for v in values] for task in results}
        ends = {task: (min(values), max(values)) for task, values in each.items()}
        axis = "score: 0 is each task's worst run here, 100 its best"
    return axis, {task: (low, high - low or 1) for task, (low, high) in ends.items()}


def learning(points: Sequence[Point]) -> Iterator[str]:
    """Returns by task; for a run that had no environment, its losses."""
    panels: dict[str, dict[str, pd.DataFrame]] = collections.defaultdict(dict)
    for point in points:
        names = [name for name in point.history if point.history[name].notna().any()]
        for name in [RETURN] if RETURN in names else [name for name in names if name.endswith("loss")][:2]:
            lines = panels[f"{name} on {Path(point.task).name}"]
            values = point.history.rename(columns={name: "value"})[["step", "value"]].dropna()
            lines[point.method] = pd.concat([lines.get(point.method), values])
    if panels:
        yield tag("h2", "Learning curves")
        yield tag("p", "Means over seeds, with 95% intervals where there are several.")
        yield image(figures.curves(panels), "Learning curves")
    for point in points:
        audited = (point.result.get("data") or {}).get("warnings", ())
        if said := [*point.diagnosis, *(note for note in point.result.get("notes", ()) if note not in audited)]:
            yield tag("h3", f"{point.method} on {Path(point.task).name}") + bullets(said)
