"""Checks fitted propensities against held-out steps."""

from typing import NamedTuple

import numpy as np

BINS = 10


class Bin(NamedTuple):
    """Events of which a behaviour model gave about the same chance, and how often they happened."""

    predicted: float
    observed: float
    events: int


def calibration(probabilities: np.ndarray, happened: np.ndarray) -> tuple[Bin, ...]:
    """Bins of about equal size. Events whose chance is NaN are left out."""
    probabilities, happened = probabilities[~np.isnan(probabilities)], happened[~np.isnan(probabilities)]
    bins = (
        np.searchsorted(np.quantile(probabilities, np.arange(1, BINS) / BINS), probabilities)
        if probabilities.size
        else happened * 0
    )
    sums = zip(*(np.bincount(bins, weights) for weights in (probabilities, happened, None)), strict=True)
    return tuple(Bin(float(chance / count), float(hits / count), int(count)) for chance, hits, count in sums if count)


def calibration_error(bins: tuple[Bin, ...]) -> float:
    return sum(abs(each.predicted - each.observed) * each.events for each in bins) / max(sum(b.events for b in bins), 1)
