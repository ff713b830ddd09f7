"""Which methods suit a log, and how many updates a time budget buys them."""

import math
from typing import Any, NamedTuple

import numpy as np

from offrl.data import Dataset

# What two cores make of networks of this width. Plans follow from it, not from a clock, so that they repeat.
UPDATES_PER_SECOND, WIDTH = 250, 128
TRAINING_SHARE, RANKING_SHARE, TESTING_SHARE = 0.45, 0.2, 0.05
EPOCHS, UPDATES_PER_STEP, BATCH_SIZE, ROUND = 15, 100, 256, 100
FEWEST_UPDATES = 300
# Networks' values do not settle without a discount.
LARGEST_DISCOUNT = 0.99


class Trial(NamedTuple):
    """One population. Each member is a candidate in each of `modes`."""

    algo: str
    config: dict[str, Any]
    sweep: dict[str, list[float]]
    modes: tuple[str, ...]

    @property
    def members(self) -> int:
        return math.prod(map(len, self.sweep.values()))


def shortlist(data: Dataset, discount: float, states_repeat: bool) -> list[Trial]:
    """The cheapest and safest first, since a spent budget drops the last."""
    sizes = {"hidden_sizes": (WIDTH, WIDTH), "batch_size": BATCH_SIZE}
    values = sizes | {"discount": min(discount, LARGEST_DISCOUNT)}
    # An estimate needs a continuous policy's density, and the policy that ships is the one estimated.
    modes = ("greedy", "sample") if data.action_space.kind == "discrete" else ("sample",)
    clone = Trial("bc", sizes | {"learning_rate": 1e-3}, {}, modes)
    if states_repeat:
        return [
            clone,
            Trial("spibb", {"discount": discount}, {"min_count": [5.0 * 2**power for power in range(7)]}, modes),
            Trial("certainty_equivalent", {"discount": discount}, {}, modes[:1]),
        ]
    implicit = Trial("iql", values, {"beta": [3.0, 10.0]}, modes[:1])
    if data.action_space.kind == "discrete":
        return [clone, Trial("cql", values, {"penalty_weight": [0.01, 0.2, 2.0]}, modes[:1]), implicit]
    return [clone, implicit, Trial("td3_bc", values, {"alpha": [2.5, 10.0]}, modes)]


def training_updates(data: Dataset, members: int, budget_minutes: float) -> int:
    """For each network: enough to pass over the log, and to carry a reward back through an episode."""
    wanted = max(EPOCHS * len(data) / BATCH_SIZE, UPDATES_PER_STEP * data.episode_lengths.mean(), 1000)
    return affordable(wanted, members, TRAINING_SHARE * budget_minutes)


def affordable(wanted: float, networks: int, minutes: float) -> int:
    updates = np.clip(60 * minutes * UPDATES_PER_SECOND / networks, FEWEST_UPDATES, wanted)
    return ROUND * math.ceil(updates / ROUND)
