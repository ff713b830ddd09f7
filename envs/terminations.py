"""Where tasks end, declared as data, so that a saved model can carry it."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from offrl.data.errors import OffrlError

type Interval = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Bounds:
    """An episode goes on while each coordinate of the flat observation is strictly within its interval."""

    coordinates: Mapping[int, Interval] = dataclasses.field(default_factory=dict)
    others: Interval = (-math.inf, math.inf)

    def limits(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        if strays := [index for index in self.coordinates if index not in range(size)]:
            raise OffrlError(f"The bounds name the coordinate {strays[0]!r}; observations have 0 to {size - 1}.")
        intervals = [self.coordinates.get(index, self.others) for index in range(size)]
        if any(np.shape(interval) != (2,) or not interval[0] < interval[1] for interval in intervals):
            raise OffrlError(f"Each of the bounds must be (low, high) with low < high, unlike those in {self}.")
        low, high = np.array(intervals, np.float32).T
        return low, high


# Gymnasium's MuJoCo tasks. Coordinates 0 and 1 are the torso's height and angle.
NEVER = Bounds()
HOPPER = Bounds({0: (0.7, math.inf), 1: (-0.2, 0.2)}, others=(-100, 100))
WALKER = Bounds({0: (0.8, 2.0), 1: (-1.0, 1.0)})
