"""Panels and curves that several launchers draw."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

import offrl
from offrl.experiments.launch import Rows

COLUMNS = 3


def grid(titles: Sequence[str]) -> tuple[Figure, list[Axes]]:
    columns = min(COLUMNS, len(titles))
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(4.4 * columns, 3.4 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, n, title=title) for n, title in enumerate(titles, start=1)]


def curve(axes: Axes, run: offrl.Run, metric: str, label: str | None, after: int = 0, **style: str) -> None:
    """The mean over seeds and their range, starting `after` so many updates."""
    summary = run.history.dropna(subset=metric).groupby("step")[metric].agg(["mean", "min", "max"])
    steps = summary.index + after
    (line,) = axes.plot(steps, summary["mean"], label=label, **style)  # type: ignore[arg-type]
    axes.fill_between(steps, summary["min"], summary["max"], color=line.get_color(), alpha=0.15)
    axes.set(xlabel="updates", ylabel=metric)


def bars(axes: Axes, labels: Sequence[str], rows: Rows) -> None:
    """Each row's mean return, with its seeds and the mean return of its log."""
    axes.bar(labels, [row["return"] for row in rows], color="lightsteelblue", label="mean")
    axes.plot(labels, [row["log_return"] for row in rows], "r_", markersize=18, label="the log")
    seeds = [(label, seed) for label, row in zip(labels, rows, strict=True) for seed in row["seeds"]]
    axes.plot(*zip(*seeds, strict=True), "k.", label="seeds")
    axes.set_xticks(labels, labels, rotation=40, ha="right")
    axes.set_ylabel("return")
