"""How a trained policy starts on new experience without losing what it knows.

Its value functions know nothing of the new states, and an actor would follow their errors, at a learning rate that may
have just jumped back from zero. So the values catch up first, and the actor's steps then grow from nothing.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from offrl.algos.interface import Algorithm
from offrl.algos.optim import TrainState

GROWTH = 2  # steps reach their full size over this many times the wait
# A value travels back one step in 1 / rate updates, which at the usual 0.005 is far too slow for the wait.
TARGET_RATE = 0.05


@dataclasses.dataclass(frozen=True)
class Warmup:
    """It depends on the step alone, so a resumed run continues it exactly."""

    wait: int  # updates

    @staticmethod
    def has_actor(algorithm: Algorithm, state: Any) -> bool:
        """If not, the policy is greedy on its values, and would lose return if it were held or slowed."""
        trained = [node.params for node in jax.tree.leaves(state, _is_trained) if _is_trained(node)]
        acting = _ids(algorithm.acting_params(state)) & _ids(trained)
        return not algorithm.q_values and bool(acting - _ids(algorithm.value_params(state)))

    def config_at(self, step: Array, config: Any) -> Any:
        """With target networks that follow quickly, for as long as an actor would be slowed."""
        size = self._size(step - self.wait)
        if isinstance(rate := getattr(config, "target_rate", None), Array):
            config = dataclasses.replace(config, target_rate=rate + (1 - size) * jnp.maximum(TARGET_RATE - rate, 0))
        # These losses correct a large error no faster than a small one, so quick targets would run away from them.
        bounded = getattr(config, "huber", False) or getattr(config, "quantiles", 1) > 1
        if isinstance(period := getattr(config, "target_period", None), Array) and not bounded:
            shortest = jnp.minimum(period, round(1 / TARGET_RATE))
            config = dataclasses.replace(config, target_period=jnp.where(size < 1, shortest, period))
        return config

    def shortened(self, algorithm: Algorithm, step: Array, before: Any, after: Any) -> Any:
        """`after`, with each `TrainState` but the values moved only part of the way. Optimisers see every gradient."""
        if not self.has_actor(algorithm, before):
            return after
        values = _ids(algorithm.value_params(before))
        size = self._size(step - self.wait if values else step)

        def shorten(old: Any, new: Any) -> Any:
            # Temperatures wait too, or they would wind up against an actor that cannot answer.
            if not _is_trained(old) or _ids(old.params) & values:
                return new
            return new.replace(params=jax.tree.map(lambda a, b: a + size * (b - a), old.params, new.params))

        return jax.tree.map(shorten, before, after, is_leaf=_is_trained)

    def _size(self, step: Array) -> Array:
        return jnp.clip((step + 1) / (GROWTH * self.wait), 0, 1)


def _is_trained(node: Any) -> bool:
    return isinstance(node, TrainState)


def _ids(tree: Any) -> set[int]:
    """The hooks hand back a state's own arrays, which tells its parts apart whatever their names."""
    return set(map(id, jax.tree.leaves(tree)))
