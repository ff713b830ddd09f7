"""The networks of a learned world: a Gaussian over what a step changes, and a classifier of its flags."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from offrl.nets.layers import MLP, output_layer

LOG_VARIANCE_RANGE = (-10.0, 0.5)


class GaussianModel(nn.Module):
    """A mean and a log-variance, softly held within learned limits (Chua et al., 2018)."""

    hidden_sizes: tuple[int, ...]
    size: int

    @nn.compact
    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        features = MLP(self.hidden_sizes, activation=nn.swish, name="mlp")(inputs)
        mean, log_variance = jnp.split(output_layer(2 * self.size, 0.1)(features), 2, -1)
        floor = self.param("floor", nn.initializers.constant(LOG_VARIANCE_RANGE[0]), (self.size,))
        ceiling = self.param("ceiling", nn.initializers.constant(LOG_VARIANCE_RANGE[1]), (self.size,))
        return mean, floor + nn.softplus(ceiling - nn.softplus(ceiling - log_variance) - floor)

    @classmethod
    def fitting(cls, params: Any) -> GaussianModel:
        """The module that these parameters, stacked or not, belong to."""
        widths = [params["mlp"][f"layer_{depth}"]["bias"].shape[-1] for depth in range(len(params.get("mlp", ())))]
        return cls(tuple(widths), params["floor"].shape[-1])


class Classifier(nn.Module):
    """The logits of independent flags."""

    size: int
    hidden_sizes: tuple[int, ...] = (64, 64)

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        return output_layer(self.size, 0.1)(MLP(self.hidden_sizes, name="mlp")(inputs))
