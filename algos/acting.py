"""Acting for any algorithm whose `State.actor` is an actor network under Adam."""

from typing import Any

from jax import Array

from offrl import nets
from offrl.algos.interface import Inputs


def acting_params(state: Any) -> nets.Network:
    return state.actor.params


def act(actor: nets.Network, carry: Any, inputs: Inputs, key: Array, config: Any) -> tuple[Array, Any]:
    return nets.choose(actor(inputs.observations, inputs.action_masks), key, inputs.sample), carry


def log_prob(actor: nets.Network, carry: Any, inputs: Inputs, actions: Array, config: Any) -> Array:
    return nets.acting_log_prob(actor(inputs.observations, inputs.action_masks), actions)
