"""Batch-constrained Q-learning (Fujimoto, Conti, Ghavamzadeh and Pineau, 2019).

DQN that considers only the actions a clone b of the log finds likely, in its backups and when it acts:

    A(s) = {a : b(a|s) >= threshold * max b(·|s)}
    L(Q) = E[(Q(s,a) - r - γ Qt(s', argmax_{A(s')} Q(s',·)))² / 2]
    L(b) = -E[log b(a|s)]

Unless it is given, the threshold is lowered on a log whose episodes are short or whose states recur.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, losses
from offrl.algos.config import traced
from offrl.algos.discrete import dqn, q_learning
from offrl.algos.discrete.q_learning import QConfig, QFunction
from offrl.algos.interface import Choice, Inputs, Metrics
from offrl.algos.optim import LearningRate, TrainState
from offrl.data import Dataset
from offrl.data.batch import Batch, Observations, Spec


@struct.dataclass
class Config(QConfig):
    threshold: float = traced(0.3, "An action this much rarer than the most usual one is never taken.", "[0, 1]")

    batch_size: int = 32
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    learning_rate: LearningRate = 3e-4
    target_period: int = 200


PRESETS = {"minatar": {**q_learning.MINATAR, "threshold": Config.threshold}}
sampling = q_learning.sampling


def choose_settings(data: Dataset) -> Choice:
    return q_learning.choose_caution(data, "threshold", Config.threshold)


class State(q_learning.State):
    behaviour: TrainState[nets.Network]


def init(key: Array, spec: Spec, config: Config) -> State:
    critic_key, behaviour_key = jax.random.split(key)
    behaviour = TrainState.create(nets.actor(behaviour_key, spec, config), config.optimizer)
    return State.create(nets.action_values(critic_key, spec, config), config.optimizer, behaviour=behaviour)


def likely(behaviour: nets.Network, observations: Observations, masks: Array | None, config: Config) -> Array:
    logits = behaviour(observations, masks).logits
    kept = jnp.exp(logits - logits.max(-1, keepdims=True)) >= config.threshold
    return kept if masks is None else kept & masks


def behaviour_loss(behaviour: nets.Network, batch: Batch, key: Array | None = None) -> Array:
    log_probs = behaviour(batch.observations, batch.action_masks, key=key).log_prob(batch.actions)
    return -losses.logged_mean(log_probs, batch.fresh)


def critic_loss(
    critic: QFunction, target: QFunction, behaviour: nets.Network, batch: Batch, config: Config
) -> tuple[Array, Array]:
    masks: dict[str, Any] = {
        "next_action_masks": likely(behaviour, batch.next_observations, batch.next_action_masks, config)
    }
    if config.operator != "bellman":
        # A gap is measured to the best likely action, and needs the logged action's value even if that is rare.
        logged = jax.nn.one_hot(batch.actions, masks["next_action_masks"].shape[-1], dtype=bool)
        masks["action_masks"] = likely(behaviour, batch.observations, batch.action_masks, config) | logged
    return dqn.td_loss(critic, target, batch._replace(**masks), config)


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    cloning_loss, gradients = jax.value_and_grad(behaviour_loss)(
        state.behaviour.params, q_learning.fold(batch, config)[0], key
    )
    behaviour = state.behaviour.step(gradients, q_learning.learning_rate(state.step, config), config.adam_epsilon)
    (loss, q_values), gradients = jax.value_and_grad(critic_loss, has_aux=True)(
        state.critic.params, state.target, state.behaviour.params, batch, config
    )
    state = q_learning.apply_gradients(state, gradients, config)
    return state.replace(behaviour=behaviour), q_learning.metrics(loss, q_values) | {"behaviour_loss": cloning_loss}


def acting_params(state: State) -> tuple[nets.Network, nets.Network]:
    return state.critic.params, state.behaviour.params


def q_values(params: tuple[nets.Network, nets.Network], carry: Any, inputs: Inputs, config: Config) -> Array:
    return params[0](inputs.observations)[..., 0]


def _likely_q_values(params: tuple[nets.Network, nets.Network], carry: Any, inputs: Inputs, config: Config) -> Array:
    masks = likely(params[1], inputs.observations, inputs.action_masks, config)
    return nets.mask_logits(q_values(params, carry, inputs, config), masks)


act, log_prob = acting.greedy_on(_likely_q_values)
