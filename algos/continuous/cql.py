"""Conservative Q-learning (Kumar, Zhou, Tucker and Levine, 2020).

SAC whose critics are pushed down on all actions and up on the logged ones, by the gap

    G_i = E[T log ∫ exp(Q_i(s,a)/T) da - Q_i(s,a_log)]
    L(Q) = Σ_i E[(Q_i(s,a) - r - γ min_j Qt_j(s',a'))²] + w G_i,        a' ~ π(·|s')
    L(π) = E[α log π(a|s) - min_i Q_i(s,a)],                             a ~ π(·|s)

The integral is estimated from N proposals: uniform, from π(·|s) and from π(·|s'). With `lagrange`, w G_i becomes
m w (G_i - threshold), and m >= 0 climbs on that term. The authors' code leaves out the estimate's 1/N, so its
gap is larger by log N and its thresholds include w; the antmaze preset converts theirs.
"""

import math

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, losses
from offrl.algos.config import ANY, POSITIVE, ValueConfig, redefault, static, traced
from offrl.algos.interface import Metrics
from offrl.algos.optim import Adam, polyak
from offrl.data import Batch, Spec

MAX_LOG_MULTIPLIER = math.log(1e6)


@struct.dataclass
class Config(ValueConfig):
    penalty_weight: float = traced(5.0, "w: 0 is plain SAC")
    temperature: float = traced(1.0, "T of the soft maximum", POSITIVE)
    lagrange: bool = static(False, "tune the penalty until the gap meets `gap_threshold`")
    gap_threshold: float = traced(0.0, "the gap that the Lagrange form allows", ANY)
    proposals: int = static(10, "actions of each of the three kinds")
    backup_actions: int = static(1, "the backup takes the best of this many draws of a'")
    cloning_share: float = traced(0.04, "share of `total_steps` in which the actor only clones", "[0, 1]")
    actor_learning_rate: float = traced(1e-4, "for π and α", POSITIVE)
    critic_learning_rate: float = traced(3e-4, "for Q and m", POSITIVE)
    target_rate: float = traced(0.005, "Polyak rate of the target critics", "(0, 1]")
    hidden_sizes: tuple[int, ...] = redefault(ValueConfig, "hidden_sizes", (256, 256, 256))
    # w was chosen for locomotion rewards, which are about 4 a step.
    reward_scale: float = redefault(ValueConfig, "reward_scale", 4.0)


_UNSCALED = {"observation_scaling": "none", "reward_scaling": "none"}
PRESETS = {
    "locomotion": {**_UNSCALED, "reward_scale": 1.0},
    "antmaze": {**_UNSCALED, "reward_shift": -2.0, "lagrange": True, "gap_threshold": 1 - math.log(30)},
}


class State(struct.PyTreeNode):
    step: Array
    actor: Adam[nets.Network]
    critics: Adam[nets.Network]
    log_alpha: Adam[Array]
    log_multiplier: Adam[Array]
    target_critics: nets.Network


def init(key: Array, spec: Spec, config: Config) -> State:
    actor_key, critic_key = jax.random.split(key)
    actor, critics = (
        nets.actor(actor_key, spec, config, nets.heads.TanhGaussian),
        nets.critics(critic_key, spec, config),
    )
    scalar = Adam.create(jnp.zeros(()))
    return State(jnp.int32(0), Adam.create(actor), Adam.create(critics), scalar, scalar, critics)


def actor_loss(actor: nets.Network, state: State, batch: Batch, key: Array, config: Config) -> tuple[Array, Array]:
    policy = actor(batch.observations)
    actions, log_probs = policy.sample_and_log_prob(seed=key)
    q_values = state.critics.params(batch.observations, actions).min(0)
    cloning = state.step < config.cloning_share * config.total_steps
    gains = jnp.where(cloning, policy.log_prob(batch.actions), q_values)
    return (jnp.exp(state.log_alpha.params) * log_probs - gains).mean(), log_probs


def propose(actor: nets.Network, batch: Batch, key: Array, config: Config) -> tuple[Array, Array]:
    """Actions of shape (3 * proposals, batch, dimensions), and their log-densities."""
    uniform_key, here_key, next_key = jax.random.split(key, 3)
    uniform = jax.random.uniform(uniform_key, (config.proposals, *batch.actions.shape), minval=-1)
    drawn = [
        (uniform, jnp.full(uniform.shape[:-1], -uniform.shape[-1] * math.log(2))),
        actor(batch.observations).sample_and_log_prob(seed=here_key, sample_shape=config.proposals),
        actor(batch.next_observations).sample_and_log_prob(seed=next_key, sample_shape=config.proposals),
    ]
    return jnp.concatenate([actions for actions, _ in drawn]), jnp.concatenate([density for _, density in drawn])


def critic_loss(critics: nets.Network, state: State, batch: Batch, key: Array, config: Config) -> tuple[Array, Metrics]:
    backup_key, proposal_key = jax.random.split(key)
    actor = state.actor.params
    next_actions = actor(batch.next_observations).sample(seed=backup_key, sample_shape=config.backup_actions)
    next_values = state.target_critics(batch.next_observations, next_actions).max(1).min(0)
    targets = losses.td_target(batch.rewards, batch.terminals, next_values, config.discount)

    proposals, log_densities = propose(actor, batch, proposal_key, config)
    scored = critics(batch.observations, jnp.concatenate([batch.actions[None], proposals]))
    q_values = scored[:, 0]
    gaps = (losses.soft_maximum(scored[:, 1:], log_densities, config.temperature) - q_values).mean(-1)

    td_loss = losses.critic_loss(q_values, targets)
    penalty = config.penalty_weight * jnp.exp(state.log_multiplier.params) * gaps.sum()
    return td_loss + penalty, {"critic_loss": td_loss, "gap": gaps.mean(), "q_mean": q_values.mean()}


def multiplier_loss(log_multiplier: Array, gap: Array, config: Config) -> Array:
    return -jnp.exp(log_multiplier) * config.penalty_weight * (gap - config.gap_threshold)


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    actor_key, critic_key = jax.random.split(key)

    (pi_loss, log_probs), gradients = jax.value_and_grad(actor_loss, has_aux=True)(
        state.actor.params, state, batch, actor_key, config
    )
    actor = state.actor.step(gradients, config.actor_learning_rate)
    gradient = jax.grad(losses.temperature_loss)(state.log_alpha.params, log_probs, -batch.actions.shape[-1])
    log_alpha = state.log_alpha.step(gradient, config.actor_learning_rate)

    gradients, metrics = jax.grad(critic_loss, has_aux=True)(state.critics.params, state, batch, critic_key, config)
    critics = state.critics.step(gradients, config.critic_learning_rate)

    log_multiplier = state.log_multiplier
    if config.lagrange:
        gradient = jax.grad(multiplier_loss)(log_multiplier.params, metrics["gap"], config)
        log_multiplier = log_multiplier.step(gradient, config.critic_learning_rate)
        log_multiplier = log_multiplier.replace(params=log_multiplier.params.clip(max=MAX_LOG_MULTIPLIER))
        metrics["multiplier"] = jnp.exp(log_multiplier.params)

    target_critics = polyak(critics.params, state.target_critics, config.target_rate)
    metrics |= {"actor_loss": pi_loss, "entropy": -log_probs.mean()}
    return State(state.step + 1, actor, critics, log_alpha, log_multiplier, target_critics), metrics


acting_params, act, log_prob = acting.acting_params, acting.act, acting.log_prob
