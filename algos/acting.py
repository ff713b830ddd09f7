"""Acting that algorithms share: with `State.actor`, by the best of its draws, around one action, or on Q-values."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from offrl import nets
from offrl.algos.interface import Inputs
from offrl.nets.distributions import ClippedNormal


def acting_params(state: Any) -> nets.Network:
    return state.actor.params


def act(actor: nets.Network, carry: Any, inputs: Inputs, key: Array, config: Any) -> tuple[Array, Any]:
    return nets.choose(actor(inputs.observations, inputs.action_masks), key, inputs.sample), carry


def log_prob(actor: nets.Network, carry: Any, inputs: Inputs, actions: Array, config: Any) -> Array:
    return nets.acting_log_prob(actor(inputs.observations, inputs.action_masks), actions)


def actor_and_critics(state: Any) -> tuple[nets.Network, nets.Network]:
    return state.actor.params, state.critics.params


def best_candidate(
    params: tuple[nets.Network, nets.Network], carry: Any, inputs: Inputs, key: Array, config: Any
) -> tuple[Array, Any]:
    """`act` with the best of `config.candidates` draws, by the critics' minimum. Greedy draws have fixed noise."""
    actor, critics = params
    policy = actor(inputs.observations)
    if config.candidates == 1:
        return nets.choose(policy, key, inputs.sample), carry
    if inputs.sample:
        draws = policy.sample(seed=key, sample_shape=config.candidates)
    else:
        draws = policy.fixed_draws(config.candidates)
    best = critics(inputs.observations, draws).min(0).argmax(0)
    return draws[best, jnp.arange(len(best))], carry


def noisy_around(best: Callable[..., Array]) -> tuple[Callable[..., tuple[Array, Any]], Callable[..., Array]]:
    """`act` and `log_prob` for `best(params, inputs, config)`, whose sampled mode adds `config.exploration_noise`."""

    def act(params: Any, carry: Any, inputs: Inputs, key: Array, config: Any) -> tuple[Array, Any]:
        policy = ClippedNormal(best(params, inputs, config), config.exploration_noise)
        return nets.choose(policy, key, inputs.sample), carry

    def log_prob(params: Any, carry: Any, inputs: Inputs, actions: Array, config: Any) -> Array:
        return ClippedNormal(best(params, inputs, config), config.exploration_noise).clipped_log_prob(actions)

    return act, log_prob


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
