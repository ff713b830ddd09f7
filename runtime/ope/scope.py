"""The discount and the horizon of a value. Their defaults are decided here, for every estimate and selection."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from offrl.algos.ope.weighting import Episodes
from offrl.data import Dataset
from offrl.data.arguments import whole_number
from offrl.data.errors import OffrlError

TERMINATING_SHARE, CUT_DISCOUNT = 0.9, 0.99
# One episode in this many may be left out, so that a log's unfinished tail does not set the horizon.
SPARE_EVERY, MIN_EPISODES_TO_SPARE = 100, 10
# Of the discounted weight of the logged steps. Below it, an estimate speaks only of how episodes begin.
LEAST_COVERED = 0.5


class Scope(NamedTuple):
    discount: float
    horizon: float
    reaches_horizon: bool  # whether the log's episodes do
    doubts: tuple[str, ...]  # why a default horizon says too little of the log


def scope_of(data: Dataset, discount: float | None = None, horizon: Any = None) -> Scope:
    """By default, the longest horizon that the log covers, and no discount unless its episodes are cut."""
    lengths, cut = lengths_and_cuts(data)
    if discount is None:
        discount = 1.0 if data.terminals[data.ends].mean() >= TERMINATING_SHARE else CUT_DISCOUNT
    steps = _horizon(horizon, lengths, cut)
    weights = np.cumsum(discount ** np.arange(lengths.max()))
    covered = weights[np.minimum(lengths, steps).astype(int) - 1].sum() / weights[lengths - 1].sum()
    doubt = (
        f"episodes are cut at different lengths, so an estimate can cover only {covered:.0%} of the log; if they ended "
        "because the task did, mark them as terminal"
    )
    doubts = (doubt,) if horizon is None and covered < LEAST_COVERED else ()
    return Scope(discount, steps, horizon != math.inf or not cut.any(), doubts)


def lengths_and_cuts(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's steps, and whether it was cut. Nothing follows a terminal, even where the log goes on."""
    whole = Episodes(data.episode_lengths)
    lengths = whole.sums(whole.running_sums(data.terminals) == data.terminals).astype(int)
    return lengths, ~data.terminals[whole.starts + lengths - 1]


def _horizon(asked: Any, lengths: np.ndarray, cut: np.ndarray) -> float:
    """By default the longest that the log covers: infinite if its episodes terminate."""
    spare = math.ceil(len(lengths) / SPARE_EVERY) if len(lengths) >= MIN_EPISODES_TO_SPARE else 0
    cuts = np.sort(lengths[cut])
    # Those cut at a time limit are the longest of all, and leaving them out would bias the rest.
    limits = cuts[(np.arange(len(cuts)) >= spare) | (cuts == lengths.max())]
    covered = float(limits[0]) if limits.size else math.inf
    if asked is None:
        return covered
    if isinstance(asked, numbers.Real) and asked == math.inf:
        return math.inf
    if whole_number("horizon", asked) > covered:
        raise OffrlError(
            f"The log's episodes are cut after {covered:,.0f} steps, before a horizon of {asked:,.0f}; ask for no more "
            "than that, or for inf with an estimator that fits a model, such as fqe."
        )
    return float(asked)
