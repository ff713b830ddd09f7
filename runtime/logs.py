"""Where rows of metrics go. A row has a `step`, a `member` and numbers."""

import csv
from pathlib import Path
from typing import Any, Protocol

from offrl.data.errors import OffrlError

type Row = dict[str, Any]
LABELS = ("step", "member", "seed")


class Log(Protocol):
    def write(self, rows: list[Row]) -> None: ...
    def close(self) -> None: ...


def _numbers(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if name not in LABELS and value is not None}


class CsvLog:
    """Starts again from `history`, so that rows written after the last checkpoint do not appear twice."""

    def __init__(self, path: Path, history: list[Row]):
        self._file = path.open("w", newline="", encoding="utf-8")
        self._writer: csv.DictWriter[str] | None = None
        self.write(history)

    def write(self, rows: list[Row]) -> None:
        for row in rows:
            if self._writer is None:
                self._writer = csv.DictWriter(self._file, list(row))
                self._writer.writeheader()
            self._writer.writerow(row)
        self._file.flush()

    def close(self) -> None:
        self._file.close()


class TensorBoardLog:
    """One event file, with a tag for each metric of each member."""

    def __init__(self, folder: Path, resumed_step: int):
        self._folder, self._purge_step = str(folder.absolute()), resumed_step + 1 if resumed_step else None
        self._writer: Any = None

    def write(self, rows: list[Row]) -> None:
        if self._writer is None:
            from tensorboardX import SummaryWriter  # slow to import, and the first update need not wait

            self._writer = SummaryWriter(self._folder, purge_step=self._purge_step)
        for row in rows:
            for name, value in _numbers(row).items():
                self._writer.add_scalar(f"{name}/member_{row['member']}", value, row["step"])

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class WandbLog:
    def __init__(self, project: str, description: dict[str, Any], folder: Path | None):
        try:
            import wandb
        except ImportError:
            raise OffrlError("Weights & Biases is not installed; run: pip install 'offrl[wandb]'.") from None
        self._run = wandb.init(project=project, config=description, dir=folder)

    def write(self, rows: list[Row]) -> None:
        values = {f"{name}/member_{row['member']}": value for row in rows for name, value in _numbers(row).items()}
        if values:
            self._run.log(values, step=rows[0]["step"])

    def close(self) -> None:
        self._run.finish()
