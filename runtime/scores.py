"""A score over seeds, with its interval."""

import dataclasses
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class Score:
    """The sample is the seeds, however many episodes each ran. One seed gives no interval."""

    returns: tuple[float, ...]
    mean: float
    std: float | None
    low: float | None  # 95% Student-t interval of the mean
    high: float | None
    normalized: float | None  # 0 for the declared random return, 100 for the expert's

    @classmethod
    def of(cls, returns: Sequence[float], references: tuple[float, float] | None = None) -> Score:
        from scipy.special import stdtrit

        mean, count = float(np.mean(returns)), len(returns)
        normalized = 100 * (mean - references[0]) / (references[1] - references[0]) if references else None
        if count < 2:
            return cls(tuple(returns), mean, None, None, None, normalized)
        std = float(np.std(returns, ddof=1))
        margin = float(stdtrit(count - 1, 0.975)) * std / count**0.5
        return cls(tuple(returns), mean, std, mean - margin, mean + margin, normalized)

    def __str__(self) -> str:
        spread = "one seed, so no interval"
        if self.low is not None:
            spread = f"95% interval {self.low:.1f} to {self.high:.1f} over {len(self.returns)} seeds"
        scaled = "no reference scores declared" if self.normalized is None else f"normalised {self.normalized:.1f}"
        return f"{self.mean:.1f} ({spread}; {scaled})"
