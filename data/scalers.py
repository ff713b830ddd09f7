"""Statistics that bring observations and rewards to the size that networks learn from."""

import numpy as np

from offrl.data import columns

REWARD_SCALINGS = ("none", "return_range", "rms", "standard")
RETURN_RANGE = 1000.0
# Returns that differ by less than this share of their size would blow the rewards up.
MIN_RELATIVE_RANGE = 0.1


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's mean, standard deviation and constancy. A constant one gets a standard deviation of 1."""
    origin = values[0].astype(np.float64)
    total, squares = np.zeros_like(origin), np.zeros_like(origin)
    for _, chunk in columns.chunks(values):
        shifted = chunk - origin
        total += shifted.sum(0)
        squares += np.einsum("ij,ij->j", shifted, shifted)
    shift = total / len(values)
    mean, std = origin + shift, np.sqrt(np.maximum(squares / len(values) - shift**2, 0))
    constant = std <= np.finfo(np.float32).eps * np.abs(mean) + np.finfo(np.float32).tiny
    return mean.astype(np.float32), np.where(constant, 1, std).astype(np.float32), constant


def reward_centres(rewards: np.ndarray, terminals: np.ndarray, discount: float) -> np.ndarray | None:
    """What is taken from each reward, and what from that of a terminal step. The best policy stays the same.

    Only where no episode terminates, or each at once, is a constant in the rewards mere units; elsewhere it pays for
    lasting. Should an episode terminate later, online, it also gives up the constant of all the steps that it lacks.
    """
    mean = float(rewards.mean(dtype=np.float64))
    if terminals.all():
        return np.float32([mean, mean])
    return None if terminals.any() or discount == 1 else np.float32([mean, mean / (1 - discount)])


def reward_factor(scaling: str, rewards: np.ndarray, returns: np.ndarray, centre: float) -> tuple[float, str | None]:
    """What centred rewards are multiplied by, and a note if the rule could not be followed to the letter."""
    if scaling == "none" or not rewards.any():
        return 1.0, None
    if scaling in ("rms", "standard"):
        centred = rewards - centre if np.ptp(rewards) else rewards
        return float(np.mean(np.square(centred, dtype=np.float64)) ** -0.5), None
    floor = MIN_RELATIVE_RANGE * max(np.abs(returns).max(), float(np.abs(rewards).max()))
    if np.ptp(returns) >= floor:
        return float(RETURN_RANGE / np.ptp(returns)), None
    return float(RETURN_RANGE / floor), (
        f"The episodes' returns span only {np.ptp(returns):.4g}, so rewards are scaled as if they spanned {floor:.4g}."
    )
