"""Dense stacks and ensembles. The precision of every network's hidden products is decided here."""

import itertools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from offrl.nets.precision import bfloat16_matmul, resolved

# Narrower products gain nothing from bfloat16, and they are the ones that read the raw inputs.
MIN_BFLOAT16_WIDTH = 128


def orthogonal(gain: float) -> Callable[..., Array]:
    """One QR decomposition at a time: on a CPU, batched ones side by side can deadlock XLA's thread pool."""

    def init(key: Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
        return jax.custom_batching.sequential_vmap(lambda key: nn.initializers.orthogonal(gain)(key, shape, dtype))(key)

    return init


hidden_init = orthogonal(2**0.5)


class Dense(nn.Module):
    features: int
    precision: str = "float32"
    kernel_init: Callable[..., Array] = hidden_init
    bias_init: Callable[..., Array] = nn.initializers.zeros

    @nn.compact
    def __call__(self, *parts: Array) -> Array:
        """Of the parts side by side. Their leading axes broadcast, and a part that many rows share is read once."""
        if len({part.shape[:-1] for part in parts}) == 1:
            parts = (jnp.concatenate(parts, -1),)
        ends = list(itertools.accumulate(part.shape[-1] for part in parts))
        kernel = self.param("kernel", self.kernel_init, (ends[-1], self.features))
        bias = self.param("bias", self.bias_init, (self.features,))
        kernels = jnp.split(kernel, ends[:-1]) if ends[:-1] else [kernel]
        return sum(map(self._product, parts, kernels, strict=True), bias)

    def _product(self, inputs: Array, kernel: Array) -> Array:
        lowered = min(kernel.shape) >= MIN_BFLOAT16_WIDTH and resolved(self.precision) == "bfloat16"
        # XLA's fast products take one row axis.
        rows = inputs.reshape(-1, inputs.shape[-1])
        product = bfloat16_matmul(rows, kernel) if lowered else rows @ kernel
        return product.reshape(*inputs.shape[:-1], self.features)


def output_layer(features: int, gain: float = 1.0, name: str = "output") -> Dense:
    """A last layer, which is always float32."""
    return Dense(features, kernel_init=orthogonal(gain), name=name)


class MLP(nn.Module):
    """Hidden layers only. Dropout is active when the network is called with a key."""

    hidden_sizes: tuple[int, ...]
    precision: str = "float32"
    layer_norm: bool = False
    dropout: float = 0.0
    activation: Callable[[Array], Array] = nn.relu
    late_norm: bool = False  # LayerNorm follows the activation

    @nn.compact
    def __call__(self, *parts: Array) -> Array:
        """The parts are as for `Dense`."""
        if not self.hidden_sizes:
            leading = jnp.broadcast_shapes(*(part.shape[:-1] for part in parts))
            return jnp.concatenate([jnp.broadcast_to(part, (*leading, part.shape[-1])) for part in parts], -1)
        for depth, size in enumerate(self.hidden_sizes):
            # Without a bias, LayerNorm forgets the inputs' length, and the network jumps where they pass through zero.
            bias_init = nn.initializers.normal((2 / size) ** 0.5) if self.layer_norm else nn.initializers.zeros
            features = Dense(size, self.precision, bias_init=bias_init, name=f"layer_{depth}")(*parts)
            if self.layer_norm and not self.late_norm:
                features = nn.LayerNorm(name=f"norm_{depth}")(features)
            features = self.activation(features)
            if self.layer_norm and self.late_norm:  # named apart, so that neither order takes the other's weights
                features = nn.LayerNorm(name=f"late_norm_{depth}")(features)
            features = nn.Dropout(self.dropout, deterministic=not self.has_rng("dropout"))(features)
            parts = (features,)
        return features


class Ensemble(nn.Module):
    """Copies of `member` with stacked parameters. All see the same inputs; outputs gain a first axis."""

    member: nn.Module
    size: int

    @nn.compact
    def __call__(self, *inputs: Any) -> Any:
        return nn.vmap(
            lambda member: member(*inputs),
            variable_axes={"params": 0},
            split_rngs={"params": True, "dropout": True},
            axis_size=self.size,
        )(self.member)
