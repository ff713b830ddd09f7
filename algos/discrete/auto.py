"""Chooses its settings from the log, and takes the best action that the log supports (after Fujimoto et al., 2019).

Q-learning with dueling critics and n-step targets, beside a clone b of the log. An action's score is

    Q(s,a) - caution (e + 0.02) / √b(a|s),    among the actions with b(a|s) >= threshold max b(·|s)

where e is the critic's root mean square error, so a rare action must be better by more where outcomes are noisy.
The action of the best score is taken, and is backed up. Every other row of a batch is drawn by `return_weight`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, auto
from offrl.algos.config import traced
from offrl.algos.continuous import actor_critic
from offrl.algos.discrete import bcq
from offrl.algos.interface import Choice, Inputs, Metrics
from offrl.algos.optim import LearningRate
from offrl.data import Dataset
from offrl.data.batch import Batch, Observations, Spec
from offrl.data.sampling import Sampling

ERROR_RATE = 0.01  # of the running mean of e


@struct.dataclass
class Config(actor_critic.Config):
    caution: float = traced(0.03, "At 0, Q is trusted for all supported actions. More keeps to the usual ones.")
    threshold: float = traced(0.03, "An action this much rarer than the most usual one is never taken.", "[0, 1]")

    batch_size: int = 128
    hidden_sizes: tuple[int, ...] = (64, 64)
    discount: float = 0.99
    critics: int = 2
    actor_learning_rate: LearningRate = 2e-3
    critic_learning_rate: LearningRate = 4e-3
    target_rate: float = 0.02
    actor_decay: bool = True
    critic_decay: bool = True
    reward_scale: float = 0.2


PRESETS = {"finetune": auto.FINETUNE}


class State(actor_critic.State):
    error: Array


class Params(NamedTuple):
    behaviour: nets.Network
    critics: nets.Network
    error: Array


def choose_settings(data: Dataset) -> Choice:
    return auto.choose_settings(data, most_steps=16_000, most_n_step=3)


def sampling(config: Config) -> Sampling:
    return Sampling(weighted_every=2)


def init(key: Array, spec: Spec, config: Config) -> State:
    actor_key, critic_key = jax.random.split(key)
    critics = nets.critics(critic_key, spec, config, config.critics, dueling=True, layer_norm=config.critic_layer_norm)
    return State.create(nets.actor(actor_key, spec, config), critics, config.optimizer, error=jnp.float32(1))


def scores(params: Params, observations: Observations, masks: Array | None, config: Config) -> Array:
    probabilities = params.behaviour(observations, masks).probs
    penalties = config.caution * (params.error + 0.02) * jax.lax.rsqrt(probabilities + 1e-12)
    supported = probabilities >= config.threshold * probabilities.max(-1, keepdims=True)
    return nets.mask_logits(params.critics(observations).mean(0) - penalties, supported)


def behaviour_loss(behaviour: nets.Network, batch: Batch) -> tuple[Array, Metrics]:
    loss = bcq.behaviour_loss(behaviour, batch)
    return loss, {"behaviour_loss": loss}


def critic_loss(critics: nets.Network, state: State, batch: Batch, config: Config) -> tuple[Array, Metrics]:
    target = Params(state.actor.params, state.target_critics, state.error)
    masks = batch.next_action_masks
    next_actions = acting.greedy(scores(target, batch.next_observations, masks, config), masks)
    next_values = nets.select(state.target_critics(batch.next_observations), next_actions).min(0)
    return actor_critic.td_loss(critics(batch.observations, batch.actions), batch, next_values, config)


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    gradients, behaviour_metrics = jax.grad(behaviour_loss, has_aux=True)(state.actor.params, batch)
    critic_gradients, metrics = jax.grad(critic_loss, has_aux=True)(state.critics.params, state, batch, config)
    # The clone decays too. If it memorised a small log, it would find every action unsupported but the logged one.
    decay = config.critic_weight_decay * (1 if batch.fresh is None else (~batch.fresh).any())
    state = actor_critic.apply_gradients(state, gradients, critic_gradients, config, decay)
    error = jnp.sqrt(metrics["critic_loss"] / config.critics)
    return state.replace(error=state.error + ERROR_RATE * (error - state.error)), behaviour_metrics | metrics


def acting_params(state: State) -> Params:
    return Params(state.actor.params, state.critics.params, state.error)


def q_values(params: Params, carry: Any, inputs: Inputs, config: Config) -> Array:
    return params.critics(inputs.observations).mean(0)


act, log_prob = acting.greedy_on(
    lambda params, carry, inputs, config: scores(params, inputs.observations, inputs.action_masks, config)
)
