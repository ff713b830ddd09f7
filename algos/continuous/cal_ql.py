"""Calibrated Q-learning (Nakamoto, Zhai, Singh, Mark, Ma, Finn, Kumar and Levine, 2023).

`cql` that stops pushing the policy's actions down once they are worth less than the logged behaviour. Its values
then keep the scale of real returns, and fine-tuning does not begin by unlearning them:

    G_i = E[T log ∫ exp(max(Q_i(s,a), V_b(s)) / T) da - Q_i(s,a_log)]
    L(V_b) = E[(V_b(s) - r - γ Vt_b(s'))²]

V_b is fitted, as the paper does for dense rewards. Observed returns, its other choice, are wrong where a timeout
cut the episode.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import losses
from offrl.algos.continuous import cql, sac
from offrl.algos.interface import Metrics
from offrl.algos.optim import LearningRate, TrainState, polyak
from offrl.data import Batch, Spec


@struct.dataclass
class Config(cql.Config):
    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    critics: int = 2
    actor_learning_rate: LearningRate = 1e-3
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.005
    reward_scale: float = 4.0


PRESETS = cql.PRESETS


class State(cql.State):
    reference: TrainState[nets.Network]
    target_reference: nets.Network


def init(key: Array, spec: Spec, config: Config) -> State:
    key, reference_key = jax.random.split(key)
    reference = TrainState.create(nets.value(reference_key, spec, config), config.optimizer)
    return State(**vars(cql.init(key, spec, config)), reference=reference, target_reference=reference.params)


def reference_loss(reference: nets.Network, state: State, batch: Batch, config: Config) -> tuple[Array, Array]:
    values, next_values = reference(batch.observations), state.target_reference(batch.next_observations)
    targets = losses.td_target(batch.rewards, batch.terminals, next_values, config.discount)
    return losses.critic_loss(values[None], targets), values


def critic_loss(
    critics: nets.Network, state: State, floors: Array, batch: Batch, key: Array, config: Config
) -> tuple[Array, Metrics]:
    """`floors` are V_b of each state. The uniform proposals, which come first, have none."""
    q = cql.evaluate(critics, state, batch, key, config)
    from_policy = jnp.arange(q.proposed.shape[1])[:, None] >= config.proposals
    calibrated = jnp.where(from_policy, jnp.maximum(q.proposed, floors), q.proposed)
    return cql.conservative_loss(q._replace(proposed=calibrated), state, batch, config)


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    # 1. Evaluate the behaviour policy.
    (loss, floors), gradients = jax.value_and_grad(reference_loss, has_aux=True)(
        state.reference.params, state, batch, config
    )
    reference = state.reference.step(gradients, config.critic_learning_rate)
    target_reference = polyak(reference.params, state.target_reference, config.target_rate)

    # 2. CQL's step, with its penalty calibrated by that value.
    actor_key, critic_key = jax.random.split(key)
    stepped, metrics = sac.step(
        state,
        lambda actor: cql.actor_loss(actor, state, batch, actor_key, config),
        lambda critics: critic_loss(critics, state, floors, batch, critic_key, config),
        config,
    )
    stepped, multiplier_metrics = cql.step_multiplier(stepped, metrics["gap"], config)
    metrics |= multiplier_metrics | {"reference_loss": loss, "q_behaviour": floors.mean()}
    return stepped.replace(reference=reference, target_reference=target_reference), metrics


acting_params, act, log_prob = cql.acting_params, cql.act, cql.log_prob
