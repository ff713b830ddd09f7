"""Stand-ins for networks, so that a loss can be worked by hand."""

import jax.numpy as jnp

from offrl.algos.optim import Adam
from offrl.data import Batch


def batch_of(observations, actions, rewards, next_observations, terminals, **more):
    floats = [jnp.array(column, float) for column in (observations, rewards, next_observations, terminals)]
    more = {name: jnp.array(column) for name, column in more.items()}
    return Batch(floats[0], jnp.array(actions), *floats[1:], **more)


def fixed(network):
    return Adam(network, ())
