"""Early stopping. It looks after every round, so how often a run is evaluated never changes what it keeps."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from offrl.runtime.probes import HELD_OUT

KEPT_STEP, KEPT_LOSS = "kept_step", "kept_loss"


class Stopping:
    """Each member's state at its lowest held-out loss. Once that is `patience` updates old, it is final."""

    def __init__(self, patience: int, states: list[Any]):
        self._patience, self.states, count = patience, list(states), len(states)
        self.marks = {KEPT_STEP: np.zeros(count, int), KEPT_LOSS: np.full(count, np.inf)}
        self.final = np.zeros(count, bool)

    def note(self, step: int, states: list[Any], probed: Mapping[str, np.ndarray]) -> None:
        losses = np.sum([values for name, values in probed.items() if name.startswith(HELD_OUT)], 0)
        for member in np.flatnonzero(~self.final & (losses < self.marks[KEPT_LOSS])):
            self.states[member] = states[member]
            self.marks[KEPT_STEP][member], self.marks[KEPT_LOSS][member] = step, losses[member]
        self.final = step - self.marks[KEPT_STEP] >= self._patience
