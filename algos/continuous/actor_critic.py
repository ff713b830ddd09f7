"""What actor-critic methods share: an actor, an ensemble of critics with targets, and how gradients move them.

A loss takes the network that it trains first, and returns a scalar with its metrics.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import losses
from offrl.algos.config import ValueConfig, scheduled, static, traced
from offrl.algos.interface import Metrics
from offrl.algos.optim import LearningRate, Optimizer, TrainState, decayed, polyak
from offrl.data import Batch, Spec

type Loss = Callable[[nets.Network], tuple[Array, Metrics]]

# Most papers train a million steps at this rate, on raw observations and rewards. Their presets start from here.
PAPER = {
    "observation_scaling": "none",
    "reward_scaling": "none",
    "actor_learning_rate": 3e-4,
    "critic_learning_rate": 3e-4,
}


@struct.dataclass
class CriticConfig(ValueConfig):
    critics: int = static(2, "The number of Q-functions in the ensemble.", "[1, 500]")
    critic_layer_norm: bool = static(False, "Puts LayerNorm in Q's hidden layers, which bounds its extrapolation.")
    critic_learning_rate: LearningRate = scheduled(1e-3, "The learning rate of the value functions.")
    critic_decay: bool = static(False, "The value functions' learning rate follows a cosine to zero.")
    critic_weight_decay: float = traced(0.0, "Their weight decay, which keeps them from memorising a noisy log.")
    target_rate: float = traced(0.005, "The share of the way that the target networks move in an update.", "(0, 1]")


@struct.dataclass
class Config(CriticConfig):
    actor_learning_rate: LearningRate = scheduled(1e-3, "The learning rate of the policy.")
    actor_decay: bool = static(False, "The policy's learning rate follows a cosine to zero.")


class State(struct.PyTreeNode):
    step: Array
    actor: TrainState[nets.Network]
    critics: TrainState[nets.Network]
    target_critics: nets.Network

    @classmethod
    def create(cls, actor: nets.Network, critics: nets.Network, optimizer: Optimizer = "adam", **more: Any) -> Self:
        trained = TrainState.create(actor, optimizer), TrainState.create(critics, optimizer)
        return cls(jnp.int32(0), *trained, critics, **more)


def make_critics(key: Array, spec: Spec, config: CriticConfig, **options: Any) -> nets.Network:
    return nets.critics(key, spec, config, config.critics, layer_norm=config.critic_layer_norm, **options)


def make_gaussian_actor(key: Array, spec: Spec, config: Any, **head_options: Any) -> nets.Network:
    """For a config with `tanh_mean` and `actor_dropout`. It is categorical where actions are discrete."""
    head = functools.partial(nets.heads.Gaussian, tanh_mean=config.tanh_mean, **head_options)
    return nets.actor(key, spec, config, head, dropout=config.actor_dropout)


def q_metrics(q_values: Array) -> Metrics:
    return {"q_mean": q_values.mean(), "q_spread": q_values.std(0).mean()}


def td_loss(q_values: Array, batch: Batch, next_values: Array, config: ValueConfig) -> tuple[Array, Metrics]:
    """Regresses the members' values of the logged actions, of shape (members, batch), on r + γ next_values."""
    loss = losses.critic_loss(q_values, losses.td_target(batch.rewards, batch.terminals, next_values, config.discount))
    return loss, {"critic_loss": loss, **q_metrics(q_values)}


def actor_rate(step: Array, config: Config) -> LearningRate:
    return decayed(config.actor_learning_rate, step, config.total_steps, config.actor_decay)


def critic_rate(step: Array, config: CriticConfig) -> LearningRate:
    return decayed(config.critic_learning_rate, step, config.total_steps, config.critic_decay)


def step_critic[P](critic: TrainState[P], gradients: P, step: Array, config: CriticConfig) -> TrainState[P]:
    """An optimiser step on any value function, at the critics' learning rate and weight decay."""
    return critic.step(gradients, critic_rate(step, config), weight_decay=config.critic_weight_decay)


def apply_gradients[S: State](
    state: S, actor_gradients: Any, critic_gradients: Any, config: Config, actor_weight_decay: Any = None
) -> S:
    """An optimiser step on the actor and on the critics, then a Polyak step on the target critics."""
    actor = state.actor.step(actor_gradients, actor_rate(state.step, config), weight_decay=actor_weight_decay)
    critics = step_critic(state.critics, critic_gradients, state.step, config)
    targets = polyak(critics.params, state.target_critics, config.target_rate)
    return state.replace(step=state.step + 1, actor=actor, critics=critics, target_critics=targets)


def step[S: State](state: S, actor_loss: Loss, critic_loss: Loss, config: Config) -> tuple[S, Metrics]:
    """Descends both losses from the same state, so that they can run side by side."""
    actor_gradients, actor_metrics = jax.grad(actor_loss, has_aux=True)(state.actor.params)
    critic_gradients, critic_metrics = jax.grad(critic_loss, has_aux=True)(state.critics.params)
    return apply_gradients(state, actor_gradients, critic_gradients, config), actor_metrics | critic_metrics
