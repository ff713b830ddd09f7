"""Heads for continuous actions that hold several modes and, unlike those in `generative`, have a density."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl.nets.distributions import ClippedNormal
from offrl.nets.heads import LOG_STD_RANGE, OUTPUT_GAIN
from offrl.nets.layers import Dense, output_layer
from offrl.nets.models import select


class ClippedMixture(struct.PyTreeNode):
    """Diagonal Gaussians along axis -2, whose draws the codec clips to [-1, 1]."""

    logits: Array
    means: Array
    deviations: Array

    def log_prob(self, actions: Array) -> Array:
        each = ClippedNormal(self.means, self.deviations).clipped_log_prob(actions[..., None, :])
        return jax.nn.logsumexp(jax.nn.log_softmax(self.logits) + each, -1)

    def mode(self) -> Array:
        """The heaviest component's mean. The mixture's own mean would fall between two modes."""
        return select(self.means.swapaxes(-1, -2), self.logits.argmax(-1)[..., None])

    def sample(self, *, seed: Array) -> Array:
        component_key, noise_key = jax.random.split(seed)
        draws = self.means + self.deviations * jax.random.normal(noise_key, self.means.shape)
        return select(draws.swapaxes(-1, -2), jax.random.categorical(component_key, self.logits)[..., None])


class Mixture(nn.Module):
    """A mixture density network (Bishop, 1994)."""

    size: int
    components: int

    @nn.compact
    def __call__(self, features: Array, mask: Array | None = None) -> ClippedMixture:
        outputs = output_layer(self.components * (1 + 2 * self.size), OUTPUT_GAIN)(features)
        logits, means, log_stds = jnp.split(
            outputs.reshape(*features.shape[:-1], self.components, -1), [1, 1 + self.size], -1
        )
        # Components that start alike stay alike, so each begins narrow in a part of the range of its own.
        centres = bin_centres(jnp.arange(self.components), self.components)[:, None]
        return ClippedMixture(logits[..., 0], centres + means, jnp.exp((log_stds - 1).clip(*LOG_STD_RANGE)))


def bin_centres(indices: Array, bins: int) -> Array:
    return (2 * indices + 1) / bins - 1


class BinSequence(struct.PyTreeNode):
    """One dimension's bin after another, uniform within each. Dimension i has a hidden layer of its own, whose
    input is `drive` plus a learned vector for each earlier dimension's value (Larochelle and Murray, 2011).
    """

    drive: Array  # (..., width)
    feedback: Array  # (size, width)
    offsets: Array  # (size, width)
    kernels: Array  # (size, width, bins)
    biases: Array  # (size, bins)

    @property
    def bins(self) -> int:
        return self.biases.shape[-1]

    def log_prob(self, actions: Array) -> Array:
        indices = ((actions + 1) / 2 * self.bins).astype(int).clip(0, self.bins - 1)
        fed = bin_centres(indices, self.bins)[..., None] * self.feedback
        hidden = nn.relu(self.drive[..., None, :] + self.offsets + fed.cumsum(-2) - fed)
        logits = jnp.einsum("...iw,iwb->...ib", hidden, self.kernels) + self.biases
        return (select(jax.nn.log_softmax(logits), indices) + jnp.log(self.bins / 2)).sum(-1)

    def mode(self) -> Array:
        """The centre of each dimension's likeliest bin, given those before it."""
        return self._centres(None)

    def sample(self, *, seed: Array) -> Array:
        bin_key, offset_key = jax.random.split(seed)
        centres = self._centres(jax.random.split(bin_key, len(self.biases)))
        return centres + jax.random.uniform(offset_key, centres.shape, minval=-1) / self.bins

    def _centres(self, keys: Array | None) -> Array:
        def choose(drive: Array, dimension: tuple[Array, Array, Array, Array, Array | None]) -> tuple[Array, Array]:
            feedback, offset, kernel, bias, key = dimension
            logits = nn.relu(drive + offset) @ kernel + bias
            centres = bin_centres(logits.argmax(-1) if key is None else jax.random.categorical(key, logits), self.bins)
            return drive + centres[..., None] * feedback, centres

        dimensions = self.feedback, self.offsets, self.kernels, self.biases, keys
        return jnp.moveaxis(jax.lax.scan(choose, self.drive, dimensions)[1], 0, -1)


class Autoregressive(nn.Module):
    """Discretises each dimension, and predicts them in order (Metz, Ibarz, Jaitly and Davidson, 2017)."""

    size: int
    bins: int
    width: int = 64

    @nn.compact
    def __call__(self, features: Array, mask: Array | None = None) -> BinSequence:
        normal, zeros = nn.initializers.normal, nn.initializers.zeros
        return BinSequence(
            Dense(self.width, name="drive")(features),
            self.param("feedback", normal(1.0), (self.size, self.width)),
            self.param("offsets", normal(0.5), (self.size, self.width)),
            self.param("kernels", normal(OUTPUT_GAIN), (self.size, self.width, self.bins)),
            self.param("biases", zeros, (self.size, self.bins)),
        )
