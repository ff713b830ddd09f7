"""Models of the behaviour policy that train beside an actor, whatever their head."""

from jax import Array

from offrl import nets
from offrl.algos.continuous import actor_critic
from offrl.algos.interface import Metrics
from offrl.algos.optim import TrainState
from offrl.data import Batch


class State(actor_critic.State):
    behaviour: TrainState[nets.Network]


def loss(behaviour: nets.Network, batch: Batch, key: Array) -> tuple[Array, Metrics]:
    """The negative log-likelihood of the logged actions, or a generative head's bound on it."""
    value = nets.cloning_loss(behaviour(batch.observations, batch.action_masks), batch.actions, key).mean()
    return value, {"behaviour_loss": value}
