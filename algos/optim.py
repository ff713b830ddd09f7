"""Adam steps with a traced learning rate, and target networks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array


class Adam[P](struct.PyTreeNode):
    """Parameters, of any pytree, with their moments."""

    params: P
    moments: optax.OptState

    @classmethod
    def create(cls, params: P) -> Adam[P]:
        return cls(params, optax.scale_by_adam().init(params))

    def step(self, gradients: P, learning_rate: Any, epsilon: float = 1e-8, weight_decay: Any = None) -> Adam[P]:
        directions, moments = optax.scale_by_adam(eps=epsilon).update(gradients, self.moments)
        if weight_decay is not None:
            directions = optax.tree.add_scale(directions, weight_decay, self.params)
        params = jax.tree.map(lambda value, direction: value - learning_rate * direction, self.params, directions)
        return Adam(params, moments)

    def minimise[A](
        self, loss: Callable[[P], tuple[Array, A]], learning_rate: Any, weight_decay: Any = None
    ) -> tuple[Adam[P], A]:
        """One step down a loss that returns (scalar, anything). That anything is handed back."""
        gradients, extra = jax.grad(loss, has_aux=True)(self.params)
        return self.step(gradients, learning_rate, weight_decay=weight_decay), extra

    def clip(self, low: float | None, high: float | None) -> Adam[P]:
        return self.replace(params=jax.tree.map(lambda value: value.clip(low, high), self.params))


def polyak[P](online: P, target: P, rate: Any) -> P:
    """Moves a target network `rate` of the way to the online one."""
    return optax.incremental_update(online, target, rate)


def cosine_decay(step: Array, total_steps: int) -> Array:
    """Falls from 1 to 0. Unlike optax's schedule, it takes a traced length."""
    return 0.5 * (1 + jnp.cos(jnp.pi * jnp.minimum(step / total_steps, 1)))
