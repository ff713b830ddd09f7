"""Early stopping. It looks after every round, so how often a run is evaluated never changes what it keeps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from offrl.runtime.devices import trees

KEPT_STEP, KEPT_LOSS, GAIN_STEP = "kept_step", "kept_loss", "gain_step"


class EarlyStopping:
    """Keeps each member's state at its lowest validation loss. It is final after `patience` updates without a gain.

    `validate` gives the members' losses from their states. A new low is a gain if it is lower by the share `min_gain`.
    """

    def __init__(self, validate: Callable[[list[Any]], Any], patience: int, states: list[Any], min_gain: float = 0.0):
        self._validate, self._patience, self._min_gain = validate, patience, min_gain
        self.states, count = list(states), len(states)
        self.marks = {KEPT_STEP: np.zeros(count, int), KEPT_LOSS: np.full(count, np.inf)}
        self.marks |= {GAIN_STEP: np.zeros(count, int)} if min_gain else {}
        self.final = np.zeros(count, bool)

    def update(self, step: int, states: list[Any]) -> None:
        losses = np.asarray(self._validate(states))
        for member in np.flatnonzero(~self.final & (losses < self.marks[KEPT_LOSS])):
            if self._min_gain and losses[member] < (1 - self._min_gain) * self.marks[KEPT_LOSS][member]:
                self.marks[GAIN_STEP][member] = step
            # A copy, since a view would keep all the other members' arrays alive.
            self.states[member] = trees.to_host(states[member])
            self.marks[KEPT_STEP][member], self.marks[KEPT_LOSS][member] = step, losses[member]
        self.final = step - self.marks[GAIN_STEP if self._min_gain else KEPT_STEP] >= self._patience
