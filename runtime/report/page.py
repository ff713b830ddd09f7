"""Finds what workdirs hold, and puts the page together."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from offrl.data import stores
from offrl.data.errors import OffrlError
from offrl.data.outputs import writable
from offrl.runtime.report import markup, runs, sections
from offrl.runtime.report.results import Folder, Point, points_of
from offrl.runtime.storage import files, holding, workdir


def report(workdirs: Folder | Sequence[Folder], output: Folder | None = None) -> Path:
    """Writes one HTML page on a selection, or on all training runs in and below these folders.

    The page goes to `output`: by default report.html in the first folder.
    """
    given = [workdirs] if isinstance(workdirs, str | os.PathLike) else workdirs
    if not (given := list(given)):
        raise OffrlError("The list of workdirs is empty; give at least one.")
    if output is None and stores.is_url(given[0]):
        with holding.local_folder(given[0], workdir.is_record) as first:
            report([first, *given[1:]])
        return stores.as_path(given[0]) / workdir.REPORT  # type: ignore[no-any-return]
    folders = [stores.local(each, workdir.is_record) for each in given]
    path = checked(folders[0] / workdir.REPORT if output is None else output)
    selection = None
    if any((folder / workdir.SELECTION).exists() for folder in folders):
        if len(folders) > 1 or not (folders[0] / workdir.RESULT).exists():
            raise OffrlError(
                "A selection is reported alone, once it has finished; run offrl select again to finish it."
            )
        selection = files.read_versioned(folders[0] / workdir.RESULT, "selection", workdir.FORMAT)
    write_page(path, folders, selection)
    return path


def checked(path: Folder) -> Path:
    def is_report(path: Path) -> bool:
        with path.open(encoding="utf-8") as file:
            return file.read(len(markup.OPENING)) == markup.OPENING

    return writable(path, "report", is_report)


def write_page(path: Path, folders: Sequence[Path], selection: dict[str, Any] | None) -> None:
    points = [] if selection else points_of(folders)
    with markup.drawing():
        title = "Policy selection" if selection else "Training runs"
        text = markup.page(title, _body(points, selection))
    files.write_bytes(checked(path), text.encode())


def _body(points: list[Point], selection: dict[str, Any] | None) -> Iterator[str]:
    yield from sections.selection(selection) if selection else runs.scores(points)
    results = [selection] if selection else [point.result for point in points]
    if logs := {result["data"]["hash"]: result["data"] for result in results if result.get("data")}:
        yield markup.tag("h2", "The data")
        for data in logs.values():
            yield from sections.audit(data)
    yield from runs.learning(points)
