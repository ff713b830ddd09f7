"""Calibrated Q-learning (Nakamoto, Zhai, Singh, Mark, Ma, Finn, Kumar and Levine, 2023).

`cql` that stops pushing the policy's actions down once they are worth less than the logged behaviour. Its values
then keep the scale of real returns, and fine-tuning does not begin by unlearning them:

    G_i = E[T log ∫ exp(max(Q_i(s,a), V_b(s)) / T) da - Q_i(s,a_log)]
    L(V_b) = E[(V_b(s) - r - γ Vt_b(s'))²]

V_b is fitted, as the paper does for dense rewards. Observed returns, its other choice, are wrong where a timeout
cut the episode.
"""

import jax
from jax import Array

from offrl import nets
from offrl.algos import losses
from offrl.algos.continuous import cql
from offrl.algos.continuous.cql import Config
from offrl.algos.interface import Metrics
from offrl.algos.optim import Adam, polyak
from offrl.data import Batch, Spec

PRESETS = cql.PRESETS


class State(cql.State):
    reference: Adam[nets.Network]
    target_reference: nets.Network


def init(key: Array, spec: Spec, config: Config) -> State:
    key, reference_key = jax.random.split(key)
    reference = nets.value(reference_key, spec, config)
    return State(**vars(cql.init(key, spec, config)), reference=Adam.create(reference), target_reference=reference)


def reference_loss(reference: nets.Network, state: State, batch: Batch, config: Config) -> tuple[Array, Array]:
    values, next_values = reference(batch.observations), state.target_reference(batch.next_observations)
    targets = losses.td_target(batch.rewards, batch.terminals, next_values, config.discount)
    return losses.critic_loss(values[None], targets), values


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    (loss, floors), gradients = jax.value_and_grad(reference_loss, has_aux=True)(
        state.reference.params, state, batch, config
    )
    reference = state.reference.step(gradients, config.critic_learning_rate)
    target_reference = polyak(reference.params, state.target_reference, config.target_rate)
    state, metrics = cql.update(state, batch, key, config, floors)
    metrics |= {"reference_loss": loss, "q_behaviour": floors.mean()}
    return state.replace(reference=reference, target_reference=target_reference), metrics


acting_params, act, log_prob = cql.acting_params, cql.act, cql.log_prob
