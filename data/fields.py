"""The parts of an observation, and how each is to be read."""

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from offrl.data.dataset import Dataset

MIN_IMAGE_SIDE = 5


@dataclasses.dataclass(frozen=True)
class Field:
    name: str  # empty for a plain array
    shape: tuple[int, ...]
    kind: str = "number"  # or "image", or "category" for a state's number
    first: int = 0  # categories run from `first` to `first + count - 1`
    count: int = 0
    channels_first: bool = False
    columns: tuple[str, ...] = ()  # their names, if the log was a DataFrame

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def states(self) -> range:
        return range(self.first, self.first + self.count)

    @property
    def dtype(self) -> type:
        return np.uint8 if self.kind == "image" else np.float32

    def __str__(self) -> str:
        kind = {"number": "numbers", "image": "uint8 image", "category": f"one of {self.count} states"}[self.kind]
        return f"{self.name}{': ' if self.name else ''}{kind}, shape {self.shape}"


def describe_fields(data: Dataset) -> tuple[Field, ...]:
    fields = (_describe(name, part, data.categories.get(name)) for name, part in data.store.parts.items())
    return tuple(dataclasses.replace(field, columns=data.column_names) for field in fields)


def _describe(name: str, part: np.ndarray, states: range | None) -> Field:
    shape = part.shape[1:]
    if states is not None:
        return Field(name, shape, "category", states.start, len(states))
    if part.dtype == np.uint8 and len(shape) in (2, 3):
        channels_first = len(shape) == 3 and shape[0] < shape[2] and shape[0] != shape[1]
        if min(shape[1:] if channels_first else shape[:2]) >= MIN_IMAGE_SIDE:
            return Field(name, shape, "image", channels_first=channels_first)
    return Field(name, shape)
