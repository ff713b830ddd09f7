"""Turns device metrics into rows in the user's units, and says in words when something is wrong."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from offrl.data.errors import OffrlWarning
from offrl.runtime.loop.rounds import RUNNING
from offrl.runtime.policy.blueprint import Blueprint
from offrl.runtime.storage.writers import LABELS, Row
from offrl.runtime.training.members import Member

Q_MEAN, Q_CEILING, RETURN, SUCCESS_RATE = "q_mean", "q_ceiling", "return", "success_rate"
VALUES = "q_"  # metrics that start with it are shown in the log's reward units
DIFFERENCES = ("_spread", "_gap", "_inconsistency")  # those that end so are only scaled, not moved


def recorded_rows(record: Mapping[str, Any]) -> list[Row]:
    return [{name: row[name] for name in record["columns"]} for row in record["rows"]]


@dataclasses.dataclass
class History:
    blueprint: Blueprint
    members: list[Member]
    reward_range: tuple[float, float] | None
    rows: list[Row] = dataclasses.field(default_factory=list)
    alarms: dict[str, str] = dataclasses.field(default_factory=dict)  # each is raised once
    scored: list[str] = dataclasses.field(default_factory=list)  # the columns that evaluations add to the return

    def note_stops(self, stopped_at: Sequence[int], fault: Callable[[int, int], str | None] | None = None) -> None:
        """`fault(member, step)` says what went wrong in the round that began there."""
        for index, (member, step) in enumerate(zip(self.members, stopped_at, strict=True)):
            if step != RUNNING and member.stopped_at is None:
                cause = (fault and fault(index, step)) or "a loss or a parameter was no longer finite"
                self.members[index] = dataclasses.replace(member, stopped_at=int(step))
                cure = "try a lower learning rate, or look inside with eager=True"
                self.note_member("stopped", index, f"stopped: {cause}. It keeps its state from step {step:,}; {cure}.")

    def note_member(self, topic: str, index: int, predicate: str) -> None:
        """Warns once for each topic and member."""
        if (key := f"{topic} {index}") not in self.alarms:
            self.alarms[key] = f"{self._name(index)} {predicate}"
            warnings.warn(self.alarms[key], OffrlWarning, stacklevel=2)

    def add(self, step: int, metrics: Mapping[str, np.ndarray]) -> None:
        """One row for each member. A stopped member has no metrics."""
        for index, member in enumerate(self.members):
            if member.stopped_at is None and Q_MEAN in metrics:
                self._check_values(index, step, float(metrics[Q_MEAN][index]))
            row = {"step": step, "member": index, "seed": member.seed, **self.in_units(index, metrics), RETURN: None}
            self.rows.append({name: row.get(name) for name in (self.rows[0] if self.rows else row)})

    def score(self, scores: Mapping[str, Sequence[float]], end: int | None = None) -> None:
        """Puts an evaluation into the last rows before `end`. A score that is new gets a column."""
        for name, values in scores.items():
            if name not in (RETURN, *self.scored):
                self.scored.append(name)
                for row in self.rows:
                    row[name] = None
            for row, value in zip(self.rows[:end][-len(self.members) :], values, strict=True):
                row[name] = value

    def in_units(self, index: int, metrics: Mapping[str, np.ndarray]) -> Row:
        """One member's metrics, with values in the log's reward units."""
        if self.members[index].stopped_at is not None:
            return dict.fromkeys(metrics)
        values = {name: float(column[index]) for name, column in metrics.items()}
        return values | {
            name: value / self._factor if name.endswith(DIFFERENCES) else self._decoded(index, value)
            for name, value in values.items()
            if name.startswith(VALUES)
        }

    def record(self) -> dict[str, Any]:
        """For a checkpoint. Orbax sorts the keys of JSON objects, so the columns' order is kept apart."""
        return {
            "rows": self.rows,
            "columns": list(self.rows[0]) if self.rows else [],
            "alarms": self.alarms,
            "scored": self.scored,
        }

    def restore(self, record: Mapping[str, Any], stopped_at: Sequence[int]) -> None:
        self.rows, self.alarms = recorded_rows(record), record["alarms"]
        self.scored = record.get("scored", [])
        self.note_stops(stopped_at)

    def latest(self) -> dict[str, float]:
        """The members' mean of the last losses and of the last evaluation, for a progress bar."""
        shown = {}
        for name in (name for name in self.rows[-1] if "loss" in name or name in (RETURN, *self.scored)):
            values = [row[name] for row in self.rows[-100 * len(self.members) :] if row[name] is not None]
            if values:
                shown[name] = float(np.mean(values[-len(self.members) :]))
        return shown

    def diagnostics(self) -> list[dict[str, float | None]]:
        """Each member's last metrics, and the largest value that the rewards allow it."""
        return [
            {
                **{name: value for name, value in row.items() if name not in (*LABELS, RETURN, *self.scored)},
                Q_CEILING: self._decoded(index, limits[1]) if (limits := self._value_range(index)) else None,
            }
            for index, row in enumerate(self.rows[-len(self.members) :])
        ]

    @property
    def _factor(self) -> float:
        return float(self.blueprint.codec.reward_factor)

    def _discount(self, index: int) -> float:
        return float(self.members[index].settings.get("discount", getattr(self.blueprint.config, "discount", 1)))

    def _decoded(self, index: int, value: float) -> float:
        return float(self.blueprint.codec.decode_values(value, self._discount(index)))

    def _value_range(self, index: int) -> tuple[float, float] | None:
        if (discount := self._discount(index)) >= 1 or self.reward_range is None:
            return None
        return min(self.reward_range[0], 0) / (1 - discount), max(self.reward_range[1], 0) / (1 - discount)

    def _check_values(self, index: int, step: int, q_mean: float) -> None:
        if (limits := self._value_range(index)) is None:
            return
        floor, ceiling = limits
        seen = f"at step {step:,} its mean Q is {self._decoded(index, q_mean):.4g}, but the logged rewards allow"
        # The margins are for the noise of a healthy critic and of an untrained one, and below, for its pessimism.
        if q_mean > ceiling + 0.1 * (ceiling - floor) + 1:
            verdict = f"is overestimating: {seen} at most {self._decoded(index, ceiling):.4g}"
            self.note_member("ceiling", index, f"{verdict}. Keep the policy closer to the log.")
        elif q_mean < floor - (ceiling - floor) - 1:
            verdict = f"is diverging downwards: {seen} no less than {self._decoded(index, floor):.4g}"
            self.note_member("floor", index, f"{verdict}. Weaken its pessimism.")

    def _name(self, index: int) -> str:
        described: dict[str, Any] = {"seed": self.members[index].seed, **self.members[index].settings}
        return f"Member {index} ({', '.join(f'{name} {value}' for name, value in described.items())})"
