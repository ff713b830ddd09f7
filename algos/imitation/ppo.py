"""Proximal policy optimisation (Schulman, Wolski, Dhariwal, Radford and Klimov, 2017), as an adversarial generator.

Each round's rollout has the rewards r - λ log π(a|s), whose sum is the return plus λ times the causal entropy. With its
generalised advantages A, and ρ = π(a|s) / π_old(a|s):

    L(π) = -E[min(ρ A, clip(ρ, 1 - ε, 1 + ε) A)]
    L(V) = E[(V(s) - V_old(s) - A)²]

Batches are drawn from the rollout with replacement. An action on a bound has the mass of the Gaussian's tail.
"""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import losses
from offrl.algos.continuous import actor_critic
from offrl.algos.interface import Metrics
from offrl.algos.optim import TrainState
from offrl.data import Batch, Spec

if TYPE_CHECKING:
    from offrl.algos.imitation.adversarial import Config

# Values are sums of many rewards of about 1, and a network's outputs grow slowly.
VALUE_SCALE = 10.0


class State(struct.PyTreeNode):
    step: Array
    actor: TrainState[nets.Network]
    value: TrainState[nets.Network]


def init(key: Array, spec: Spec, config: Config) -> State:
    actor_key, value_key = jax.random.split(key)
    actor, value = nets.actor(actor_key, spec, config), nets.value(value_key, spec, config)
    return State(jnp.int32(0), TrainState.create(actor, config.optimizer), TrainState.create(value, config.optimizer))


def log_probs(actor: nets.Network, batch: Batch) -> Array:
    return nets.acting_log_prob(actor(batch.observations, batch.action_masks), batch.actions)


def generalised_advantages(errors: Array, continues: Array, decay: Array | float) -> Array:
    """Σ_k decay^k errors[t + k] along the first axis, for as long as each step `continues` into the next."""

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = step[0] + decay * step[1] * later
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros_like(errors[0]), (errors, continues), reverse=True)[1]


def assess(state: State, rollout: Batch, continues: Array, config: Config) -> Batch:
    """A rollout of shape (time, envs), with the extra columns that `update` reads."""
    old_log_probs = log_probs(state.actor.params, rollout)
    values = VALUE_SCALE * state.value.params(rollout.observations)
    next_values = VALUE_SCALE * state.value.params(rollout.next_observations)
    rewards = rollout.rewards - config.entropy_weight * old_log_probs
    errors = losses.td_target(rewards, rollout.terminals, next_values, config.discount) - values
    advantages = generalised_advantages(errors, continues, config.discount * config.advantage_decay)
    scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return rollout._replace(extras={"log_probs": old_log_probs, "advantages": scaled, "targets": values + advantages})


def clipped_loss(log_ratios: Array, advantages: Array, clip_ratio: float) -> Array:
    # The cap keeps one unlikely action from overflowing.
    ratios = jnp.exp(jnp.minimum(log_ratios, 10))
    return -jnp.minimum(ratios * advantages, ratios.clip(1 - clip_ratio, 1 + clip_ratio) * advantages)


def update(state: State, batch: Batch, config: Config) -> tuple[State, Metrics]:
    extras = batch.extras
    assert extras is not None

    def actor_loss(actor: nets.Network) -> tuple[Array, Metrics]:
        log_ratios = log_probs(actor, batch) - extras["log_probs"]
        loss = clipped_loss(log_ratios, extras["advantages"], config.clip_ratio).mean()
        return loss, {"actor_loss": loss, "entropy": -extras["log_probs"].mean()}

    def value_loss(value: nets.Network) -> tuple[Array, Metrics]:
        loss = jnp.square(VALUE_SCALE * value(batch.observations) - extras["targets"]).mean()
        return loss, {"value_loss": loss}

    actor, actor_metrics = state.actor.minimise(actor_loss, actor_critic.actor_rate(state.step, config))
    value, value_metrics = state.value.minimise(value_loss, actor_critic.critic_rate(state.step, config))
    return State(state.step + 1, actor, value), actor_metrics | value_metrics
