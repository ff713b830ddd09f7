"""Checks and conversions of single columns. Errors name the row and column, counted from 0."""

import functools
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil

from offrl.data.errors import OffrlError

CHUNK_BYTES = 2**24
ALIGNMENT = 64


class Stream:
    """A column that is read once, some rows at a time, so that it is never in memory whole."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, portions: Iterator[np.ndarray]):
        self.shape, self.dtype, self._portions = shape, dtype, portions

    def __iter__(self) -> Iterator[np.ndarray]:
        return self._portions


class Pieces(Stream):
    """A column that arrives episode by episode. Iterating frees each piece, so a copy costs no extra memory."""

    def __init__(self, pieces: list[Any], name: str):
        for episode, piece in enumerate(pieces):
            if piece.shape[1:] != pieces[0].shape[1:]:
                raise OffrlError(
                    f"{name} have shape {piece.shape[1:]} in episode {episode} and {pieces[0].shape[1:]} in "
                    "episode 0; give every step the same shape."
                )
        shape, pending = (sum(map(len, pieces)), *pieces[0].shape[1:]), pieces[::-1]
        dtype = np.result_type(*{piece.dtype for piece in pieces})
        super().__init__(shape, dtype, (np.asarray(pending.pop()) for _ in range(len(pending))))


def as_column(value: Any, name: str) -> Any:
    """An array with at least one row. Columns that are still on disk or in pieces are left there."""
    if not isinstance(value, h5py.Dataset | Stream) or value.dtype == object:
        value = as_array(value, name)
    if not value.shape or 0 in value.shape:
        raise OffrlError(f"{name} have shape {value.shape}; give one row for each step, and at least one step.")
    return np.char.decode(np.asarray(value), "utf-8") if value.dtype.kind == "S" else value


def as_array(value: Any, name: str) -> np.ndarray:
    """A rectangular array of numbers or text, without missing cells."""
    array = _rectangular(value, name)
    # NumPy would turn a NaN in a list of text into the label "nan".
    if array.dtype != object and (array.dtype.kind != "U" or isinstance(value, np.ndarray)):
        return array
    import pandas as pd

    cells = np.atleast_1d(np.asarray(value, object))
    if (missing := np.argwhere(pd.isna(cells))).size:
        raise OffrlError(f"{name}, row {missing[0, 0]}: the value is missing; fill it in or remove its episode.")
    array = _rectangular(cells.tolist(), name)
    try:
        return array.astype(float) if array.dtype == object else array  # such as decimals from a database
    except TypeError, ValueError:
        raise OffrlError(f"{name} must be numbers or text, not {type(cells.flat[0]).__name__}; convert them.") from None


def _rectangular(value: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:
        raise OffrlError(f"{name} have rows of different lengths; give every step the same shape.") from None


def column_names(table: Any) -> tuple[str, ...]:
    """Those of a DataFrame; nothing else has any."""
    return tuple(map(str, getattr(table, "columns", ())))


def by_labels(value: Any, labels: Sequence[Any]) -> Any:
    """A DataFrame, a Series or a dict with just these labels, in their order. Anything else stays as it is."""
    keys = {str(key): key for key in value.keys()} if hasattr(value, "keys") else {}  # noqa: SIM118
    if len(keys) < 2 or keys.keys() != set(map(str, labels)):
        return value
    return np.stack([np.asarray(value[keys[str(label)]], object) for label in labels], -1).tolist()


def by_names(table: Any, names: tuple[str, ...]) -> Any:
    """The columns of a DataFrame, a Series or a dict in this order. An array is taken as it is."""
    if not names or not hasattr(table, "keys"):
        return table
    given = {str(key): key for key in table.keys()}  # noqa: SIM118 (a Series iterates over its values)
    for name in (name for name in names if name not in given):
        raise OffrlError(f"The observation lacks the column {name!r}; give it {', '.join(names)}.")
    return _rectangular([np.asarray(table[given[name]]) for name in names], "observations").T


def named_parts(observations: Any, prefix: str = "") -> dict[str, Any]:
    """Flattens nested dicts to sorted, dotted names. A plain array gets the empty name."""
    if not isinstance(observations, Mapping):
        return {prefix: observations}
    parts: dict[str, Any] = {}
    for key, value in observations.items():
        parts |= named_parts(value, f"{prefix}.{key}" if prefix else str(key))
    return dict(sorted(parts.items()))


def is_text(part: Any) -> bool:
    """Whether this is a string, or a column of them."""
    if isinstance(part, list) and part:
        part = part[0]
    if isinstance(part, str | bytes):
        return True
    dtype = getattr(part, "dtype", None)
    return isinstance(dtype, np.dtype) and (dtype.kind in "UST" or h5py.check_string_dtype(dtype) is not None)


def without_text(parts: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The parts of an observation that a network can take, and a note on the others."""
    kept = {name: part for name, part in parts.items() if not is_text(part)}
    if not kept or len(kept) == len(parts):
        return parts, []
    names = ", ".join(repr(name) for name in parts if name not in kept)
    return kept, [f"Text in the observations was left out, so policies ignore it: {names}."]


