"""JSON Lines, an array of records, or an object of columns."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json as arrow_json

from offrl.data.errors import OffrlError
from offrl.data.tabular import suffix_of
from offrl.data.tabular.delimited import encoding_of, open_text
from offrl.data.tabular.roles import Style
from offrl.data.tabular.sheet import Sheet, columns_of, from_memory, plain

EXACT_INTEGERS = 2**53  # in a float


def from_json(path: Path, style: Style, wanted: Sequence[str]) -> Sheet:
    numbers: list[int] = []

    def record(number: int, parsed: Any) -> dict[str, Any]:
        numbers.append(number)
        if isinstance(parsed, dict):
            return parsed
        raise OffrlError(f"row {number} is not a JSON object; write one on each line, or all in one array.")

    with open_text(path, style) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if not line.isspace())
        if not (head := list(itertools.islice(lines, 2))):
            raise OffrlError("the file is empty.")
        first = head[0][1].strip()
        if first.startswith("[") or (suffix_of(path) == ".json" and (len(head) == 1 or _parsed(first) is None)):
            document = _document("\n" * (head[0][0] - 1) + "".join(line for _, line in head) + file.read(), wanted)
            if isinstance(document, dict):
                return from_memory(document, style, False)
            records = (record(number, each) for number, each in enumerate(document, 1))
        elif encoding_of(path, style) == "utf-8" and (table := _uniform_lines(path)) is not None:
            numbered = np.arange(table.num_rows) + 1
            return Sheet.of(list(table.schema), table.column, table.num_rows, style, numbers=numbered, of_records=True)
        else:
            records = (record(number, _parsed(line)) for number, line in itertools.chain(head, lines))
        columns = columns_of(records)
    return from_memory(columns, style, False, numbers=np.array(numbers), of_records=True)


def _uniform_lines(path: Path) -> Any:
    """Arrow's table, if each line is a record and each field keeps to one type. Python parses any other file."""
    with contextlib.suppress(pa.ArrowException):
        # Arrow would turn text into timestamps, so the fields of the first block are declared.
        with arrow_json.open_json(pa.input_stream(str(path)), arrow_json.ReadOptions(use_threads=False)) as first:
            texts = pa.schema(
                field.with_type(pa.string()) for field in first.schema if pa.types.is_timestamp(field.type)
            )
            order = first.schema.names
        table = arrow_json.read_json(pa.input_stream(str(path)), None, arrow_json.ParseOptions(texts or None))
        table.validate(full=True)
        if _count_lines(path) == table.num_rows and all(map(_is_as_written, table.columns)):
            return table.select(list(dict.fromkeys([*order, *table.column_names])))
    return None


def _count_lines(path: Path) -> int:
    lines, last = 0, b"\n"
    with pa.input_stream(str(path)) as file:
        while block := file.read(2**20):
            lines, last = lines + int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))), block[-1:]
    return lines + (last != b"\n")


def _is_as_written(values: Any) -> bool:
    if pa.types.is_struct(values.type):
        return all(map(_is_as_written, values.flatten()))
    if pa.types.is_list(values.type):
        # Arrow can drop the nulls that open a list.
        return not (items := pc.list_flatten(values)).null_count and _is_as_written(items)
    if pa.types.is_floating(values.type):
        return not pc.any(pc.greater_equal(pc.abs(values), float(EXACT_INTEGERS))).as_py()
    return not pa.types.is_timestamp(values.type)


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError, RecursionError:
        return None


def _document(text: str, wanted: Sequence[str]) -> Any:
    """A list of records, which may be the only one in an object; or a dict of columns, as pandas writes."""
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        raise OffrlError(f"line {error.lineno}, character {error.colno} is not JSON ({error.msg}); fix it.") from None
    except ValueError, RecursionError:
        raise OffrlError("its JSON is nested too deeply or holds too long a number; fix it.") from None
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else [whole]
    values = list(whole.values())
    tables = [each for each in values if isinstance(each, list) and each and isinstance(each[0], dict)]
    if len(tables) == 1 and not {plain(name.partition(".")[0]) for name in wanted} & set(map(plain, whole)):
        return tables[0]
    if all(isinstance(each, dict) and list(each) == list(values[0]) and "".join(each).isdigit() for each in values):
        return {name: list(cells.values()) for name, cells in whole.items()}
    return whole if all(isinstance(each, list) for each in values) else [whole]
