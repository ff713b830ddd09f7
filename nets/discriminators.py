"""Networks that score a step by how much it looks like a demonstrator's. They start at zero, where D is one half."""

from typing import NamedTuple

import flax.linen as nn
import jax
from jax import Array

from offrl.data.batch import Observations
from offrl.nets.layers import output_layer
from offrl.nets.models import Torso


class Step(NamedTuple):
    """All floats, so that two steps can be blended."""

    observations: Observations
    actions: Array  # one-hot if discrete
    next_observations: Observations
    discounts: Array  # 0 after a terminal


class Score(nn.Module):
    torso: Torso
    action_size: int
    state_only: bool

    @nn.compact
    def __call__(self, observations: Observations, actions: Array | None = None) -> Array:
        return output_layer(1, gain=0.0)(self.torso(observations, None if self.state_only else actions))[..., 0]


class Discriminator(nn.Module):
    """g(s, a), plus γ h(s') - h(s) if there is a `potential` h."""

    reward: Score
    potential: Score | None = None

    def __call__(self, step: Step) -> Array:
        scores = self.reward(step.observations, step.actions)
        if self.potential is None:
            return scores
        return scores + step.discounts * self.potential(step.next_observations) - self.potential(step.observations)

    @nn.nowrap
    def as_vectors(self, actions: Array) -> Array:
        return jax.nn.one_hot(actions, self.reward.action_size) if actions.dtype.kind in "iu" else actions
