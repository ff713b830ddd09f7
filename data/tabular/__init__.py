"""Logs that are tables of named columns: CSV, Parquet, JSON Lines and DataFrames."""

from pathlib import Path

SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".jsonl", ".ndjson", ".json")
COMPRESSIONS = (".gz", ".bz2", ".zst")


def suffix_of(path: Path) -> str:
    """That of the content, so `.csv` for `log.csv.gz`."""
    return (path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix.lower()
