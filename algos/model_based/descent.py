"""How each network of a model is trained: its settings, its rows, and descent with early stopping."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from offrl.algos.config import NON_NEGATIVE, static
from offrl.algos.optim import Adam, cosine_decay
from offrl.nets.network import Network

CHECKED_ROWS = 2000
MIN_GAIN, MIN_EPOCH = 0.01, 200


@struct.dataclass
class ModelConfig:
    model_members: int = static(7, "Gaussian models in the ensemble", "[1, 1000]")
    model_elite_share: float = static(0.71, "of the members, the best on held-out rows, generate steps", "(0, 1]")
    model_hidden_sizes: tuple[int, ...] = static((128, 128, 128), "widths of each member's hidden layers")
    model_steps: int = static(5000, "most updates of each member; it stops once its held-out error stalls")
    model_patience: int = static(5, "epochs that may pass without a 1% gain in that error", NON_NEGATIVE)
    model_batch_size: int = static(256, "samples in each update of a member")
    model_learning_rate: float = static(3e-3, "at the start; it follows a cosine to zero")
    model_weight_decay: float = static(0.01, "decoupled, as in AdamW", NON_NEGATIVE)


class Rows(NamedTuple):
    """The first `count` of `indices`, so that sets of any size share a compiled program."""

    indices: Any
    count: Any

    @classmethod
    def where(cls, chosen: np.ndarray) -> Rows:
        return cls(np.argsort(~chosen, kind="stable").astype(np.int32), np.int32(chosen.sum()))

    def draw(self, key: Array, size: int) -> Array:
        return self.indices[jax.random.randint(key, (size,), 0, self.count)]


def descend(
    network: Network,
    loss: Callable[[Network, Array], Array],
    error: Callable[[Network], Array],
    key: Array,
    rows: Array,
    config: ModelConfig,
) -> tuple[Any, Array]:
    """The parameters with the least `error` after any epoch, and that error. It stops once the error stalls."""
    total = config.model_steps
    # A pass over the rows, within limits that give patience a meaning on very small and very large logs.
    epoch = jnp.clip(rows // config.model_batch_size, MIN_EPOCH, max(total // 20, MIN_EPOCH))

    def update(step: Array, adam: Adam[Network]) -> Adam[Network]:
        gradients = jax.grad(loss)(adam.params, jax.random.fold_in(key, step))
        rate = config.model_learning_rate * cosine_decay(step, total)
        return adam.step(gradients, rate, weight_decay=config.model_weight_decay)

    def one_epoch(search: tuple[Any, ...]) -> tuple[Any, ...]:
        step, stalled, adam, best, least = search
        adam = jax.lax.fori_loop(step, jnp.minimum(step + epoch, total), update, adam)
        now = error(adam.params)
        stalled = jnp.where(now < (1 - MIN_GAIN) * least, 0, stalled + 1)
        best = optax.tree.where(now < least, adam.params.params, best)
        return step + epoch, stalled, adam, best, jnp.fmin(now, least)

    start = jnp.int32(0), jnp.int32(0), Adam.create(network), network.params, error(network)
    patience = config.model_patience
    return jax.lax.while_loop(lambda search: (search[0] < total) & (search[1] <= patience), one_epoch, start)[3:]
