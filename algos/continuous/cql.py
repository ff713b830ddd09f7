"""Conservative Q-learning (Kumar, Zhou, Tucker and Levine, 2020).

`sac` whose critics are pushed down on all actions and up on the logged ones, by the gap

    G_i = E[T log ∫ exp(Q_i(s,a)/T) da - Q_i(s,a_log)]
    L(Q) = Σ_i E[(Q_i(s,a) - r - γ min_j Qt_j(s',a'))²] + w G_i,        a' ~ π(·|s')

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
from offrl.algos import losses
from offrl.algos.config import ANY, POSITIVE, redefault, static, traced
from offrl.algos.continuous import actor_critic, sac
from offrl.algos.interface import Metrics
from offrl.algos.optim import Adam
from offrl.data import Batch, Spec

MAX_LOG_MULTIPLIER = math.log(1e6)


@struct.dataclass
class Config(sac.Config):
    penalty_weight: float = traced(5.0, "w: 0 is plain SAC")
    temperature: float = traced(1.0, "T of the soft maximum", POSITIVE)
    lagrange: bool = static(False, "tune the penalty until the gap meets `gap_threshold`")
    gap_threshold: float = traced(0.0, "the gap that the Lagrange form allows", ANY)
    proposals: int = static(3, "actions of each of the three kinds; they take most of the time")
    backup_actions: int = static(1, "the backup takes the best of this many draws of a'")
    cloning_share: float = traced(0.04, "share of `total_steps` in which the actor only clones", "[0, 1]")
    # w was chosen for locomotion rewards, which are about 4 a step.
    reward_scale: float = redefault(sac.Config, "reward_scale", 4.0)


_PAPER = {**sac.PRESETS["locomotion"], "hidden_sizes": (256, 256, 256), "actor_learning_rate": 1e-4, "proposals": 10}
PRESETS = {
    "locomotion": {**_PAPER, "reward_scale": 1.0},
    "antmaze": {**_PAPER, "reward_shift": -2.0, "lagrange": True, "gap_threshold": 1 - math.log(30)},
    "finetune": {"cloning_share": 0.0},
}


class State(sac.State):
    log_multiplier: Adam[Array]


def init(key: Array, spec: Spec, config: Config) -> State:
    return State(**vars(sac.init(key, spec, config)), log_multiplier=Adam.create(jnp.zeros(())))


def actor_loss(actor: nets.Network, state: State, batch: Batch, key: Array, config: Config) -> tuple[Array, Metrics]:
    policy = actor(batch.observations)
    q_values, entropies = sac.values_and_entropies(policy, state.critics.params, batch.observations, key, sac.minimum)
    cloning = state.step < config.cloning_share * config.total_steps
    gains = jnp.where(cloning, policy.log_prob(batch.actions), q_values)
    loss = -(gains + jnp.exp(state.log_alpha.params) * entropies).mean()
    return loss, {"actor_loss": loss, **sac.entropy_metrics(policy, entropies, config)}


def propose(actor: nets.Network, batch: Batch, key: Array, config: Config) -> tuple[Array, Array]:
    """Actions of shape (3 * proposals, batch, dimensions), the uniform ones first, and their log-densities."""
    uniform_key, here_key, next_key = jax.random.split(key, 3)
    uniform = jax.random.uniform(uniform_key, (config.proposals, *batch.actions.shape), minval=-1)
    drawn = [
        (uniform, jnp.full(uniform.shape[:-1], -uniform.shape[-1] * math.log(2))),
        actor(batch.observations).sample_and_log_prob(seed=here_key, sample_shape=config.proposals),
        actor(batch.next_observations).sample_and_log_prob(seed=next_key, sample_shape=config.proposals),
    ]
    return jnp.concatenate([actions for actions, _ in drawn]), jnp.concatenate([density for _, density in drawn])


def critic_loss(
    critics: nets.Network, state: State, batch: Batch, key: Array, config: Config, floors: Array | None = None
) -> tuple[Array, Metrics]:
    """The policy's proposals are not pushed below `floors`, which `cal_ql` gives for each state."""
    backup_key, proposal_key = jax.random.split(key)
    actor = state.actor.params
    next_actions = actor(batch.next_observations).sample(seed=backup_key, sample_shape=config.backup_actions)
    next_values = state.target_critics(batch.next_observations, next_actions).max(1).min(0)

    proposals, log_densities = propose(actor, batch, proposal_key, config)
    scored = critics(batch.observations, jnp.concatenate([batch.actions[None], proposals]))
    q_values, proposed = scored[:, 0], scored[:, 1:]
    if floors is not None:
        from_policy = jnp.arange(len(proposals))[:, None] >= config.proposals
        proposed = jnp.where(from_policy, jnp.maximum(proposed, floors), proposed)
    gaps = (losses.soft_maximum(proposed, log_densities, config.temperature) - q_values).mean(-1)

    td_loss, metrics = actor_critic.td_loss(q_values, batch, next_values, config)
    penalty = config.penalty_weight * jnp.exp(state.log_multiplier.params) * gaps.sum()
    return td_loss + penalty, metrics | {"gap": gaps.mean()}


def multiplier_loss(log_multiplier: Array, gap: Array, config: Config) -> Array:
    return -jnp.exp(log_multiplier) * config.penalty_weight * (gap - config.gap_threshold)


@jax.jit
def update[S: State](
    state: S, batch: Batch, key: Array, config: Config, floors: Array | None = None
) -> tuple[S, Metrics]:
    actor_key, critic_key = jax.random.split(key)
    moved, metrics = sac.step(
        state,
        lambda actor: actor_loss(actor, state, batch, actor_key, config),
        lambda critics: critic_loss(critics, state, batch, critic_key, config, floors),
        config,
    )
    if not config.lagrange:
        return moved, metrics
    gradient = jax.grad(multiplier_loss)(state.log_multiplier.params, metrics["gap"], config)
    log_multiplier = state.log_multiplier.step(gradient, config.critic_learning_rate).clip(None, MAX_LOG_MULTIPLIER)
    return moved.replace(log_multiplier=log_multiplier), metrics | {"multiplier": jnp.exp(log_multiplier.params)}


acting_params, act, log_prob = sac.acting_params, sac.act, sac.log_prob
