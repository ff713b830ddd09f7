"""Stand-ins for networks, so that a loss can be worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np

from offrl.algos.optim import Adam
from offrl.data import Batch


def batch_of(observations, actions, rewards, next_observations, terminals, **more):
    floats = [jnp.array(column, float) for column in (observations, rewards, next_observations, terminals)]
    more = {name: jnp.array(column) for name, column in more.items()}
    return Batch(floats[0], jnp.array(actions), *floats[1:], **more)


def fixed(network):
    return Adam(network, ())


KEY = jax.random.key(0)
BATCH = batch_of([[1], [2]], [[0.5], [-0.5]], [1, 2], [[3], [4]], [0, 1])


def critics(observations, actions):
    """Q1 = s + a and Q2 = 2s + a."""
    return jnp.stack([(scale * observations + actions)[..., 0] for scale in (1, 2)])


def td_error(next_value):
    """The loss of `critics` on `BATCH` at a discount of 0.5. They say (1.5, 1.5) and (2.5, 3.5); row 2 ends."""
    target = 1 + 0.5 * next_value
    return ((1.5 - target) ** 2 + (2.5 - target) ** 2 + 0.5**2 + 1.5**2) / 2


class Scripted:
    """A policy that always draws a quarter of the observation, at a log-density of minus the observation."""

    event_shape = (1,)

    def __init__(self, observations, mask=None):
        self.observations = observations

    def sample_and_log_prob(self, seed, sample_shape=()):
        drawn = jnp.broadcast_to(self.observations, (*np.ravel(sample_shape).astype(int), *self.observations.shape))
        return drawn / 4, -drawn[..., 0]

    def sample(self, seed, sample_shape=()):
        return self.sample_and_log_prob(seed, sample_shape)[0]

    def log_prob(self, actions):
        return actions[..., 0] - 3
