"""The classifier that learns from (s, a, s') where episodes terminate, and which discrete actions are allowed next.

Terminations are rare, so half of each batch comes from the steps just before one. Weights in the cross-entropy undo
that, so that the predicted probabilities stay calibrated.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from offrl.algos.config import ModelConfig
from offrl.algos.interface import Metrics
from offrl.algos.model_based.gaussian import Rows, State, apply_gradients
from offrl.algos.model_based.model import Model
from offrl.algos.optim import Adam
from offrl.data import Batch
from offrl.nets.dynamics import Classifier
from offrl.nets.network import Network

NEAR_TERMINAL = 4  # steps

type Strata = tuple[Rows, Rows]  # all rows, and those near a termination


@struct.dataclass
class Config(ModelConfig):
    input_mask: Any = True  # the inputs that this member may read


def flags_of(steps: Batch, model: Model) -> np.ndarray:
    flags = np.zeros((len(steps.rewards), len(model.learned)), bool)
    flags[:, 0] = steps.terminals
    if steps.next_action_masks is not None:
        flags[:, 1:] = ~steps.next_action_masks
    return flags


@jax.jit(static_argnums=3)
def draw(examples: tuple[Array, ...], strata: Strata, key: Array, size: int) -> tuple[Array, ...]:
    """Inputs, flags and weights."""
    (inputs, flags, near_terminal), (every, near) = examples, strata
    rows = jnp.where((jnp.arange(size) % 2) * near.count > 0, near.draw(key, size), every.draw(key, size))
    return inputs[rows], flags[rows], 2 / (1 + near_terminal[rows] * every.count / jnp.maximum(near.count, 1))


def sample(data: tuple[tuple[Array, ...], Strata], buffers: Any, key: Array, config: Config) -> tuple[Array, ...]:
    return draw(*data, key, config.model_batch_size)


def init(key: Array, sizes: tuple[int, int], config: Config) -> State:
    """`sizes` are those of the inputs and of the flags."""
    return State(jnp.int32(0), Adam.create(Network.create(Classifier(sizes[1]), key, jnp.zeros(sizes[0]))))


@jax.jit
def loss(classifier: Network, inputs: Array, flags: Array, weights: Array, input_mask: Array) -> Array:
    return (weights * optax.sigmoid_binary_cross_entropy(classifier(input_mask * inputs), flags).sum(-1)).mean()


def update(state: State, batch: tuple[Array, ...], key: Array, config: Config) -> tuple[State, Metrics]:
    value, gradients = jax.value_and_grad(loss)(state.network.params, *batch, config.input_mask)
    return apply_gradients(state, gradients, config), {"loss": value}


def masked(params: Any, input_mask: np.ndarray) -> Any:
    """The parameters with the mask folded into the first layer."""
    params["mlp"]["layer_0"]["kernel"] = params["mlp"]["layer_0"]["kernel"] * input_mask[:, None]
    return params
