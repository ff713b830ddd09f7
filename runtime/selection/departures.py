"""Where a policy leaves the logged actions: how often, towards what, and in which rows."""

import collections
from typing import Any

import numpy as np
import pandas as pd

from offrl.data import Dataset
from offrl.data.actions import ContinuousActions
from offrl.runtime.policy.policy import Policy

ROWS, SHOWN, BINS = 4096, 12, 4
SMALLEST_GROUP = 0.03  # of the rows


def departures(policy: Policy, data: Dataset, seed: int) -> dict[str, Any]:
    """On a sample of rows. A departure is another choice, or a distance as a share of the actions' range."""
    rows = np.sort(np.random.default_rng(seed).permutation(len(data))[:ROWS])
    seen = data.shown({name: part[rows] for name, part in data.store.parts.items()})
    policy = policy.with_mode(policy.mode, policy.epsilon)
    policy.reset(seed)
    chosen = policy.act(seen, mask=None if data.store.masks is None else data.store.masks[rows])
    logged, space, changes = data.actions[rows], policy.action_space, []
    if isinstance(space, ContinuousActions):
        logged, chosen = logged.reshape(len(rows), -1), chosen.reshape(len(rows), -1)
        apart = (np.abs(chosen - logged) / np.maximum(np.subtract(space.high, space.low), 1e-30)).mean(1)
        names = data.schema.actions if data.schema else [f"action {index}" for index in range(space.size)]
        actions = list(zip(names, logged.mean(0).tolist(), chosen.mean(0).tolist(), strict=True))
    else:
        chosen = policy.schema.joined(chosen) if policy.schema and chosen.ndim > 1 else chosen
        apart = (chosen != logged).astype(float)
        shares = pd.DataFrame([pd.Series(each).value_counts(normalize=True).to_dict() for each in (logged, chosen)])
        shares = shares.fillna(0)
        actions = [
            (str(label), float(shares[label][0]), float(shares[label][1]))
            for label in shares.max().nlargest(SHOWN).index
        ]
        pairs = collections.Counter(zip(map(str, logged[apart > 0]), map(str, chosen[apart > 0]), strict=True))
        changes = [(*pair, count / len(rows)) for pair, count in pairs.most_common(SHOWN)]
    return {
        "kind": space.kind,
        "rows": len(rows),
        "overall": float(apart.mean()),
        "actions": actions[:SHOWN],
        "changes": changes,
        "groups": _groups(seen, data, apart),
    }


def _groups(seen: Any, data: Dataset, apart: np.ndarray) -> list[tuple[str, str, float, float]]:
    """For each column, its group of rows with the most departure: (column, values, share of rows, departure)."""
    if isinstance(seen, np.ndarray) and seen.ndim <= 2:
        table = pd.DataFrame(seen.reshape(len(seen), -1))
        seen = table.set_axis(data.column_names or [f"observation {index}" for index in table], axis=1)
    found = []
    for name, column in seen.items() if isinstance(seen, pd.DataFrame) else ():
        if column.dtype != "category" and column.nunique() > BINS:
            column = pd.qcut(column, BINS, duplicates="drop")
        groups = pd.Series(apart).groupby(column, observed=True).agg(["mean", "size"])
        groups = groups[groups["size"].between(SMALLEST_GROUP * len(apart), len(apart) - 1)]
        if len(groups):
            best = groups.iloc[groups["mean"].argmax()]
            values = (
                f"{best.name.left:.3g} to {best.name.right:.3g}" if isinstance(best.name, pd.Interval) else best.name
            )
            found.append((str(name), str(values), float(best["size"] / len(apart)), float(best["mean"])))
    return sorted(found, key=lambda group: -group[3])[:SHOWN]
