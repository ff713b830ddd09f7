"""`act` and `log_prob` for a solver whose policy takes the allowed action with the highest score."""

from collections.abc import Callable
from typing import Any

from jax import Array

from offrl.algos import acting
from offrl.algos.interface import Inputs


def greedy_on(scores: Callable[..., Array]) -> tuple[Callable[..., tuple[Array, Any]], Callable[..., Array]]:
    """`scores` takes the arguments of `q_values`."""

    def act(params: Any, carry: Any, inputs: Inputs, key: Array, config: Any) -> tuple[Array, Any]:
        return acting.greedy(scores(params, carry, inputs, config), inputs.action_masks), carry

    def log_prob(params: Any, carry: Any, inputs: Inputs, actions: Array, config: Any) -> Array:
        return acting.greedy_log_prob(scores(params, carry, inputs, config), inputs.action_masks, actions)

    return act, log_prob
