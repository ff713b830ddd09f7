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
from offrl.data import Batch


@struct.dataclass
class Config(sac.Config):
    diversity_weight: float = traced(0.1, "η: 0 is `sac_n`")
    critics: int = static(5, "members of the ensemble of Q-functions", "[2, 500]")


_PAPER = {**sac_n.PAPER, "critics": 10, "diversity_weight": 1.0}
PRESETS = {"halfcheetah": _PAPER, "hopper": {**_PAPER, "critics": 50}, "walker2d": _PAPER}


def similarity(slopes: Array) -> Array:
    """Σ_{i≠j} cos(g_i, g_j) / (N - 1) for slopes of shape (members, batch, dimensions), without the N² pairs."""
    units = slopes * jax.lax.rsqrt(jnp.square(slopes).sum(-1, keepdims=True) + 1e-12)
    return (jnp.square(units.sum(0)).sum(-1) - jnp.square(units).sum((0, -1))) / (len(slopes) - 1)


def critic_loss(
    critics: nets.Network, state: sac.State, batch: Batch, key: Array, config: Config
) -> tuple[Array, Metrics]:
    def values_and_slopes(member: nets.Network) -> tuple[Array, Array]:
        q_values, pull_back = jax.vjp(lambda actions: member(batch.observations, actions), batch.actions)
        return q_values, pull_back(jnp.ones_like(q_values))[0]

    # One forward pass serves both terms.
    q_values, slopes = nets.over_members(values_and_slopes, critics)
    td_loss, metrics = actor_critic.td_loss(q_values, batch, sac.next_values(state, batch, key), config)
    alike = similarity(slopes).mean()
    return td_loss + config.diversity_weight * alike, metrics | {"similarity": alike}


@jax.jit
def update(state: sac.State, batch: Batch, key: Array, config: Config) -> tuple[sac.State, Metrics]:
    actor_key, critic_key = jax.random.split(key)
    return sac.step(
        state,
        lambda actor: sac.actor_loss(actor, state, batch, actor_key, config),
        lambda critics: critic_loss(critics, state, batch, critic_key, config),
        config,
    )


State, init = sac.State, sac.init
acting_params, act, log_prob = sac.acting_params, sac.act, sac.log_prob
