"""Off-policy actor-critic (Degris, White and Sutton, 2012).

Follows the approximate policy gradient, which takes its states from the log and its actions from the policy:

    ∇J ≈ E_{s~log} E_{a~π}[Q(s,a) ∇log π(a|s)]
    L(Q) = E[Σ_i (Q_i(s,a) - r - γ E_{a'~π} Qt(s',a'))²]

It needs no propensities and its variance does not grow with the horizon, but it is biased: it ignores that π visits
other states than the log did. The paper weighs the logged action by π/b and keeps only V; with Q, the expectation is
a sum over discrete actions or a reparameterised draw. Nothing keeps π near the log, which must try every action.
"""

import jax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting
from offrl.algos.config import traced
from offrl.algos.continuous import actor_critic, sac
from offrl.algos.interface import Metrics
from offrl.algos.optim import LearningRate
from offrl.data import Batch, Spec
from offrl.data.batch import Observations


@struct.dataclass
class Config(actor_critic.Config):
    entropy_weight: float = traced(0.02, "The weight of π's entropy, which keeps it from settling before Q has.")

    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    critics: int = 2
    actor_learning_rate: LearningRate = 3e-4
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.005
    critic_layer_norm: bool = True


State = actor_critic.State


def init(key: Array, spec: Spec, config: Config) -> State:
    actor_key, critic_key = jax.random.split(key)
    actor = nets.actor(actor_key, spec, config, nets.heads.TanhGaussian)
    return State.create(actor, actor_critic.make_critics(critic_key, spec, config), config.optimizer)


def values_and_entropies(
    actor: nets.Network, critics: nets.Network, observations: Observations, masks: Array | None, key: Array
) -> tuple[Array, Array]:
    return sac.values_and_entropies(actor(observations, masks), lambda *x: critics(*x).mean(0), observations, key)


def actor_loss(actor: nets.Network, state: State, batch: Batch, key: Array, config: Config) -> tuple[Array, Metrics]:
    values, entropies = values_and_entropies(actor, state.critics.params, batch.observations, batch.action_masks, key)
    loss = -(values + config.entropy_weight * entropies).mean()
    return loss, {"actor_loss": loss, "entropy": entropies.mean()}


def critic_loss(critics: nets.Network, state: State, batch: Batch, key: Array, config: Config) -> tuple[Array, Metrics]:
    next_values, _ = values_and_entropies(
        state.actor.params, state.target_critics, batch.next_observations, batch.next_action_masks, key
    )
    return actor_critic.td_loss(critics(batch.observations, batch.actions), batch, next_values, config)


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    actor_key, critic_key = jax.random.split(key)
    actor_gradients, actor_metrics = jax.grad(actor_loss, has_aux=True)(
        state.actor.params, state, batch, actor_key, config
    )
    critic_gradients, critic_metrics = jax.grad(critic_loss, has_aux=True)(
        state.critics.params, state, batch, critic_key, config
    )
    return actor_critic.apply_gradients(
        state, actor_gradients, critic_gradients, config
    ), actor_metrics | critic_metrics


acting_params, act, log_prob = acting.acting_params, acting.act, acting.log_prob
