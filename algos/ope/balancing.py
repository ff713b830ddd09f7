"""Corrects ratios of visits so that they meet the backward Bellman equation along given features.

With φ' the policy's mean of the features after a step, and c the log's mean share of the horizon, ζ + φᵀx replaces ζ:

    E[(ζ + φᵀx) (φ - γ φ')] = c E[φ(s_0,π)]

The estimate is then right if either the true ratios or Q are linear in φ (Uehara, Huang and Jiang, 2020). Some
corrected ratios may be negative.
"""

import math
from collections.abc import Callable

import numpy as np

RIDGE = 0.1  # as a share of c, which is about the least singular value that is not noise
NEGLIGIBLE_VARIANCE = 1e-8  # of a direction of φ, as a share of the largest
ROWS_PER_DIRECTION = 10  # with fewer, the correction would fit noise
ROWS_AT_ONCE = 2**12


def balanced(
    ratios: np.ndarray,
    features: Callable[[np.ndarray], np.ndarray],
    usable: np.ndarray,
    starts: np.ndarray,
    leaving: float,
) -> np.ndarray:
    """`features(steps)` stacks φ, γ φ' and φ(s,π). Steps that are not `usable` lack a successor."""
    blocks = np.array_split(np.arange(len(ratios)), math.ceil(len(ratios) / ROWS_AT_ONCE))
    shares, start_shares = usable / max(usable.sum(), 1), starts / starts.sum()

    def moments(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        here, following, expected = features(steps).astype(np.float64)
        weighted, differences = shares[steps, None] * here, shares[steps, None] * (here - following)
        residuals = leaving * start_shares[steps] @ expected - ratios[steps] @ differences
        return weighted.T @ here, differences.T @ here, residuals

    squares, flows, residuals = moments(blocks[0])
    for steps in blocks[1:]:
        squares, flows, residuals = map(np.add, (squares, flows, residuals), moments(steps), strict=True)
    if not (np.isfinite(flows).all() and squares.any()):
        return ratios

    variances, directions = np.linalg.eigh(squares)
    kept = variances > NEGLIGIBLE_VARIANCE * variances[-1]
    kept[: -max(1, usable.sum() // ROWS_PER_DIRECTION)] = False
    whiten = directions[:, kept] / np.sqrt(variances[kept])
    flows, ridge = whiten.T @ flows @ whiten, (RIDGE * leaving) ** 2 * np.eye(kept.sum())
    weights = whiten @ np.linalg.solve(flows.T @ flows + ridge, flows.T @ whiten.T @ residuals)
    return ratios + np.concatenate([features(steps)[0] @ weights for steps in blocks])
