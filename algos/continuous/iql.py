"""Implicit Q-learning (Kostrikov, Nair and Levine, 2022).

Never asks for the value of an action that is not in the log. With A = min_i Qt_i(s,a) - V(s):

    L(V) = E[|τ - 1(A < 0)| A²]
    L(π) = -E[min(exp(βA), 100) log π(a|s)]
    L(Q) = E[Σ_i (Q_i(s,a) - r - γ V(s'))²]

All three losses read the V from before the update, as in CORL, where the authors' code steps V first: that saves a
forward pass and lets the three run side by side. The presets have the authors' settings, which suit a million updates.
The defaults take larger steps on standardised observations and rewards, raise β where episodes are short, and put no
tanh on the Gaussian's mean, which is slow to fit actions at the bounds.

With `chunk`, a is several actions and r their discounted rewards, as `chunks` sets out. One action then has no density.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, auto, chunks, losses
from offrl.algos.config import POSITIVE, static, traced
from offrl.algos.continuous import actor_critic
from offrl.algos.interface import Choice, Inputs, Metrics
from offrl.algos.optim import LearningRate, TrainState, polyak
from offrl.data import Batch, Dataset, Spec, coverage


@struct.dataclass
class Config(chunks.Config, actor_critic.Config):
    expectile: float = traced(0.7, "The expectile τ. At 0.5, V is the behaviour's value; near 1, its best.", "(0, 1)")
    beta: float = traced(10.0, "The inverse temperature β. At 0 the policy clones the log; larger values follow A.")
    max_weight: float = traced(100.0, "The cap on the advantage weights.", POSITIVE)
    actor_dropout: float = static(0.0, "The dropout rate after each of the actor's hidden layers.", "[0, 1)")
    tanh_mean: bool = static(False, "Squashes the Gaussian's mean into the bounds, where otherwise it is clipped.")
    fixed_std: bool = static(False, "The Gaussian keeps its first width, so L(π) is a weighted squared error.")
    value_layer_norm: bool = static(False, "Puts LayerNorm in V's hidden layers.")

    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    critics: int = 2
    actor_learning_rate: LearningRate = 1e-3
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.005
    actor_decay: bool = True


_PAPER = {**actor_critic.PAPER, "tanh_mean": True, "beta": 3.0, "critic_weight_decay": 0.0}
PRESETS = {
    "locomotion": {**_PAPER, "reward_scaling": "return_range"},
    "antmaze": {**_PAPER, "expectile": 0.9, "beta": 10.0, "reward_shift": -1.0},
    "adroit": {**_PAPER, "beta": 0.5, "actor_dropout": 0.1},
    "short": {"target_rate": 0.02},  # values travel back sooner, for a few thousand updates
    "finetune": {"actor_decay": False},
}
sampling, cautions = chunks.sampling, chunks.cautions


def choose_settings(data: Dataset) -> Choice:
    """Over short episodes the advantages can be trusted further, as long as V does not memorise the rows."""
    beta = float(f"{Config.beta / max(coverage.compounding(data), 0.05):.1g}")
    if beta == Config.beta:
        return Choice({})
    settings = {"beta": beta, "critic_weight_decay": auto.weight_decay(data)}
    return Choice(settings, f"beta={beta:g} and a weight decay, since the log's episodes are short")


class State(actor_critic.State):
    """With `step`, `actor`, `critics` and `target_critics`."""

    value: TrainState[nets.Network]


def init(key: Array, spec: Spec, config: Config) -> State:
    spec = chunks.widened(spec, config)
    actor_key, critic_key, value_key = jax.random.split(key, 3)
    actor = actor_critic.make_gaussian_actor(actor_key, spec, config, fixed_std=config.fixed_std)
    critics = actor_critic.make_critics(critic_key, spec, config)
    value = nets.value(value_key, spec, config, layer_norm=config.value_layer_norm)
    return State(
        step=jnp.int32(0),
        actor=TrainState.create(actor, config.optimizer),
        critics=TrainState.create(critics, config.optimizer),
        target_critics=critics,
        value=TrainState.create(value, config.optimizer),
    )


def value_loss(value: nets.Network, q_values: Array, batch: Batch, expectile: float) -> tuple[Array, Metrics]:
    """L(V). `q_values` are those of the logged actions, under the target critics."""
    loss = losses.expectile_loss(q_values - value(batch.observations), expectile).mean()
    return loss, {"value_loss": loss}


def actor_loss(
    actor: nets.Network, advantages: Array, batch: Batch, key: Array, config: Config
) -> tuple[Array, Metrics]:
    """L(π). `key` is for dropout."""
    weights = losses.advantage_weights(advantages, config.beta, config.max_weight)
    loss = -(weights * actor(batch.observations, batch.action_masks, key=key).log_prob(batch.actions)).mean()
    return loss, {"actor_loss": loss, "weight_share": losses.effective_share(weights)}


def critic_loss(critics: nets.Network, value: nets.Network, batch: Batch, discount: float) -> tuple[Array, Metrics]:
    """L(Q). `q_values` has the shape (members, batch)."""
    targets = losses.td_target(batch.rewards, batch.terminals, value(batch.next_observations), discount)
    q_values = critics(batch.observations, batch.actions)
    loss = jnp.square(q_values - targets).sum(0).mean()
    return loss, {"critic_loss": loss, **actor_critic.q_metrics(q_values)}


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    """Steps 1 to 3 all read the networks as they were before it. `step_critic` adds any decay to an optimiser step."""
    batch = chunks.as_transitions(batch, config)
    q_values = state.target_critics(batch.observations, batch.actions).min(0)
    advantages = q_values - state.value.params(batch.observations)

    # 1. Fit V to an upper expectile of Q over the logged actions.
    gradients, value_metrics = jax.grad(value_loss, has_aux=True)(state.value.params, q_values, batch, config.expectile)
    value = actor_critic.step_critic(state.value, gradients, state.step, config)

    # 2. Clone the logged actions, weighted by their advantages.
    gradients, actor_metrics = jax.grad(actor_loss, has_aux=True)(state.actor.params, advantages, batch, key, config)
    actor = state.actor.step(gradients, actor_critic.actor_rate(state.step, config))

    # 3. Back Q up through V.
    gradients, critic_metrics = jax.grad(critic_loss, has_aux=True)(
        state.critics.params, state.value.params, batch, config.discount
    )
    critics = actor_critic.step_critic(state.critics, gradients, state.step, config)

    # 4. Move the target critics.
    target_critics = polyak(critics.params, state.target_critics, config.target_rate)
    return State(state.step + 1, actor, critics, target_critics, value), value_metrics | actor_metrics | critic_metrics


acting_params, init_carry, act = acting.acting_params, chunks.init_carry, chunks.in_turn(acting.act)


def log_prob(actor: nets.Network, carry: Any, inputs: Inputs, actions: Array, config: Config) -> Array | None:
    return acting.log_prob(actor, carry, inputs, actions, config) if config.chunk == 1 else None
