"""A run's last diagnostics, in words."""

from collections.abc import Mapping, Sequence

import numpy as np

from offrl.runtime.history import Q_CEILING, Q_MEAN
from offrl.runtime.probes import ACTION_DISTANCE, HELD_OUT


def describe(diagnostics: Sequence[Mapping[str, float | None]], discrete: bool) -> list[str]:
    """One line for each thing that was measured. Members that differ are shown as a range."""

    def shown(name: str, form: str = ".3g") -> str:
        values = [value for member in diagnostics if (value := member.get(name)) is not None]
        ends = dict.fromkeys(format(end(values), form) for end in (np.min, np.max) if values)
        return " to ".join(ends)

    lines = []
    if shown(Q_MEAN):
        allowed = f", where the rewards allow at most {shown(Q_CEILING)}" if shown(Q_CEILING) else ""
        lines.append(f"Mean Q of the logged actions: {shown(Q_MEAN)}{allowed}.")
    if shown("q_spread"):
        lines.append(f"The critics' deviation from each other there: {shown('q_spread')}.")
    if shown(ACTION_DISTANCE) and discrete:
        lines.append(f"The policy departs from the logged action in {shown(ACTION_DISTANCE, '.0%')} of steps.")
    elif shown(ACTION_DISTANCE):
        lines.append(f"Distance from the logged actions: {shown(ACTION_DISTANCE, '.2f')}, where their range is 2.")
    for name in (name for name in (diagnostics[0] if diagnostics else ()) if name.startswith(HELD_OUT) and shown(name)):
        trained = name.removeprefix(HELD_OUT)
        lines.append(f"{trained}: {shown(name)} on held-out episodes, {shown(trained)} in training.")
    return lines
