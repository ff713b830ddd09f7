"""Adam steps with a traced learning rate, and target networks."""

from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

P = TypeVar("P")


class Adam(struct.PyTreeNode, Generic[P]):
    """Parameters, of any pytree, with their moments."""

    params: P
    moments: optax.OptState

    @classmethod
    def create(cls, params: P) -> "Adam[P]":
        return cls(params, optax.scale_by_adam().init(params))

    def step(self, gradients: P, learning_rate: Any, epsilon: float = 1e-8) -> "Adam[P]":
        directions, moments = optax.scale_by_adam(eps=epsilon).update(gradients, self.moments)
        params = jax.tree.map(lambda value, direction: value - learning_rate * direction, self.params, directions)
        return Adam(params, moments)


def polyak(online: P, target: P, rate: Any) -> P:
    """Moves a target network `rate` of the way to the online one."""
    return optax.incremental_update(online, target, rate)


def cosine_decay(step: Array, total_steps: int) -> Array:
    """Falls from 1 to 0. Unlike optax's schedule, it takes a traced length."""
    return 0.5 * (1 + jnp.cos(jnp.pi * jnp.minimum(step / total_steps, 1)))
