"""A gated recurrent unit (Cho et al., 2014) that takes one step, or runs over a window."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from offrl.nets.layers import Dense, orthogonal


class GRU(nn.Module):
    """`gru(hidden, inputs, valid)` is the hidden state after each input. An episode starts from zeros.

    `hidden` has shape (batch, size). Inputs of shape (batch, features) are one step; those of shape
    (batch, time, features) are a window, and give (batch, time, size). A step that is not `valid` changes nothing.
    """

    size: int

    @nn.compact
    def __call__(self, hidden: Array, inputs: Array, valid: Array | None = None) -> Array:
        # The inputs' part of the gates is one product for the whole window, outside the scan.
        drives = Dense(3 * self.size, kernel_init=nn.initializers.lecun_normal(), name="input")(inputs)
        kernel = self.param("kernel", orthogonal(3**0.5), (self.size, 3 * self.size))
        valid = jnp.ones(inputs.shape[:-1], bool) if valid is None else valid

        def step(hidden: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
            (reset, keep, new), (own_reset, own_keep, own_new) = (
                jnp.split(part, 3, -1) for part in (given[0], hidden @ kernel)
            )
            candidate = jnp.tanh(new + nn.sigmoid(reset + own_reset) * own_new)
            after = candidate + nn.sigmoid(keep + own_keep) * (hidden - candidate)
            after = jnp.where(given[1][..., None], after, hidden)
            return after, after

        if inputs.ndim == hidden.ndim:
            return step(hidden, (drives, valid))[0]
        return jax.lax.scan(step, hidden, (drives.swapaxes(0, 1), valid.T))[1].swapaxes(0, 1)
