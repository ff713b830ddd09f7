"""Scores over tasks and seeds (Agarwal, Schwarzer, Castro, Courville and Bellemare, 2021)."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

RESAMPLES = 2000


def interquartile_mean(by_task: Sequence[np.ndarray]) -> tuple[float, float | None, float | None]:
    """Of all tasks' scores, with a 95% interval from resampling seeds within each task. Single seeds give none."""
    value = float(stats.trim_mean(np.concatenate(by_task), 0.25))
    if min(map(len, by_task)) < 2:
        return value, None, None
    rng = np.random.default_rng(0)
    resampled = np.concatenate([rng.choice(scores, (RESAMPLES, len(scores))) for scores in by_task], 1)
    low, high = np.quantile(stats.trim_mean(resampled, 0.25, axis=1), [0.025, 0.975])
    return value, float(low), float(high)


def profile(by_task: Sequence[np.ndarray], thresholds: np.ndarray) -> np.ndarray:
    """The share of runs that reach each threshold. Tasks weigh the same."""
    return np.asarray(np.mean([(scores[:, None] >= thresholds).mean(0) for scores in by_task], 0))
