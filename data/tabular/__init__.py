"""Logs that are tables of named columns: CSV, workbooks, Parquet, JSON and DataFrames."""

import re
from pathlib import Path

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
JSON = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOKS, *PARQUET, *JSON)
COMPRESSIONS = (".gz", ".bz2", ".zst")


def suffix_of(path: Path) -> str:
    """That of the content, so `.csv` for `log.csv.gz`."""
    return (path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix.lower()


def natural_order(text: str) -> list[str | int]:
    """A sort key that puts `part-2` before `part-10`."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]{1,99})", text))]


def parquet_parts(folder: Path) -> list[Path]:
    """The files of a partitioned table, in order. Writers keep their own records under names that start with _ or ."""
    parts = (path for path in folder.rglob("*") if path.suffix.lower() in PARQUET and path.is_file())
    shown = (path for path in parts if not any(step[0] in "_." for step in path.relative_to(folder).parts))
    return sorted(shown, key=lambda path: natural_order(str(path)))


def is_table(path: Path) -> bool:
    if path.is_dir():  # Minari keeps episodes in Parquet too
        return bool(parquet_parts(path)) and not any(path.rglob("metadata.json"))
    return path.is_file() and suffix_of(path) in SUFFIXES
