"""Turns device metrics into rows in the user's units, and says in words when something is wrong."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offrl.data.errors import OffrlWarning
from offrl.runtime.blueprint import Blueprint
from offrl.runtime.logs import Row
from offrl.runtime.members import Member
from offrl.runtime.rounds import RUNNING

Q_MEAN, RETURN = "q_mean", "return"


@dataclasses.dataclass
class History:
    blueprint: Blueprint
    members: list[Member]
    rows: list[Row] = dataclasses.field(default_factory=list)
    alarms: dict[str, str] = dataclasses.field(default_factory=dict)  # each is raised once

    def note_stops(self, stopped_at: Sequence[int]) -> None:
        for index, (member, step) in enumerate(zip(self.members, stopped_at, strict=True)):
            if step != RUNNING:
                self.members[index] = dataclasses.replace(member, stopped_at=int(step))
                self._alarm(
                    f"stopped {index}",
                    f"{self._name(index)} stopped: a loss or a parameter was no longer finite. It keeps its state "
                    f"from step {step:,}; try a lower learning rate.",
                )

    def add(self, step: int, metrics: Mapping[str, np.ndarray], returns: Sequence[np.ndarray] | None) -> list[Row]:
        """One row for each member. A stopped member has no metrics."""
        rows = []
        for index, member in enumerate(self.members):
            running = member.stopped_at is None
            values = {name: float(column[index]) if running else None for name, column in metrics.items()}
            if (q_mean := values.get(Q_MEAN)) is not None:
                self._check_ceiling(index, step, q_mean)
                values[Q_MEAN] = q_mean / float(self.blueprint.codec.reward_factor)
            score = None if returns is None else float(returns[index].mean())
            rows.append({"step": step, "member": index, "seed": member.seed, **values, RETURN: score})
        self.rows += rows
        return rows

    def latest(self) -> dict[str, float]:
        """The members' mean of the last losses and of the last evaluation, for a progress bar."""
        shown = {}
        for name in (name for name in self.rows[-1] if "loss" in name or name == RETURN):
            values = [row[name] for row in self.rows[-100 * len(self.members) :] if row[name] is not None]
            if values:
                shown[name] = float(np.mean(values[-len(self.members) :]))
        return shown

    def _check_ceiling(self, index: int, step: int, q_mean: float) -> None:
        discount = self.members[index].settings.get("discount", getattr(self.blueprint.config, "discount", 1))
        if discount >= 1:
            return
        low, high = self.blueprint.spec.reward_range
        floor, ceiling = min(low, 0) / (1 - discount), max(high, 0) / (1 - discount)
        # The margin is for the noise of a healthy critic, and of an untrained one.
        if q_mean > ceiling + 0.1 * (ceiling - floor) + 1:
            factor = float(self.blueprint.codec.reward_factor)
            self._alarm(
                f"ceiling {index}",
                f"{self._name(index)} is overestimating: at step {step:,} its mean Q is {q_mean / factor:.4g}, but the "
                f"logged rewards allow at most {ceiling / factor:.4g}. Keep the policy closer to the log.",
            )

    def _name(self, index: int) -> str:
        described: dict[str, Any] = {"seed": self.members[index].seed, **self.members[index].settings}
        return f"Member {index} ({', '.join(f'{name} {value}' for name, value in described.items())})"

    def _alarm(self, key: str, message: str) -> None:
        if key not in self.alarms:
            self.alarms[key] = message
            warnings.warn(message, OffrlWarning, stacklevel=2)
