"""An actor that remembers a fixed number of observations, in training and acting alike."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from offrl.data.batch import Observations
from offrl.nets.models import Torso
from offrl.nets.recurrent import GRU


class RecurrentActor(nn.Module):
    """Returns the head's distribution and the next memory. It never sees past actions, which it would learn to copy.

    With `valid`, the observations are windows, each read from an empty memory. Otherwise they are one step, and
    `memory`, of shape (batch, steps, width), holds a GRU state begun at each of the latest steps, oldest first.
    So a long episode never takes the GRU past the lengths that it was trained on.
    """

    torso: Torso
    head: nn.Module
    width: int

    @nn.compact
    def __call__(
        self, observations: Observations, mask: Array | None, memory: Array | None, valid: Array | None = None
    ) -> tuple[Any, Array | None]:
        features, gru = self.torso(observations), GRU(self.width, name="gru")
        if memory is None:
            recalled = gru(jnp.zeros((len(features), self.width)), features, valid)
        else:
            states = gru(memory, features[:, None])
            recalled, memory = states[:, 0], jnp.pad(states[:, 1:], ((0, 0), (0, 1), (0, 0)))
        return self.head(jnp.concatenate([features, recalled], -1), mask), memory
