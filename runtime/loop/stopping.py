"""Early stopping. It looks after every round, so how often a run is evaluated never changes what it keeps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from offrl.runtime.devices import trees

KEPT_STEP, KEPT_LOSS = "kept_step", "kept_loss"


class EarlyStopping:
    """Keeps each member's state at its lowest validation loss. Once that is `patience` updates old, it is final.

    `validate` gives the members' losses from their states. A new low must gain the share `min_gain` on the last.
    """

    def __init__(self, validate: Callable[[list[Any]], Any], patience: int, states: list[Any], min_gain: float = 0.0):
        self._validate, self._patience, self._min_gain = validate, patience, min_gain
        self.states, count = list(states), len(states)
        self.marks = {KEPT_STEP: np.zeros(count, int), KEPT_LOSS: np.full(count, np.inf)}
        self.final = np.zeros(count, bool)

    def update(self, step: int, states: list[Any]) -> None:
        losses = np.asarray(self._validate(states))
        for member in np.flatnonzero(~self.final & (losses < (1 - self._min_gain) * self.marks[KEPT_LOSS])):
            # A copy, since a view would keep all the other members' arrays alive.
            self.states[member] = trees.to_host(states[member])
            self.marks[KEPT_STEP][member], self.marks[KEPT_LOSS][member] = step, losses[member]
        self.final = step - self.marks[KEPT_STEP] >= self._patience
