"""What an algorithm sees of the data. Everything here is in the learner's units, after the codec."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from jax import Array

# A float32 vector or, where there are images, a dict of (height, width, channels) images and one "vector".
type Observations = Any
VECTOR = "vector"


class WithGoal(NamedTuple):
    """What a goal-conditioned network takes as its observations."""

    observations: Observations
    goals: Observations


class Relabelled(NamedTuple):
    """A batch's transitions towards other goals. They may span more steps than the batch's own."""

    observations: WithGoal
    rewards: Array  # -1 for each step before the goal, discounted
    next_observations: WithGoal
    terminals: Array  # 1 where the goal is reached, or never can be
    achieved: Observations  # the next observation as a goal
    reached: Array  # True where that is the goal
    dead_ends: Array  # True where the task terminated there, so that no other goal can follow


class Batch(NamedTuple):
    """Logged steps with a leading batch axis, followed by a time axis for windows and episodes."""

    observations: Observations
    actions: Array  # in [-1, 1], or indices; see `Spec.choices` for mixed ones
    rewards: Array
    next_observations: Observations
    terminals: Array  # 1 where the task terminated; a timeout is 0
    next_actions: Array | None = None  # for the "sarsa" unit
    action_masks: Array | None = None  # True where an action is allowed
    next_action_masks: Array | None = None
    valid: Array | None = None  # False on the padding of a window
    extras: Mapping[str, Array] | None = None  # the log's further columns, and those made by the `prepare` hook
    relabelled: Any = None  # for each of the sampling's `goals`, by name: a `Relabelled`
    fresh: Array | None = None  # in a run that acts as it learns: True on its own steps

    def at(self, time: int | slice | Array) -> Any:
        """Of windows: one time, a span of times, or one time for each row."""
        import jax

        rows = slice(None) if isinstance(time, int | slice) else jax.numpy.arange(len(time))
        return jax.tree.map(lambda column: column[rows, time], self)


@dataclasses.dataclass(frozen=True)
class Spec:
    """The shapes and ranges that `init` builds an algorithm for."""

    observation_shape: tuple[int, ...] | Mapping[str, tuple[int, ...]] = dataclasses.field(hash=False)
    action_size: int  # dimensions of a continuous action, or the number of discrete ones
    discrete: bool = False
    reward_range: tuple[float, float] = (-1.0, 1.0)
    return_range: tuple[float, float] = (-1.0, 1.0)  # undiscounted, over the logged episodes
    horizon: int = 1000  # steps in the longest logged episode
    episodic: bool = False  # most logged episodes terminate, rather than being cut
    # Mixed actions end in a one-hot block of each of these sizes, which `action_size` includes.
    choices: tuple[int, ...] = ()
    goal_shape: tuple[int, ...] | Mapping[str, tuple[int, ...]] | None = dataclasses.field(default=None, hash=False)
