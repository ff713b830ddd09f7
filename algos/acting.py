"""Acting that algorithms share: with `State.actor`, an actor network under Adam, or greedily on Q-values."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from offrl import nets
from offrl.algos.interface import Inputs


def acting_params(state: Any) -> nets.Network:
    return state.actor.params


def act(actor: nets.Network, carry: Any, inputs: Inputs, key: Array, config: Any) -> tuple[Array, Any]:
    return nets.choose(actor(inputs.observations, inputs.action_masks), key, inputs.sample), carry


def log_prob(actor: nets.Network, carry: Any, inputs: Inputs, actions: Array, config: Any) -> Array:
    return nets.acting_log_prob(actor(inputs.observations, inputs.action_masks), actions)


def greedy(q_values: Array, masks: Array | None) -> Array:
    """The best allowed action."""
    return nets.mask_logits(q_values, masks).argmax(-1)


def greedy_on(q_values: Callable[..., Array]) -> tuple[Callable[..., tuple[Array, Any]], Callable[..., Array]]:
    """`act` and `log_prob` of the policy that is greedy on `q_values(params, carry, inputs, config)`."""

    def act(params: Any, carry: Any, inputs: Inputs, key: Array, config: Any) -> tuple[Array, Any]:
        return greedy(q_values(params, carry, inputs, config), inputs.action_masks), carry

    def log_prob(params: Any, carry: Any, inputs: Inputs, actions: Array, config: Any) -> Array:
        best = greedy(q_values(params, carry, inputs, config), inputs.action_masks)
        return jnp.where(actions == best, 0.0, -jnp.inf)

    return act, log_prob
