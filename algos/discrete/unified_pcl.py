"""Unified path consistency learning (Nachum, Norouzi, Xu and Schuurmans, 2017).

`pcl`'s loss, with one Q-network in place of the policy and the value function:

    V(s) = τ logsumexp(Q(s,·) / τ),    log π(a|s) = (Q(s,a) - V(s)) / τ
"""

from typing import Any

import distrax
import jax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos.discrete import pcl
from offrl.algos.discrete.q_learning import QFunction, mean_q_values
from offrl.algos.interface import Inputs, Metrics
from offrl.algos.optim import LearningRate, TrainState
from offrl.data.batch import Batch, Observations, Spec


@struct.dataclass
class Config(pcl.Config):
    batch_size: int = 32
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    learning_rate: LearningRate = 3e-4


sampling = pcl.sampling


class State(struct.PyTreeNode):
    critic: TrainState[nets.Network]


def init(key: Array, spec: Spec, config: Config) -> State:
    return State(TrainState.create(nets.action_values(key, spec, config), config.optimizer))


def logits(critic: QFunction, observations: Observations, masks: Array | None, config: Config) -> Array:
    return nets.mask_logits(critic(observations)[..., 0] / config.temperature, masks)


def loss(critic: QFunction, paths: Batch, config: Config) -> Array:
    def value(observations: Observations, masks: Array | None) -> Array:
        return config.temperature * jax.nn.logsumexp(logits(critic, observations, masks, config), -1)

    log_policy = jax.nn.log_softmax(logits(critic, paths.observations, paths.action_masks, config))
    return pcl.consistency_loss(nets.select(log_policy, paths.actions), value, paths, config)


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    inconsistency, gradients = jax.value_and_grad(loss)(state.critic.params, batch, config)
    return State(state.critic.step(gradients, config.learning_rate)), {"consistency_loss": inconsistency}


def acting_params(state: State) -> nets.Network:
    return state.critic.params


def _policy(critic: nets.Network, inputs: Inputs, config: Config) -> distrax.Distribution:
    return distrax.Categorical(logits(critic, inputs.observations, inputs.action_masks, config))


def act(critic: nets.Network, carry: Any, inputs: Inputs, key: Array, config: Config) -> tuple[Array, Any]:
    return nets.choose(_policy(critic, inputs, config), key, inputs.sample), carry


def log_prob(critic: nets.Network, carry: Any, inputs: Inputs, actions: Array, config: Config) -> Array:
    return _policy(critic, inputs, config).log_prob(actions)


q_values = mean_q_values
