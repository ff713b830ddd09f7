"""Soft actor-critic (Haarnoja, Zhou, Abbeel and Levine, 2018).

With the soft value V(s) = E[min_i Q_i(s,a) - α log π(a|s)], a ~ π(·|s), and Vt the same under the target critics:

    L(Q) = E[Σ_i (Q_i(s,a) - r - γ Vt(s'))²]
    L(π) = -E[V(s)]
    L(α) = log α (entropy - target entropy)

Given an environment and no log, it gathers its own experience. On a log nothing keeps it near the logged actions,
so its values can run away: that is the failure which the other methods fix. Its variants reuse `step`.
For discrete actions the expectations are exact (Christodoulou, 2019), and the default target is half of the largest
entropy.
"""

from collections.abc import Callable
from typing import Any

import distrax
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, losses
from offrl.algos.config import ANY, POSITIVE, static, traced
from offrl.algos.continuous import actor_critic
from offrl.algos.continuous.actor_critic import Loss
from offrl.algos.interface import Metrics
from offrl.algos.optim import Adam, LearningRate
from offrl.data import Batch, Spec
from offrl.data.batch import Observations
from offrl.data.sampling import Sampling

type QFunction = Callable[..., Array]  # an ensemble that is reduced to one value for each action


@struct.dataclass
class Config(actor_critic.Config):
    initial_alpha: float = traced(0.2, "The entropy temperature α at the start.", POSITIVE)
    target_entropy: float | None = static(None, "The entropy that α aims at; by default it follows the actions.", ANY)
    entropy_per_dimension: float = traced(-1.0, "The default target for each dimension of a continuous action.", ANY)

    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    critics: int = 2
    actor_learning_rate: LearningRate = 1e-3
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.005


PRESETS = {"locomotion": {**actor_critic.PAPER, "initial_alpha": 1.0}}


class State(actor_critic.State):
    log_alpha: Adam[Array]


def sampling(config: Config) -> Sampling:
    return Sampling(online=True)


def init(key: Array, spec: Spec, config: Config, head: Callable[[int], Any] = nets.heads.TanhGaussian) -> State:
    actor_key, critic_key = jax.random.split(key)
    actor = nets.actor(actor_key, spec, config, head)
    critics = actor_critic.make_critics(critic_key, spec, config)
    log_alpha = Adam.create(jnp.log(jnp.float32(config.initial_alpha)))
    return State.create(actor, critics, config.optimizer, log_alpha=log_alpha)


def minimum(critics: nets.Network) -> QFunction:
    return lambda *inputs: critics(*inputs).min(0)


def values_and_entropies(
    policy: distrax.Distribution, q_function: QFunction, observations: Observations, key: Array
) -> tuple[Array, Array]:
    """E[Q] and E[-log π] in each state: from one reparameterised draw, or summed over discrete actions."""
    if isinstance(policy, distrax.Categorical):
        return (policy.probs * q_function(observations)).sum(-1), policy.entropy()
    actions, log_probs = policy.sample_and_log_prob(seed=key)
    return q_function(observations, actions), -log_probs


def entropy_metrics(policy: distrax.Distribution, entropies: Array, config: Config) -> Metrics:
    """What `step` tunes α by."""
    target: Any = config.target_entropy
    if target is None and isinstance(policy, distrax.Categorical):
        target = 0.5 * jnp.log(nets.allowed_count(policy.logits))
    elif target is None:
        target = config.entropy_per_dimension * policy.event_shape[0]
    return {"entropy": entropies.mean(), "entropy_excess": (entropies - target).mean()}


def actor_loss(actor: nets.Network, state: State, batch: Batch, key: Array, config: Config) -> tuple[Array, Metrics]:
    policy = actor(batch.observations, batch.action_masks)
    q_values, entropies = values_and_entropies(policy, minimum(state.critics.params), batch.observations, key)
    loss = -(q_values + jnp.exp(state.log_alpha.params) * entropies).mean()
    return loss, {"actor_loss": loss, **entropy_metrics(policy, entropies, config)}


def next_values(state: State, target: QFunction, batch: Batch, key: Array) -> Array:
    """The soft value of each next state under this target Q-function."""
    policy = state.actor.params(batch.next_observations, batch.next_action_masks)
    q_values, entropies = values_and_entropies(policy, target, batch.next_observations, key)
    return q_values + jnp.exp(state.log_alpha.params) * entropies


def critic_loss(critics: nets.Network, state: State, batch: Batch, key: Array, config: Config) -> tuple[Array, Metrics]:
    values = next_values(state, minimum(state.target_critics), batch, key)
    return actor_critic.td_loss(critics(batch.observations, batch.actions), batch, values, config)


def step_temperature(log_alpha: Adam[Array], entropy_excess: Array, config: Config) -> Adam[Array]:
    gradient = jax.grad(losses.temperature_loss)(log_alpha.params, -entropy_excess, 0.0)
    return log_alpha.step(gradient, config.actor_learning_rate)


def step[S: State](state: S, actor_loss: Loss, critic_loss: Loss, config: Config) -> tuple[S, Metrics]:
    """Steps on π, on Q and on its targets, then on α by the `entropy_metrics` that `actor_loss` reports."""
    state, metrics = actor_critic.step(state, actor_loss, critic_loss, config)
    log_alpha = step_temperature(state.log_alpha, metrics.pop("entropy_excess"), config)
    return state.replace(log_alpha=log_alpha), metrics | {"alpha": jnp.exp(log_alpha.params)}


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    actor_key, critic_key = jax.random.split(key)
    return step(
        state,
        lambda actor: actor_loss(actor, state, batch, actor_key, config),
        lambda critics: critic_loss(critics, state, batch, critic_key, config),
        config,
    )


acting_params, act, log_prob = acting.acting_params, acting.act, acting.log_prob
