"""Policy heads. Each maps features and an optional action mask to a distrax distribution."""

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from offrl.nets.distributions import ClippedNormal, TanhNormal, mask_logits
from offrl.nets.layers import output_layer

LOG_STD_RANGE, WIDE_LOG_STD_RANGE = (-5.0, 2.0), (-20.0, 2.0)
# Policies start close to uniform, or to the middle of the range, and far from tanh's flat ends.
OUTPUT_GAIN = 0.01


class Categorical(nn.Module):
    size: int

    @nn.compact
    def __call__(self, features: Array, mask: Array | None = None) -> distrax.Distribution:
        return distrax.Categorical(logits=mask_logits(output_layer(self.size, OUTPUT_GAIN)(features), mask))


class Gaussian(nn.Module):
    """A Gaussian with one standard deviation for all states. Actions beyond the bounds are clipped."""

    size: int
    tanh_mean: bool = True
    leak: float = 0.0  # is added to tanh's slope in gradients alone, so that a mean on the wrong bound can come back
    fixed_std: bool = False

    @nn.compact
    def __call__(self, features: Array, mask: Array | None = None) -> distrax.Distribution:
        mean = output_layer(self.size, OUTPUT_GAIN)(features)
        log_std = self.param("log_std", nn.initializers.zeros, (self.size,))
        if self.fixed_std:
            log_std = jax.lax.stop_gradient(log_std)
        if self.tanh_mean:
            mean = jnp.tanh(mean) + self.leak * (mean - jax.lax.stop_gradient(mean))
        return ClippedNormal(mean, jnp.exp(log_std.clip(*LOG_STD_RANGE)))


class FixedGaussian(nn.Module):
    """A Gaussian whose standard deviation is given, and only serves to explore."""

    size: int
    std: float

    @nn.compact
    def __call__(self, features: Array, mask: Array | None = None) -> distrax.Distribution:
        return ClippedNormal(output_layer(self.size, OUTPUT_GAIN)(features), jnp.full(self.size, self.std))


class TanhGaussian(nn.Module):
    """A squashed Gaussian whose standard deviation depends on the state, as in SAC."""

    size: int

    @nn.compact
    def __call__(self, features: Array, mask: Array | None = None) -> distrax.Distribution:
        mean, log_std = jnp.split(output_layer(2 * self.size, OUTPUT_GAIN)(features), 2, -1)
        return TanhNormal(mean, jnp.exp(log_std.clip(*LOG_STD_RANGE)))


class RescaledTanhGaussian(nn.Module):
    """`TanhGaussian` whose log standard deviation has a learned gain and offset, and may fall much further."""

    size: int

    @nn.compact
    def __call__(self, features: Array, mask: Array | None = None) -> distrax.Distribution:
        mean, log_std = jnp.split(output_layer(2 * self.size, OUTPUT_GAIN)(features), 2, -1)
        gain = self.param("log_std_gain", nn.initializers.ones, ())
        offset = self.param("log_std_offset", nn.initializers.constant(-1.0), ())
        return TanhNormal(mean, jnp.exp((gain * log_std + offset).clip(*WIDE_LOG_STD_RANGE)))


class Deterministic(nn.Module):
    size: int

    @nn.compact
    def __call__(self, features: Array, mask: Array | None = None) -> distrax.Distribution:
        return distrax.Independent(distrax.Deterministic(jnp.tanh(output_layer(self.size, OUTPUT_GAIN)(features))), 1)
