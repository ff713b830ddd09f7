"""Marginalised importance sampling by the forward Bellman equation (Liu, Li, Tang and Zhou, 2018).

The ratio p of the policy's discounted state visits to the log's, d, satisfies

    d(s') p(s') = c d_0(s') + γ Σ_{s,a} d(s) p(s) π(a|s) P(s'|s,a)

where the constant c keeps p near 1. With a target pt on the right, this loss is least where the equation holds:

    L(p) = E[p(s)] - c E[log p(s_0)] - γ E[pt(s) π(a|s)/b(a|s) log p(s')]

The paper minimises the residual under a kernel instead, which needs a width. Gelada and Bellemare (2019) iterate as
here, but restart from d in place of d_0, which values another task.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos.interface import Metrics
from offrl.algos.ope import fitted
from offrl.algos.ope.fitted import Config
from offrl.algos.optim import Adam, polyak
from offrl.data import Batch, Spec
from offrl.data.batch import Observations
from offrl.data.sampling import Sampling

# Where the policy goes and the log does not, the loss has no least value.
LARGEST_LOG_RATIO = 10.0


class State(struct.PyTreeNode):
    step: Array
    ratio: Adam[nets.Network]
    target: nets.Network


def sampling(config: Config) -> Sampling:
    return fitted.WITH_STARTS


def init(key: Array, spec: Spec, config: Config) -> State:
    ratio = nets.value(key, fitted.timed_spec(spec), config, layer_norm=True)
    return State(jnp.int32(0), Adam.create(ratio), ratio)


def log_state_ratios(ratio: nets.Network, observations: Observations, steps_left: Array, config: Config) -> Array:
    return LARGEST_LOG_RATIO * jnp.tanh(ratio(fitted.timed(observations, steps_left, config)) / LARGEST_LOG_RATIO)


def pair_ratios(ratio: nets.Network, batch: Batch, config: Config) -> Array:
    """ζ = p(s) π(a|s) / b(a|s)."""
    logs = log_state_ratios(ratio, batch.observations, fitted.column(batch, "steps_left"), config)
    return jnp.exp(logs + fitted.column(batch, "log_ratios"))


def ratio_loss(
    ratio: nets.Network, target: nets.Network, steps: Batch, starts: Batch, config: Config
) -> tuple[Array, Metrics]:
    steps_left = fitted.column(steps, "steps_left")
    here = log_state_ratios(ratio, steps.observations, steps_left, config)
    there = log_state_ratios(ratio, steps.next_observations, steps_left - 1, config)
    first = log_state_ratios(ratio, starts.observations, fitted.column(starts, "steps_left"), config)
    flows = fitted.continuation(steps, steps_left, config) * pair_ratios(target, steps, config)
    loss = fitted.fold_mean(jnp.exp(here) - flows * there, steps, config)
    loss -= config.leaving * fitted.fold_mean(first, starts, config)
    return loss, {"ratio_loss": loss}


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    ratio, metrics = state.ratio.minimise(
        lambda ratio: ratio_loss(ratio, state.target, *fitted.split_starts(batch), config),
        fitted.learning_rate(state.step, config),
    )
    return State(state.step + 1, ratio, polyak(ratio.params, state.target, config.target_rate)), metrics


def predict(state: State, batch: Batch, config: Config) -> Array:
    return pair_ratios(state.ratio.params, batch, config)
