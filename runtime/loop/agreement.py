"""Several processes must stop and save at the same step, so each takes up what any of them is asked."""

import dataclasses
import time
from typing import NamedTuple

import numpy as np

from offrl.runtime.devices import hosts

# They compare notes about this often, since the devices wait while they do.
SECONDS = 1.0


class Requests(NamedTuple):
    """What the world outside asks of a run after a round."""

    interrupt: int = 0  # Ctrl-C
    signal: int = 0  # the number of any other
    overdue: int = 0  # a checkpoint is


@dataclasses.dataclass
class Agreement:
    """Their clocks differ, so each meeting also sets the step of the next."""

    next_step: int = 0
    last_step: int = 0
    last_time: float | None = None

    def on(self, own: Requests, step: int, ending: bool) -> Requests:
        if step < self.next_step and not ending:
            return Requests()
        now, passed = time.monotonic(), step - self.last_step
        ahead = 0 if self.last_time is None else passed * min(SECONDS / (now - self.last_time), 2)
        *asked, ahead = hosts.from_each(np.array([*own, ahead], np.int64)).max(0).tolist()
        self.next_step, self.last_step, self.last_time = step + ahead, step, now
        return Requests(*asked)
