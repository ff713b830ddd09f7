"""A model of the behaviour that made a log, by maximum likelihood, for where propensities were not logged.

It is categorical, or a Gaussian that is clipped to the bounds and whose deviation depends on the state.
"""

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos.interface import Metrics
from offrl.algos.ope import fitted
from offrl.algos.ope.fitted import Config
from offrl.algos.optim import Adam
from offrl.data import Batch, Spec
from offrl.nets.distributions import ClippedNormal
from offrl.nets.heads import LOG_STD_RANGE, OUTPUT_GAIN
from offrl.nets.layers import output_layer

LEVELS = (np.arange(10) + 0.5) / 10
# An action counts as not logged if the model finds it this much less likely than a uniform choice would.
UNLIKELY = 0.02


class ClippedGaussian(nn.Module):
    size: int

    @nn.compact
    def __call__(self, features: Array, mask: Array | None = None) -> distrax.Distribution:
        outputs = output_layer(2 * self.size, OUTPUT_GAIN)(features)
        return ClippedNormal(outputs[..., : self.size], jnp.exp(outputs[..., self.size :].clip(*LOG_STD_RANGE)))


class State(struct.PyTreeNode):
    step: Array
    model: Adam[nets.Network]


def init(key: Array, spec: Spec, config: Config) -> State:
    return State(jnp.int32(0), Adam.create(nets.actor(key, spec, config, ClippedGaussian)))


def log_likelihoods(model: nets.Network, batch: Batch) -> Array:
    return nets.acting_log_prob(model(batch.observations, batch.action_masks), batch.actions)


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    loss, gradients = jax.value_and_grad(lambda model: -fitted.fold_mean(log_likelihoods(model, batch), batch, config))(
        state.model.params
    )
    return State(state.step + 1, state.model.step(gradients, fitted.learning_rate(state.step, config))), {"loss": loss}


def predict(state: State, batch: Batch, config: Config) -> Array:
    return log_likelihoods(state.model.params, batch)


def forecasts(state: State, batch: Batch, config: Config) -> Array:
    """Chances of events, and whether they happened: that an action is chosen, or that it is under a quantile."""
    model = state.model.params(batch.observations, batch.action_masks)
    if isinstance(model, distrax.Categorical):
        return jnp.stack([model.probs, jax.nn.one_hot(batch.actions, model.num_categories)], -1)
    quantiles = model.mean()[..., None] + model.stddev()[..., None] * jax.scipy.special.ndtri(LEVELS)
    return jnp.stack([jnp.where(jnp.abs(quantiles) < 1, LEVELS, jnp.nan), batch.actions[..., None] < quantiles], -1)


def unlogged_mass(state: State, batch: Batch, config: Config) -> Array:
    """The policy's mass on actions that the behaviour hardly takes."""
    model, policy = state.model.params(batch.observations, batch.action_masks), fitted.column(batch, "policy")
    if isinstance(model, distrax.Categorical):
        return (policy * (model.probs < UNLIKELY / model.num_categories)).sum(-1)
    return (nets.acting_log_prob(model, policy.swapaxes(0, 1)) < np.log(UNLIKELY) - policy.shape[-1] * np.log(2)).mean(
        0
    )
