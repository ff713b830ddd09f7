"""Whether learning online has left a member worse off than it began, in which case it gets its first state back."""

import numpy as np

CHECKPOINT = "best of first and last"  # what the result of such a run says that it holds


def has_fallen(first: np.ndarray, last: np.ndarray) -> bool:
    """From two policies' returns on the same episodes: whether the mean fell by more than its standard error."""
    changes = last - first
    return len(changes) > 1 and bool(changes.mean() < -changes.std(ddof=1) / np.sqrt(len(changes)))


def note(first: np.ndarray, last: np.ndarray, step: int, member: int) -> str:
    return (
        f"fell from a return of {first.mean():,.5g} to {last.mean():,.5g}, so it keeps the policy that it began "
        f"with; give it more steps. policy_at({step}, {member}) is the one that it learned."
    )
