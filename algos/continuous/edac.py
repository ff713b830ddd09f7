"""Ensemble-diversified actor-critic (An, Moon, Kim and Song, 2021).

`sac_n` whose members are pushed to slope in different directions at the logged actions. They then disagree close
to the log, and fewer of them give the same pessimism. With g_i the unit vector along ∇_a Q_i(s,a):

    L(Q) = Σ_i E[(Q_i(s,a) - r - γ Vt(s'))²] + η / (N - 1) E[Σ_{i≠j} g_i·g_j]
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos.config import static, traced
from offrl.algos.continuous import actor_critic, sac, sac_n
from offrl.algos.interface import Metrics
from offrl.algos.optim import LearningRate
from offrl.data import Batch


@struct.dataclass
class Config(sac.Config):
    diversity_weight: float = traced(0.1, "The weight η of the members' similarity. At 0 this is `sac_n`.")
    critics: int = static(5, "The number of Q-functions in the ensemble.", "[2, 500]")

    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    actor_learning_rate: LearningRate = 1e-3
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.005


_PAPER = {**sac_n.PAPER, "critics": 10, "diversity_weight": 1.0}
PRESETS = {"halfcheetah": _PAPER, "hopper": {**_PAPER, "critics": 50}, "walker2d": _PAPER}


State, init = sac.State, sac.init


def similarity(gradients: Array) -> Array:
    """Σ_{i≠j} cos(g_i, g_j) / (N - 1) for gradients of shape (members, batch, dimensions), without the N² pairs."""
    units = gradients * jax.lax.rsqrt(jnp.square(gradients).sum(-1, keepdims=True) + 1e-12)
    return (jnp.square(units.sum(0)).sum(-1) - jnp.square(units).sum((0, -1))) / (len(gradients) - 1)


def critic_loss(
    critics: nets.Network, state: sac.State, batch: Batch, key: Array, config: Config
) -> tuple[Array, Metrics]:
    def values_and_gradients(member: nets.Network) -> tuple[Array, Array]:
        q_values, pull_back = jax.vjp(lambda actions: member(batch.observations, actions), batch.actions)
        return q_values, pull_back(jnp.ones_like(q_values))[0]

    # One forward pass serves both terms.
    q_values, gradients = nets.over_members(values_and_gradients, critics)
    next_values = sac.next_values(state, sac.minimum(state.target_critics), batch, key)
    td_loss, metrics = actor_critic.td_loss(q_values, batch, next_values, config)
    similar = similarity(gradients).mean()
    return td_loss + config.diversity_weight * similar, metrics | {"similarity": similar}


@jax.jit
def update(state: sac.State, batch: Batch, key: Array, config: Config) -> tuple[sac.State, Metrics]:
    actor_key, critic_key = jax.random.split(key)
    return sac.step(
        state,
        lambda actor: sac.actor_loss(actor, state, batch, actor_key, config),
        lambda critics: critic_loss(critics, state, batch, critic_key, config),
        config,
    )


acting_params, act, log_prob = sac.acting_params, sac.act, sac.log_prob
