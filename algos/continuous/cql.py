"""Conservative Q-learning (Kumar, Zhou, Tucker and Levine, 2020).

`sac` whose critics are pushed down on all actions and up on the logged ones, by the gap

    G_i = E[T log ∫ exp(Q_i(s,a)/T) da - Q_i(s,a_log)]
    L(Q) = Σ_i E[(Q_i(s,a) - r - γ min_j Qt_j(s',a'))²] + w G_i,        a' ~ π(·|s')

The integral is estimated from N proposals: uniform, from π(·|s) and from π(·|s'). With `lagrange`, w G_i becomes
m w (G_i - threshold), and m >= 0 climbs on that term. The authors' code leaves out the estimate's 1/N, so its
gap is larger by log N and its thresholds include w; the antmaze preset converts theirs. w was chosen for
locomotion rewards of about 4 a step, hence the default `reward_scale`.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import losses
from offrl.algos.config import ANY, POSITIVE, static, traced
from offrl.algos.continuous import actor_critic, sac
from offrl.algos.interface import Metrics
from offrl.algos.optim import Adam, LearningRate
from offrl.data import Batch, Spec

MAX_LOG_MULTIPLIER = math.log(1e6)


@struct.dataclass
class Config(sac.Config):
    penalty_weight: float = traced(5.0, "The weight w of the conservative penalty. At 0 this is SAC.")
    temperature: float = traced(1.0, "The temperature T of the soft maximum.", POSITIVE)
    lagrange: bool = static(False, "Tunes the penalty until the gap meets `gap_threshold`.")
    gap_threshold: float = traced(0.0, "The gap that the Lagrange form allows.", ANY)
    proposals: int = static(3, "The number of proposed actions of each of three kinds. They take most of the time.")
    backup_actions: int = static(1, "The backup takes the best of this many draws of the next action.")
    rescaled_std: bool = static(False, "The policy's log standard deviation has a learned gain and offset, as in CORL.")
    cloning_share: float = traced(
        0.04, "For this share of `total_steps`, the actor only follows the behaviour.", "[0, 1]"
    )

    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    critics: int = 2
    actor_learning_rate: LearningRate = 1e-3
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.005
    reward_scale: float = 4.0


_PAPER = {**sac.PRESETS["locomotion"], "hidden_sizes": (256, 256, 256), "actor_learning_rate": 1e-4, "proposals": 10}
PRESETS = {
    "locomotion": {**_PAPER, "reward_scale": 1.0},
    "antmaze": {**_PAPER, "reward_shift": -2.0, "lagrange": True, "gap_threshold": 1 - math.log(30)},
    "finetune": {"cloning_share": 0.0},
}


class State(sac.State):
    log_multiplier: Adam[Array]


def init(key: Array, spec: Spec, config: Config) -> State:
    head = nets.heads.RescaledTanhGaussian if config.rescaled_std else nets.heads.TanhGaussian
    return State(**vars(sac.init(key, spec, config, head)), log_multiplier=Adam.create(jnp.zeros(())))


def actor_loss(actor: nets.Network, state: State, batch: Batch, key: Array, config: Config) -> tuple[Array, Metrics]:
    policy = actor(batch.observations)
    q_values, entropies = sac.values_and_entropies(policy, sac.minimum(state.critics.params), batch.observations, key)
    cloning = state.step < config.cloning_share * config.total_steps
    gains = jnp.where(cloning, policy.log_prob(batch.actions), q_values)
    loss = -(gains + jnp.exp(state.log_alpha.params) * entropies).mean()
    return loss, {"actor_loss": loss, **sac.entropy_metrics(policy, entropies, config)}


def propose(actor: nets.Network, batch: Batch, key: Array, count: int) -> tuple[Array, Array]:
    """Actions of shape (3 * count, batch, dimensions), the uniform ones first, and their log-densities."""
    uniform_key, here_key, next_key = jax.random.split(key, 3)
    uniform = jax.random.uniform(uniform_key, (count, *batch.actions.shape), minval=-1)
    drawn = [
        (uniform, jnp.full(uniform.shape[:-1], -uniform.shape[-1] * math.log(2))),
        actor(batch.observations).sample_and_log_prob(seed=here_key, sample_shape=count),
        actor(batch.next_observations).sample_and_log_prob(seed=next_key, sample_shape=count),
    ]
    return jnp.concatenate([actions for actions, _ in drawn]), jnp.concatenate([density for _, density in drawn])


class QValues(NamedTuple):
    """All that the critics' loss reads."""

    logged: Array  # (members, batch)
    proposed: Array  # (members, 3 * proposals, batch)
    log_densities: Array  # of the proposals
    next_values: Array


def evaluate(critics: nets.Network, state: State, batch: Batch, key: Array, config: Config) -> QValues:
    backup_key, proposal_key = jax.random.split(key)
    actor = state.actor.params
    next_actions = actor(batch.next_observations).sample(seed=backup_key, sample_shape=config.backup_actions)
    next_values = state.target_critics(batch.next_observations, next_actions).max(1).min(0)
    proposals, log_densities = propose(actor, batch, proposal_key, config.proposals)
    q_values = critics(batch.observations, jnp.concatenate([batch.actions[None], proposals]))
    return QValues(q_values[:, 0], q_values[:, 1:], log_densities, next_values)


def conservative_loss(q: QValues, state: State, batch: Batch, config: Config) -> tuple[Array, Metrics]:
    gaps = (losses.soft_maximum(q.proposed, q.log_densities, config.temperature) - q.logged).mean(-1)
    td_loss, metrics = actor_critic.td_loss(q.logged, batch, q.next_values, config)
    penalty = config.penalty_weight * jnp.exp(state.log_multiplier.params) * gaps.sum()
    return td_loss + penalty, metrics | {"gap": gaps.mean()}


def critic_loss(critics: nets.Network, state: State, batch: Batch, key: Array, config: Config) -> tuple[Array, Metrics]:
    return conservative_loss(evaluate(critics, state, batch, key, config), state, batch, config)


def multiplier_loss(log_multiplier: Array, gap: Array, config: Config) -> Array:
    return -jnp.exp(log_multiplier) * config.penalty_weight * (gap - config.gap_threshold)


def step_multiplier[S: State](state: S, gap: Array, config: Config) -> tuple[S, Metrics]:
    if not config.lagrange:
        return state, {}
    gradient = jax.grad(multiplier_loss)(state.log_multiplier.params, gap, config)
    log_multiplier = state.log_multiplier.step(gradient, config.critic_learning_rate).clip(None, MAX_LOG_MULTIPLIER)
    return state.replace(log_multiplier=log_multiplier), {"multiplier": jnp.exp(log_multiplier.params)}


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    actor_key, critic_key = jax.random.split(key)
    stepped, metrics = sac.step(
        state,
        lambda actor: actor_loss(actor, state, batch, actor_key, config),
        lambda critics: critic_loss(critics, state, batch, critic_key, config),
        config,
    )
    stepped, multiplier_metrics = step_multiplier(stepped, metrics["gap"], config)
    return stepped, metrics | multiplier_metrics


acting_params, act, log_prob = sac.acting_params, sac.act, sac.log_prob
