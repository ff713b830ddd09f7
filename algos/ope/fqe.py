"""Fitted Q evaluation (Le, Voloshin and Yue, 2019).

With k steps left, and Q_0 = 0:

    L(Q) = E[(Q_k(s,a) - r - γ E_{a'~π} Qt_{k-1}(s',a'))²]

The estimate is the mean of E_π Q at the episodes' first steps. The policy may reach a state at another time than the
log did, so half of each batch gets a random k. Targets are kept near what the logged rewards can add up to.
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

SLACK = 0.5


class State(struct.PyTreeNode):
    step: Array
    critic: Adam[nets.Network]
    target: nets.Network


def init(key: Array, spec: Spec, config: Config) -> State:
    critic = fitted.pair_network(key, spec, config)
    return State(jnp.int32(0), Adam.create(critic), critic)


def relabel(steps_left: Array, key: Array, config: Config) -> Array:
    """A last step keeps its time, as its successor may not be logged."""
    coins, shares = jax.random.uniform(key, (2, *steps_left.shape))
    return jnp.where((coins < 0.5) & (steps_left > 1), jnp.ceil((1 - shares) * config.horizon), steps_left)


def critic_loss(
    critic: nets.Network, target: nets.Network, batch: Batch, steps_left: Array, config: Config
) -> tuple[Array, Metrics]:
    following, ahead = fitted.timed(batch.next_observations, steps_left - 1, config), fitted.span(steps_left, config)
    next_values = fitted.expected(target, following, fitted.column(batch, "next_policy"))
    targets = batch.rewards + fitted.continuation(batch, steps_left, config) * next_values
    low, high = jnp.minimum(config.lowest_reward, 0), jnp.maximum(config.highest_reward, 0)
    # A true value may lie on a bound, where a clip would cut off the noise of one side only.
    targets = targets.clip(ahead * (low - SLACK * (high - low)), ahead * (high + SLACK * (high - low)))
    q_values = critic(fitted.timed(batch.observations, steps_left, config), batch.actions)
    loss = fitted.fold_mean(jnp.square(q_values - targets), batch, config)
    return loss, {"critic_loss": loss}


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    steps_left = relabel(fitted.column(batch, "steps_left"), key, config)
    critic, metrics = state.critic.minimise(
        lambda critic: critic_loss(critic, state.target, batch, steps_left, config),
        fitted.learning_rate(state.step, config),
    )
    return State(state.step + 1, critic, polyak(critic.params, state.target, config.target_rate)), metrics


def predict(state: State, batch: Batch, config: Config) -> Array:
    """Q of each logged action and V of its state, side by side."""
    critic, seen = state.critic.params, fitted.timed(batch.observations, fitted.column(batch, "steps_left"), config)
    values = fitted.expected(critic, seen, fitted.column(batch, "policy"))
    return jnp.stack([critic(seen, batch.actions), values], -1)
