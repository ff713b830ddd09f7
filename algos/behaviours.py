"""Models of the logged behaviour that train beside a policy, whatever their head."""

from collections.abc import Callable

import jax
from jax import Array

from offrl import nets
from offrl.algos.continuous import actor_critic
from offrl.algos.interface import Metrics
from offrl.algos.optim import Adam
from offrl.data import Batch

type Loss = Callable[..., tuple[Array, Metrics]]  # of (network, state, batch, key, config)


class State(actor_critic.State):
    behaviour: Adam[nets.Network]


def loss(behaviour: nets.Network, batch: Batch, key: Array) -> tuple[Array, Metrics]:
    value = nets.cloning_loss(behaviour(batch.observations, batch.action_masks), batch.actions, key).mean()
    return value, {"behaviour_loss": value}


def step(
    behaviour: Adam[nets.Network], batch: Batch, key: Array, learning_rate: float
) -> tuple[Adam[nets.Network], Metrics]:
    return behaviour.minimise(lambda network: loss(network, batch, key), learning_rate)


def step_beside[S: State](
    state: S, batch: Batch, key: Array, actor_loss: Loss, critic_loss: Loss, config: actor_critic.Config
) -> tuple[S, Metrics]:
    """`actor_critic.step`, and one on `state.behaviour`. Both losses read the state from before."""
    behaviour_key, actor_key, critic_key = jax.random.split(key, 3)
    behaviour, cloned = step(state.behaviour, batch, behaviour_key, config.critic_learning_rate)
    moved, metrics = actor_critic.step(
        state,
        lambda actor: actor_loss(actor, state, batch, actor_key, config),
        lambda critics: critic_loss(critics, state, batch, critic_key, config),
        config,
    )
    return moved.replace(behaviour=behaviour), metrics | cloned
