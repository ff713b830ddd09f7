"""Behaviour cloning (Pomerleau, 1988).

Maximises the likelihood of the logged actions, and reads no rewards:

    L(π) = -E[log π(a|s)]

π is categorical for discrete actions, and for continuous ones a Gaussian with tanh on its mean.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting
from offrl.algos.config import POSITIVE, NetworkConfig, static, traced
from offrl.algos.interface import Metrics
from offrl.algos.optim import Adam, cosine_decay
from offrl.data import Batch, Spec
from offrl.data.sampling import Sampling


@struct.dataclass
class Config(NetworkConfig):
    learning_rate: float = traced(3e-4, "at the start; it follows a cosine to zero", POSITIVE)
    dropout: float = static(0.0, "after each hidden layer", "[0, 1)")


class State(struct.PyTreeNode):
    step: Array
    actor: Adam[nets.Network]


def sampling(config: Config) -> Sampling:
    return Sampling("steps", needs_rewards=False)


def init(key: Array, spec: Spec, config: Config) -> State:
    return State(jnp.int32(0), Adam.create(nets.actor(key, spec, config, dropout=config.dropout)))


def actor_loss(actor: nets.Network, batch: Batch, key: Array) -> Array:
    return -actor(batch.observations, batch.action_masks, key=key).log_prob(batch.actions).mean()


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    loss, gradients = jax.value_and_grad(actor_loss)(state.actor.params, batch, key)
    actor = state.actor.step(gradients, config.learning_rate * cosine_decay(state.step, config.total_steps))
    return State(state.step + 1, actor), {"actor_loss": loss}


acting_params, act, log_prob = acting.acting_params, acting.act, acting.log_prob
