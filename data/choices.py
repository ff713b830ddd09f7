"""Checks what a log says of how its actions were chosen: their propensities, and which were allowed."""

from typing import Any

import numpy as np

from offrl.data import columns
from offrl.data.actions import ActionSpace, DiscreteActions
from offrl.data.errors import BadCell, OffrlError


def read_propensities(column: Any, steps: int, space: ActionSpace) -> np.ndarray:
    # In float64, since a density over many dimensions leaves float32's range.
    values = np.array(columns.as_column(column, "propensities"))
    if values.dtype.kind not in "biuf" or values.shape not in ((steps,), (steps, 1)):
        raise OffrlError(f"propensities are {values.dtype} of shape {values.shape}; give {steps} numbers.")
    values = values.astype(np.float64).reshape(-1)
    discrete = isinstance(space, DiscreteActions)
    if (strays := np.flatnonzero((values <= 0) | ~np.isfinite(values) | (discrete & (values > 1 + 1e-6)))).size:
        expected = "a probability above 0 and at most 1" if discrete else "a density above 0"
        raise BadCell("propensities", strays[0], f"{values[strays[0]]:g} is not {expected}; fix the cell.")
    return values


def check_masks(masks: np.ndarray, actions: np.ndarray, space: ActionSpace) -> DiscreteActions:
    if not isinstance(space, DiscreteActions):
        raise OffrlError("action_masks are for discrete actions, but these are continuous; drop the masks.")
    width = masks.shape[1]
    if space.origin == "inferred" and 0 in space.labels and set(space.labels) < set(range(width)):
        space = DiscreteActions(tuple(range(width)))
    if space.size != width:
        raise OffrlError(f"action_masks have {width} columns for {space.size} actions; pass action_labels to match.")
    if (forbidden := np.flatnonzero(~masks[np.arange(len(masks)), space.indices(actions)])).size:
        raise BadCell("action_masks", forbidden[0], "the logged action is not allowed; fix the mask.")
    return space