def rows_in_words(rows: np.ndarray) -> str:
    return f"row {rows[0]}" if len(rows) == 1 else f"{len(rows):,} rows (the first is row {rows[0]})"


def part_label(column: str, part: str) -> str:
    return f"{column}[{part!r}]" if part else column


def chunks(column: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Yields (first row, rows) in portions of bounded size."""
    if isinstance(column, Stream):
        portions = iter(column)
    else:
        step = max(1, CHUNK_BYTES // (column.dtype.itemsize * math.prod(column.shape[1:])))
        portions = (column[start : start + step] for start in range(0, column.shape[0], step))
    start = 0
    for portion in portions:
        yield start, portion
        start += len(portion)


def host_budget() -> float:
    """The bytes of a log that may stay in this machine's memory."""
    return float(min(psutil.virtual_memory().total, _cgroup_limit()) / 2)


@functools.cache
def _cgroup_limit(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    """A container or a Slurm job may have far less memory than its machine."""
    try:
        own = Path(membership.read_text().rpartition("0::/")[2].strip())
        files = [root / group / "memory.max" for group in (own, *own.parents)]
        limits = [file.read_text().strip() for file in files if file.exists()]
    except OSError:
        return math.inf
    return min((int(limit) for limit in limits if limit.isdecimal()), default=math.inf)


def _on_disk(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return empty_parts({"": (shape, dtype)})[""]


def empty_parts(layouts: Mapping[str, tuple[tuple[int, ...], Any]]) -> dict[str, np.ndarray]:
    """For each shape and type, memory that JAX's CPU devices can use in place, so that the log is not held twice.

    Arrays that together would crowd the memory live in temporary files instead.
    """
    size = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layouts.values())
    if size <= host_budget():
        return {name: _in_memory(*layout) for name, layout in layouts.items()}
    # Checked now, because a mapped file that outgrows its disk kills the process.
    if shutil.disk_usage(tempfile.gettempdir()).free < size:
        raise OffrlError(
            f"The observations need {size / 1e9:.1f} GB in {tempfile.gettempdir()}; set TMPDIR to a disk with room."
        )
    return {name: _on_disk(*layout) for name, layout in layouts.items()}


def _in_memory(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % ALIGNMENT
    return memory[offset : offset + size].view(dtype).reshape(shape)


def as_float32(values: np.ndarray, name: str, first_row: int = 0) -> np.ndarray:
    """Converts to float32, refusing text, NaN, infinities and numbers that float32 cannot hold."""
    if values.dtype.kind not in "biuf":
        raise OffrlError(f"{name} must be numbers, but row {first_row} holds {values[0].tolist()!r}; encode them.")
    with np.errstate(over="ignore"):
        converted = values.astype(np.float32, copy=False)
    if not np.isfinite(converted).all():
        row, column = np.argwhere(~np.isfinite(converted.reshape(len(values), -1)))[0]
        raise OffrlError(
            f"{name}, row {first_row + row}, column {column}: {values[row].ravel()[column]} is not a finite "
            "float32 number; fix the cell or remove its episode."
        )
    return converted


def per_step(value: Any, name: str, steps: int) -> np.ndarray:
    """One finite float32 number for each step."""
    column = np.asarray(as_column(value, name))
    if column.shape not in ((steps,), (steps, 1)):
        raise OffrlError(f"{name} have shape {column.shape}, but there are {steps} actions; give one value for each.")
    return as_float32(column, name).reshape(-1).copy()


def as_flags(values: np.ndarray, name: str) -> np.ndarray:
    """Booleans from a column of zeros and ones."""
    if (strays := np.argwhere((values != 0) & (values != 1))).size:
        row, value = strays[0, 0], values[tuple(strays[0])]
        raise OffrlError(f"{name}, row {row}: {value} is not a flag; use 0 and 1, or False and True.")
    return values.astype(bool)


def flags(value: Any, name: str, steps: int) -> np.ndarray:
    """One flag for each step; a column that is not given is all False."""
    if isinstance(value, np.ndarray) and value.dtype == bool and value.shape == (steps,):
        return value.copy()
    return np.zeros(steps, bool) if value is None else as_flags(per_step(value, name, steps), name)


def read_extras(extras: Mapping[str, Any], steps: int) -> dict[str, np.ndarray]:
    """As int32 where that holds them, so that they can be indices, and otherwise as float32."""
    if not isinstance(extras, Mapping):
        raise OffrlError(f"extras must be a dict of columns by name, not {type(extras).__name__}.")
    found = {}
    for name, given in named_parts(extras).items():
        label = part_label("extras", name)
        column = np.asarray(as_column(given, label))
        if len(column) != steps:
            raise OffrlError(f"{label} have {len(column)} rows, but there are {steps} actions; give one for each.")
        whole = column.dtype.kind in "biu"
        found[name] = column.astype(np.int32) if whole else as_float32(column, label).copy()
        if whole and (found[name] != column).any():
            raise OffrlError(f"{label} hold whole numbers beyond 32 bits; number them from 0, or make them floats.")
    return found
