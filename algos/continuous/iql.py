"""Implicit Q-learning (Kostrikov, Nair and Levine, 2022).

Never asks for the value of an action that is not in the log. With A = min_i Qt_i(s,a) - V(s):

    L(V) = E[|τ - 1(A < 0)| A²]
    L(π) = -E[min(exp(βA), 100) log π(a|s)]
    L(Q) = E[Σ_i (Q_i(s,a) - r - γ V(s'))²]

The hyperparameters are the authors'. All three losses read the V from before the update, where their code steps V
first: that saves a forward pass and lets the three run side by side. Two more departures, which the presets undo:
observations are standardised, so that their units do not matter, and the Gaussian's mean has no tanh, which is slow
to fit actions at the bounds.
"""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, losses
from offrl.algos.config import POSITIVE, ValueConfig, redefault, static, traced
from offrl.algos.interface import Metrics
from offrl.algos.optim import Adam, cosine_decay, polyak
from offrl.data import Batch, Spec


@struct.dataclass
class Config(ValueConfig):
    expectile: float = traced(0.7, "τ: 0.5 evaluates the logged behaviour, near 1 its best actions", "(0, 1)")
    beta: float = traced(3.0, "β: 0 clones the log, larger values follow the advantage")
    max_weight: float = traced(100.0, "cap on the advantage weights", POSITIVE)
    actor_learning_rate: float = traced(3e-4, "at the start, if it decays", POSITIVE)
    critic_learning_rate: float = traced(3e-4, "for Q and V", POSITIVE)
    target_rate: float = traced(0.005, "Polyak rate of the target critics", "(0, 1]")
    actor_decay: bool = static(True, "the actor's learning rate follows a cosine to zero")
    actor_dropout: float = static(0.0, "after each of the actor's hidden layers", "[0, 1)")
    tanh_mean: bool = static(False, "squash the Gaussian's mean into the bounds, rather than clip it when acting")
    value_layer_norm: bool = static(False, "LayerNorm in V's hidden layers, as in JAX-CORL")
    reward_scaling: str = redefault(ValueConfig, "reward_scaling", "return_range")


_PAPER = {"observation_scaling": "none", "tanh_mean": True}
PRESETS = {
    "locomotion": _PAPER,
    "antmaze": {**_PAPER, "reward_scaling": "none", "expectile": 0.9, "beta": 10.0, "reward_shift": -1.0},
    "adroit": {**_PAPER, "reward_scaling": "none", "beta": 0.5, "actor_dropout": 0.1},
}


class State(struct.PyTreeNode):
    step: Array
    actor: Adam[nets.Network]
    critics: Adam[nets.Network]
    value: Adam[nets.Network]
    target_critics: nets.Network


def init(key: Array, spec: Spec, config: Config) -> State:
    actor_key, critic_key, value_key = jax.random.split(key, 3)
    head = functools.partial(nets.heads.Gaussian, tanh_mean=config.tanh_mean)
    actor = nets.actor(actor_key, spec, config, head, dropout=config.actor_dropout)
    critics = nets.critics(critic_key, spec, config)
    value = nets.value(value_key, spec, config, layer_norm=config.value_layer_norm)
    return State(jnp.int32(0), Adam.create(actor), Adam.create(critics), Adam.create(value), critics)


def value_loss(value: nets.Network, batch: Batch, q_values: Array, config: Config) -> tuple[Array, Array]:
    advantages = q_values - value(batch.observations)
    return losses.expectile_loss(advantages, config.expectile).mean(), advantages


def actor_loss(actor: nets.Network, batch: Batch, advantages: Array, key: Array, config: Config) -> Array:
    log_probs = actor(batch.observations, batch.action_masks, key=key).log_prob(batch.actions)
    return -(losses.advantage_weights(advantages, config.beta, config.max_weight) * log_probs).mean()


def critic_loss(critics: nets.Network, batch: Batch, next_values: Array, config: Config) -> Array:
    targets = losses.td_target(batch.rewards, batch.terminals, next_values, config.discount)
    return losses.critic_loss(critics(batch.observations, batch.actions), targets)


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    q_values = state.target_critics(batch.observations, batch.actions).min(0)
    next_values = state.value.params(batch.next_observations)

    (v_loss, advantages), gradients = jax.value_and_grad(value_loss, has_aux=True)(
        state.value.params, batch, q_values, config
    )
    value = state.value.step(gradients, config.critic_learning_rate)

    pi_loss, gradients = jax.value_and_grad(actor_loss)(state.actor.params, batch, advantages, key, config)
    decay = cosine_decay(state.step, config.total_steps) if config.actor_decay else 1
    actor = state.actor.step(gradients, config.actor_learning_rate * decay)

    q_loss, gradients = jax.value_and_grad(critic_loss)(state.critics.params, batch, next_values, config)
    critics = state.critics.step(gradients, config.critic_learning_rate)

    target_critics = polyak(critics.params, state.target_critics, config.target_rate)
    metrics = {"value_loss": v_loss, "actor_loss": pi_loss, "critic_loss": q_loss, "q_mean": q_values.mean()}
    return State(state.step + 1, actor, critics, value, target_critics), metrics


acting_params, act, log_prob = acting.acting_params, acting.act, acting.log_prob
