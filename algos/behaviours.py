"""Models of the logged behaviour that train beside a policy, whatever their head."""

from jax import Array

from offrl import nets
from offrl.algos.interface import Metrics
from offrl.algos.optim import Adam
from offrl.data import Batch


def loss(behaviour: nets.Network, batch: Batch, key: Array) -> tuple[Array, Metrics]:
    value = nets.cloning_loss(behaviour(batch.observations, batch.action_masks), batch.actions, key).mean()
    return value, {"behaviour_loss": value}


def step(
    behaviour: Adam[nets.Network], batch: Batch, key: Array, learning_rate: float
) -> tuple[Adam[nets.Network], Metrics]:
    return behaviour.minimise(lambda network: loss(network, batch, key), learning_rate)
