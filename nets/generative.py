"""Heads that turn noise into continuous actions, and so can hold several modes. None has a density.

Each maps features to a `Generator`, which has `sample` and `mode` like a distribution, and `loss` to clone by.
"""

import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from offrl.nets.distributions import fixed_key
from offrl.nets.layers import MLP, output_layer
from offrl.nets.network import Network

MODE_DRAWS = 16
TIME_FREQUENCIES = 4


class Field(nn.Module):
    """A function of the features, a point and perhaps a time in [0, 1]. Their leading axes broadcast."""

    size: int
    mlp: MLP

    @nn.compact
    def __call__(self, features: Array, points: Array, times: Array | None = None) -> Array:
        parts = [features, points]
        if times is not None:
            angles = times[..., None] * (math.pi / 2 * 2 ** np.arange(TIME_FREQUENCIES, dtype=np.float32))
            parts += [jnp.sin(angles), jnp.cos(angles)]
        return output_layer(self.size, gain=0.1)(self.mlp(*parts))


class Generator(struct.PyTreeNode):
    field: Network
    features: Array

    @property
    def size(self) -> int:
        return self.field.module.size

    @property
    def noise_shape(self) -> tuple[int, ...]:
        return (self.size,)

    def generate(self, noise: Array) -> Array:
        """The actions for standard normal noise, whose leading axes broadcast against the features'."""
        raise NotImplementedError

    def loss(self, actions: Array, key: Array) -> Array:
        """For each row. Its descent clones these actions."""
        raise NotImplementedError

    def sample(self, *, seed: Array, sample_shape: int | Sequence[int] = ()) -> Array:
        leading = (*np.ravel(sample_shape).astype(int), *self.features.shape[:-1])
        return self.generate(jax.random.normal(seed, (*leading, *self.noise_shape)))

    def fixed_draws(self, count: int) -> Array:
        """Draws from noise that is the same in every row and every call."""
        return self.generate(
            jax.random.normal(fixed_key(), (count, *[1] * (self.features.ndim - 1), *self.noise_shape))
        )

    def mode(self) -> Array:
        """Of a few fixed draws, the one whose neighbours lie closest. The mean would fall between two modes."""
        draws = self.fixed_draws(MODE_DRAWS)
        distances = jnp.sort(jnp.square(draws[:, None] - draws).sum(-1), 1)
        densest = distances[:, : MODE_DRAWS // 3].sum(1).argmin(0)
        return jnp.take_along_axis(draws, densest[None, ..., None], 0)[0]

    def _spread(self, noise: Array) -> Array:
        """`noise` of one action's shape, with a row for each row of features."""
        return jnp.broadcast_to(noise, jnp.broadcast_shapes(noise.shape, (*self.features.shape[:-1], 1)))


class Diffusion(Generator):
    """Denoising diffusion (Ho, Jain and Abbeel, 2020), on the variance-preserving schedule that suits few steps."""

    steps: int = struct.field(pytree_node=False)

    @property
    def noise_shape(self) -> tuple[int, ...]:
        return (self.steps, self.size)

    def schedule(self) -> tuple[Array, Array]:
        """Times from 0 to 1, and the share of the action's variance that is left at each.

        They crowd towards 0. Five even steps end so noisily that even an exact denoiser lands between two modes.
        """
        times = (jnp.arange(self.steps + 1) / self.steps) ** 2
        return times, jnp.exp(-0.1 * times - 4.95 * times**2)

    def loss(self, actions: Array, key: Array) -> Array:
        step_key, noise_key = jax.random.split(key)
        step = jax.random.randint(step_key, actions.shape[:-1], 1, self.steps + 1)
        times, kept = (column[step] for column in self.schedule())
        noise = jax.random.normal(noise_key, actions.shape)
        noised = jnp.sqrt(kept)[..., None] * actions + jnp.sqrt(1 - kept)[..., None] * noise
        return jnp.square(self.field(self.features, noised, times) - noise).mean(-1)

    def generate(self, noise: Array) -> Array:
        def denoise(points: Array, step: tuple[Array, ...]) -> tuple[Array, None]:
            time, kept, kept_before, fresh = step
            clean = (points - jnp.sqrt(1 - kept) * self.field(self.features, points, time)) / jnp.sqrt(kept)
            beta, rest = 1 - kept / kept_before, (1 - kept_before) / (1 - kept)
            mean = beta * jnp.sqrt(kept_before) / (1 - kept) * clean.clip(-1, 1) + rest * jnp.sqrt(1 - beta) * points
            return mean + jnp.sqrt(beta * rest) * fresh, None

        times, kept = self.schedule()
        # The last step, to time 0, adds no noise, so its draw is free to be the start.
        draws = jnp.moveaxis(noise, -2, 0)
        steps = tuple(column[::-1] for column in (times[1:], kept[1:], kept[:-1], draws))
        return jax.lax.scan(denoise, self._spread(draws[0]), steps)[0].clip(-1, 1)


class Flow(Generator):
    """Flow matching along straight paths (Lipman, Chen, Ben-Hamu, Nickel and Le, 2023)."""

    steps: int = struct.field(pytree_node=False)

    def loss(self, actions: Array, key: Array) -> Array:
        time_key, noise_key = jax.random.split(key)
        times, noise = jax.random.uniform(time_key, actions.shape[:-1]), jax.random.normal(noise_key, actions.shape)
        points = noise + times[..., None] * (actions - noise)
        return jnp.square(self.field(self.features, points, times) - (actions - noise)).mean(-1)

    def generate(self, noise: Array) -> Array:
        def euler(points: Array, time: Array) -> tuple[Array, None]:
            return points + self.field(self.features, points, time) / self.steps, None

        return jax.lax.scan(euler, self._spread(noise), jnp.arange(self.steps) / self.steps)[0].clip(-1, 1)


class OneStep(Generator):
    """One pass from noise to an action. It has no cloning loss: it learns by copying another generator."""

    def unclipped(self, noise: Array) -> Array:
        return self.field(self.features, noise)

    def generate(self, noise: Array) -> Array:
        return self.unclipped(noise).clip(-1, 1)


class Latent(Generator):
    """A conditional VAE (Sohn, Lee and Yan, 2015), with two latent dimensions for each of the action's."""

    encoder: Network
    kl_weight: float = struct.field(pytree_node=False)

    @property
    def noise_shape(self) -> tuple[int, ...]:
        return (2 * self.size,)

    def loss(self, actions: Array, key: Array) -> Array:
        mean, log_std = jnp.split(self.encoder(self.features, actions), 2, -1)
        log_std = log_std.clip(-8, 4)
        decoded = self.generate(mean + jnp.exp(log_std) * jax.random.normal(key, mean.shape))
        kl = (jnp.square(mean) + jnp.exp(2 * log_std) - 1) / 2 - log_std
        return jnp.square(decoded - actions).mean(-1) + self.kl_weight * kl.mean(-1)

    def generate(self, noise: Array) -> Array:
        return jnp.tanh(self.field(self.features, noise))


def cloning_loss(policy: Any, actions: Array, key: Array) -> Array:
    """For each row: the negative log-likelihood, or what a generator has in its place."""
    return policy.loss(actions, key) if isinstance(policy, Generator) else -policy.log_prob(actions)


class _Head(nn.Module):
    size: int
    hidden_sizes: tuple[int, ...]
    precision: str

    def make_field(self, name: str, outputs: int, features: Array, points: int, timed: bool = False) -> Network:
        """A network of its own, unlike a submodule, can be called in a scan after the head has returned."""
        module = Field(outputs, MLP(self.hidden_sizes, self.precision, parent=None), parent=None)
        example = features, jnp.zeros(points), jnp.zeros(()) if timed else None
        variable = self.variable("params", name, lambda: module.init(self.make_rng("params"), *example)["params"])
        return Network(module, variable.value)


class DiffusionHead(_Head):
    steps: int = 10

    @nn.compact
    def __call__(self, features: Array, mask: Array | None = None) -> Diffusion:
        return Diffusion(self.make_field("denoiser", self.size, features, self.size, timed=True), features, self.steps)


class FlowHead(_Head):
    steps: int = 10

    @nn.compact
    def __call__(self, features: Array, mask: Array | None = None) -> Flow:
        return Flow(self.make_field("velocity", self.size, features, self.size, timed=True), features, self.steps)


class OneStepHead(_Head):
    @nn.compact
    def __call__(self, features: Array, mask: Array | None = None) -> OneStep:
        return OneStep(self.make_field("field", self.size, features, self.size), features)


class LatentHead(_Head):
    kl_weight: float = 0.05

    @nn.compact
    def __call__(self, features: Array, mask: Array | None = None) -> Latent:
        decoder = self.make_field("decoder", self.size, features, 2 * self.size)
        return Latent(decoder, features, self.make_field("encoder", 4 * self.size, features, self.size), self.kl_weight)
