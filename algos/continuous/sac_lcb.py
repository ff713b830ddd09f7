"""SAC on a lower confidence bound (Buckman, Gelada and Bellemare, 2021).

`sac` with an ensemble's mean, less k of its standard deviations, in place of the minimum:

    Q(s,a) = mean_i Q_i(s,a) - k std_i Q_i(s,a)

k sets the pessimism directly, where `sac_n` can raise it only by adding members, and it can be swept.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos.config import static, traced
from offrl.algos.continuous import actor_critic, sac
from offrl.algos.interface import Metrics
from offrl.algos.optim import LearningRate
from offrl.data import Batch


@struct.dataclass
class Config(sac.Config):
    deviations: float = traced(2.0, "The number k of standard deviations below the mean that Q is taken at.")
    critics: int = static(5, "The number of Q-functions in the ensemble.", "[2, 500]")

    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    actor_learning_rate: LearningRate = 1e-3
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.005


State, init = sac.State, sac.init


def lower_bound(critics: nets.Network, deviations: float) -> sac.QFunction:
    def bound(*inputs: Array) -> Array:
        q_values = critics(*inputs)
        # The square root's gradient is infinite where the members agree.
        return q_values.mean(0) - deviations * jnp.sqrt(q_values.var(0) + 1e-12)

    return bound


def actor_loss(
    actor: nets.Network, state: sac.State, batch: Batch, key: Array, config: Config
) -> tuple[Array, Metrics]:
    policy, bound = actor(batch.observations), lower_bound(state.critics.params, config.deviations)
    q_values, entropies = sac.values_and_entropies(policy, bound, batch.observations, key)
    loss = -(q_values + jnp.exp(state.log_alpha.params) * entropies).mean()
    return loss, {"actor_loss": loss, **sac.entropy_metrics(policy, entropies, config)}


def critic_loss(
    critics: nets.Network, state: sac.State, batch: Batch, key: Array, config: Config
) -> tuple[Array, Metrics]:
    next_values = sac.next_values(state, lower_bound(state.target_critics, config.deviations), batch, key)
    return actor_critic.td_loss(critics(batch.observations, batch.actions), batch, next_values, config)


@jax.jit
def update(state: sac.State, batch: Batch, key: Array, config: Config) -> tuple[sac.State, Metrics]:
    actor_key, critic_key = jax.random.split(key)
    return sac.step(
        state,
        lambda actor: actor_loss(actor, state, batch, actor_key, config),
        lambda critics: critic_loss(critics, state, batch, critic_key, config),
        config,
    )


acting_params, act, log_prob = sac.acting_params, sac.act, sac.log_prob
