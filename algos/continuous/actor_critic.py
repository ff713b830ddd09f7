"""What actor-critic methods share: an actor, an ensemble of critics with targets, and one step on both.

A loss takes the network that it trains, and returns a scalar with its metrics. A method's `State` extends this one.
"""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import losses
from offrl.algos.config import POSITIVE, ValueConfig, static, traced
from offrl.algos.interface import Metrics
from offrl.algos.optim import Adam, cosine_decay, polyak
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
    critics: int = static(2, "members of the ensemble of Q-functions", "[1, 500]")
    critic_layer_norm: bool = static(False, "LayerNorm in Q's hidden layers, which bounds how far it extrapolates")
    critic_learning_rate: float = traced(1e-3, "Adam's step size for the value functions", POSITIVE)
    critic_decay: bool = static(False, "the value functions' learning rate follows a cosine to zero")
    critic_weight_decay: float = traced(0.0, "AdamW's, on Q: it keeps the critics from memorising a noisy log")
    target_rate: float = traced(0.005, "Polyak rate of the target networks", "(0, 1]")


@struct.dataclass
class Config(CriticConfig):
    actor_learning_rate: float = traced(1e-3, "Adam's step size for π; at the start, if it decays", POSITIVE)
    actor_decay: bool = static(False, "the actor's learning rate follows a cosine to zero")


class State(struct.PyTreeNode):
    step: Array
    actor: Adam[nets.Network]
    critics: Adam[nets.Network]
    target_critics: nets.Network

    @classmethod
    def create(cls, actor: nets.Network, critics: nets.Network, **more: Any) -> Self:
        return cls(jnp.int32(0), Adam.create(actor), Adam.create(critics), critics, **more)


def make_critics(key: Array, spec: Spec, config: CriticConfig) -> nets.Network:
    return nets.critics(key, spec, config, config.critics, layer_norm=config.critic_layer_norm)


def q_metrics(q_values: Array) -> Metrics:
    return {"q_mean": q_values.mean(), "q_spread": q_values.std(0).mean()}


def td_loss(q_values: Array, batch: Batch, next_values: Array, config: ValueConfig) -> tuple[Array, Metrics]:
    """Regresses the members' values of the logged actions, of shape (members, batch), on r + γ next_values."""
    loss = losses.critic_loss(q_values, losses.td_target(batch.rewards, batch.terminals, next_values, config.discount))
    return loss, {"critic_loss": loss, **q_metrics(q_values)}


def actor_rate(step: Array, config: Config) -> Array | float:
    return config.actor_learning_rate * (cosine_decay(step, config.total_steps) if config.actor_decay else 1)


def critic_rate(step: Array, config: CriticConfig) -> Array | float:
    return config.critic_learning_rate * (cosine_decay(step, config.total_steps) if config.critic_decay else 1)


def step_critics(state: Any, loss: Loss, config: CriticConfig) -> tuple[Adam[nets.Network], Metrics]:
    return state.critics.minimise(loss, critic_rate(state.step, config), config.critic_weight_decay)  # type: ignore[no-any-return]


def step[S: State](
    state: S, actor_loss: Loss, critic_loss: Loss, config: Config, actor_weight_decay: Any = None
) -> tuple[S, Metrics]:
    """Descends both losses from the same state, so that they can run side by side, then moves the targets."""
    actor, actor_metrics = state.actor.minimise(actor_loss, actor_rate(state.step, config), actor_weight_decay)
    critics, critic_metrics = step_critics(state, critic_loss, config)
    targets = polyak(critics.params, state.target_critics, config.target_rate)
    state = state.replace(step=state.step + 1, actor=actor, critics=critics, target_critics=targets)
    return state, actor_metrics | critic_metrics
