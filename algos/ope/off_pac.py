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
from offrl.algos.config import redefault, traced
from offrl.algos.continuous import actor_critic, sac
from offrl.algos.continuous.actor_critic import State
from offrl.algos.interface import Metrics
from offrl.data import Batch, Spec
from offrl.data.batch import Observations


@struct.dataclass
class Config(actor_critic.Config):
    entropy_weight: float = traced(0.02, "keeps π from settling before Q has")
    actor_learning_rate: float = redefault(actor_critic.Config, "actor_learning_rate", 3e-4)
    critic_layer_norm: bool = redefault(actor_critic.Config, "critic_layer_norm", True)


def init(key: Array, spec: Spec, config: Config) -> State:
    actor_key, critic_key = jax.random.split(key)
    actor = nets.actor(actor_key, spec, config, nets.heads.TanhGaussian)
    return State.create(actor, actor_critic.make_critics(critic_key, spec, config))


def values_and_entropies(
    actor: nets.Network, critics: nets.Network, observations: Observations, masks: Array | None, key: Array
) -> tuple[Array, Array]:
    return sac.values_and_entropies(actor(observations, masks), critics, observations, key, lambda q: q.mean(0))


def actor_loss(
    actor: nets.Network, critics: nets.Network, batch: Batch, key: Array, config: Config
) -> tuple[Array, Metrics]:
    values, entropies = values_and_entropies(actor, critics, batch.observations, batch.action_masks, key)
    loss = -(values + config.entropy_weight * entropies).mean()
    return loss, {"actor_loss": loss, "entropy": entropies.mean()}


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    actor_key, critic_key = jax.random.split(key)
    next_values, _ = values_and_entropies(
        state.actor.params, state.target_critics, batch.next_observations, batch.next_action_masks, critic_key
    )
    return actor_critic.step(
        state,
        lambda actor: actor_loss(actor, state.critics.params, batch, actor_key, config),
        lambda critics: actor_critic.td_loss(critics(batch.observations, batch.actions), batch, next_values, config),
        config,
    )


acting_params, act, log_prob = acting.acting_params, acting.act, acting.log_prob
