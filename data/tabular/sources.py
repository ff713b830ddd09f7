"""Opens a file, a folder or a table in memory as a `Sheet`."""

import itertools
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from offrl.data.errors import OffrlError
from offrl.data.tabular import JSON, PARQUET, WORKBOOKS, parquet_parts, suffix_of
from offrl.data.tabular.delimited import from_delimited
from offrl.data.tabular.json_files import from_json
from offrl.data.tabular.roles import Style
from offrl.data.tabular.sheet import Sheet, from_memory, readable

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def open_sheet(source: Any, style: Style, wanted: Sequence[str] = ()) -> Sheet:
    """Opens a path, a DataFrame, an Arrow table or a dict of columns. A header is the line that names `wanted`."""
    with readable():
        if isinstance(source, Path) and suffix_of(source) in WORKBOOKS:
            from offrl.data.tabular.workbooks import from_workbook

            return from_workbook(source, style, wanted)
        if style.sheet is not None:
            raise OffrlError("sheet is for workbooks, and this is none; drop it.")
        if not isinstance(source, Path):
            return from_memory(source, style)
        if source.is_dir() or suffix_of(source) in PARQUET:
            return _from_parquet(source, style)
        return (from_json if suffix_of(source) in JSON else from_delimited)(source, style, wanted)


def _from_parquet(path: Path, style: Style) -> Sheet:
    """A folder's parts follow one another, and a subfolder named `key=value` gives its rows that column."""
    if (path / "_delta_log").is_dir():
        raise OffrlError("a Delta table keeps deleted rows in its files; export it as Parquet.")
    if not (paths := parquet_parts(path) if path.is_dir() else [path]):
        raise OffrlError("the folder holds no Parquet files; check the path.")
    footers = [parquet.read_metadata(part) for part in paths]
    schemas = [footer.schema.to_arrow_schema() for footer in footers]
    keys = [dict(step.split("=", 1) for step in part.relative_to(path).parts[:-1] if "=" in step) for part in paths]
    for part, schema, own in zip(paths, schemas, keys, strict=True):
        if odd := {*schema.names, *own} ^ {*schemas[0].names, *keys[0]}:
            raise OffrlError(f"only one of {paths[0].name} and {part.name} has the column {min(odd)!r}; match them.")
    fields = list(pa.unify_schemas(schemas, promote_options="permissive") if len(paths) > 1 else schemas[0])
    fields += [pa.field(key, pa.string()) for key in keys[0] if key not in schemas[0].names]

    def chunks(field: Any, part: Path, footer: Any, own: dict[str, str]) -> list[Any]:
        if field.name in own:
            value = None if own[field.name] == HIVE_NULL else urllib.parse.unquote(own[field.name])
            return [pa.repeat(pa.scalar(value, pa.string()).cast(field.type), footer.num_rows)]
        with parquet.ParquetFile(part, metadata=footer, pre_buffer=False) as file:
            return list(file.read([field.name], use_threads=False)[0].cast(field.type).chunks)

    def read(index: int) -> Any:
        pieces = (chunks(fields[index], *each) for each in zip(paths, footers, keys, strict=True))
        return pa.chunked_array(list(itertools.chain(*pieces)), fields[index].type)

    return Sheet.of(fields, read, sum(footer.num_rows for footer in footers), style)
