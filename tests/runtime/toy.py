"""A user's own algorithm: it averages rewards, and counts the steps of its episode to act."""

import jax.numpy as jnp
from flax import struct


@struct.dataclass
class Config:
    rate: float = 0.1
    breaks_at: float = 1e9
    inflation: float = 1.0
    discount: float = 0.99
    batch_size: int = struct.field(pytree_node=False, default=32)
    hidden_sizes: tuple = struct.field(pytree_node=False, default=())


class State(struct.PyTreeNode):
    step: jnp.ndarray
    params: jnp.ndarray


def init(key, spec, config):
    return State(jnp.int32(0), jnp.zeros(spec.action_size))


def error(params, rewards):
    return rewards.mean() - params


def update(state, batch, key, config):
    errors = error(state.params, batch.rewards)
    loss = jnp.where(state.step >= config.breaks_at, jnp.nan, jnp.square(errors).sum())
    metrics = {"loss": loss, "q_mean": state.params.mean() * config.inflation}
    return State(state.step + 1, state.params + config.rate * errors), metrics


def init_carry(params, batch_size, config):
    return jnp.zeros((batch_size, 1))


def act(params, carry, inputs, key, config):
    return carry + inputs.last_rewards[:, None] + 0 * params, carry + 0.5
