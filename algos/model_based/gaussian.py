"""One member of a probabilistic ensemble (Chua, Calandra, McAllister and Levine, 2018).

It maximises the likelihood of y = (r, s' - s) on its own bootstrap sample of the log, in standardised units:

    L = E[(μ(s,a) - y)² / σ²(s,a) + log σ²(s,a)] + 0.01 (ceiling - floor of log σ²)

`runtime/dynamics/fitting.py` trains the members as a population. Those with the least held-out error are the elites.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from offrl.algos.config import ModelConfig
from offrl.algos.interface import Metrics
from offrl.algos.optim import Adam, cosine_decay
from offrl.nets.dynamics import GaussianModel
from offrl.nets.network import Network

LIMIT_PENALTY = 0.01
# The papers' networks and step size, and so many updates that only early stopping ends them.
PAPER = {"model_hidden_sizes": (200, 200, 200, 200), "model_steps": 1_000_000, "model_learning_rate": 1e-3}


@struct.dataclass
class Config(ModelConfig):
    group: int = 0  # of episodes, that this member learns from
    seed: Any = 0  # of its bootstrap sample


class State(struct.PyTreeNode):
    step: Array
    network: Adam[Network]


class Rows(NamedTuple):
    """The first `count` of `indices`, so that sets of any size share a compiled program."""

    indices: Any
    count: Any

    @classmethod
    def where(cls, chosen: np.ndarray) -> Rows:
        return cls(np.argsort(~chosen, kind="stable").astype(np.int32), np.int32(chosen.sum()))

    def draw(self, key: Array, size: int) -> Array:
        return jnp.asarray(self.indices)[jax.random.randint(key, (size,), 0, self.count)]


def sample(data: tuple[tuple[Array, ...], Rows], buffers: Any, key: Array, config: Config) -> tuple[Array, ...]:
    """Inputs, targets and weights. The bootstrap sample is a hash of its places, so it takes no memory."""
    examples, groups = data
    count, bootstrap_key = groups.count[config.group], jax.random.key(config.seed)
    places = jax.random.randint(key, (config.model_batch_size,), 0, count)
    hashes = jax.vmap(lambda place: jax.random.bits(jax.random.fold_in(bootstrap_key, place), (), jnp.uint32))(places)
    rows = groups.indices[config.group, hashes % count.astype(jnp.uint32)]
    return tuple(column[rows] for column in examples)


def init(key: Array, sizes: tuple[int, int], config: Config) -> State:
    """`sizes` are those of the inputs and of the targets."""
    network = Network.create(GaussianModel(config.model_hidden_sizes, sizes[1]), key, jnp.zeros(sizes[0]))
    return State(jnp.int32(0), Adam.create(network))


def loss(member: Network, inputs: Array, targets: Array, weights: Array) -> Array:
    means, log_variances = member(inputs)
    negative_log_likelihoods = jnp.square(means - targets) * jnp.exp(-log_variances) + log_variances
    limits = (member.params["ceiling"] - member.params["floor"]).mean()
    return (weights * negative_log_likelihoods).mean() + LIMIT_PENALTY * limits


@jax.jit
def squared_error(member: Network, inputs: Array, targets: Array, weights: Array) -> Array:
    return jnp.square(member(inputs)[0] - targets).mean(where=weights)


def apply_gradients(state: State, gradients: Network, config: ModelConfig) -> State:
    rate = config.model_learning_rate * cosine_decay(state.step, config.model_steps)
    return State(state.step + 1, state.network.step(gradients, rate, weight_decay=config.model_weight_decay))


def update(state: State, batch: tuple[Array, ...], key: Array, config: Config) -> tuple[State, Metrics]:
    value, gradients = jax.value_and_grad(loss)(state.network.params, *batch)
    return apply_gradients(state, gradients, config), {"loss": value}
