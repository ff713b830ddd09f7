"""Importance-weighted policy gradient (Levine, Kumar, Tucker and Fu, 2020).

With w_k = Π_{j≤k} π(a_j|s_j) / b(a_j|s_j), the gradient of the return over the logged steps is

    ∇J = E[Σ_t ∇log π(a_t|s_t) Σ_{k≥t} γ^k w_k δ_k]

The whole-episode form has the last weight in place of each w_k. δ is r without a baseline, and r + γV' - V with one.
The doubly robust form (Huang and Jiang, 2020) takes δ = r + γV' - Q and adds Σ_t γ^t w_{t-1} ∇E_π Q(s_t,·). All are
unbiased for any Q. Self-normalising the weights over a batch adds some bias, and takes away much variance.

The weights' variance grows exponentially with an episode's KL(π‖b), so π starts as a clone of b, and a multiplier
holds that KL under `max_kl`. b is a model of the behaviour; the weights use logged propensities where there are any.
"""

import distrax
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, losses
from offrl.algos.config import POSITIVE, static, traced
from offrl.algos.continuous import actor_critic
from offrl.algos.interface import Choice, Metrics, Prepared
from offrl.algos.ope.behaviour import ClippedGaussian, log_likelihoods
from offrl.algos.optim import LearningRate, TrainState
from offrl.data import Batch, Dataset, Spec, coverage
from offrl.data.sampling import Sampling
from offrl.data.table import LOG_PROPENSITIES, Table

MAX_LOG_WEIGHT, MAX_LOG_MULTIPLIER = 20.0, 8.0


@struct.dataclass
class Config(actor_critic.Config):
    per_decision: bool = static(True, "Each reward is weighed by the actions up to it, not by the whole episode's.")
    baseline: str = static("doubly_robust", "The control variate.", ("none", "value", "doubly_robust"))
    self_normalised: bool = static(True, "The weights are divided by their mean over the batch.")
    max_kl: float = traced(1.0, "The most KL from the behaviour policy, summed over an episode.", POSITIVE)
    multiplier_rate: float = traced(0.02, "The most that the logarithm of the KL's multiplier moves in an update.")
    cloning_share: float = traced(0.2, "For this share of `total_steps`, π only clones the log.", "[0, 1]")
    batch_size: int = static(32, "The number of whole episodes in each update.")

    hidden_sizes: tuple[int, ...] = (64, 64)
    discount: float = 0.99
    critics: int = 1
    actor_learning_rate: LearningRate = 1e-3
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.05
    actor_decay: bool = True


PRESETS = {"finetune": {"cloning_share": 0.0}}


def choose_settings(data: Dataset) -> Choice:
    """Where states recur, the doubly robust form leans on an accurate Q, and hardly on the weights."""
    max_kl = float(f"{Config.max_kl / max(coverage.novelty(data), 0.01):.1g}")
    return Choice({"max_kl": max_kl}, f"max_kl={max_kl:g}, since states recur" if max_kl > Config.max_kl else "")


class State(actor_critic.State):
    behaviour: TrainState[nets.Network]
    log_multiplier: Array


def sampling(config: Config) -> Sampling:
    return Sampling("episodes")


def prepare(log: Table, key: Array, config: Config) -> Prepared:
    """The logged propensities, as densities over the learner's actions."""
    if LOG_PROPENSITIES not in log.extras or log.codec is None:
        return Prepared({}, {})
    per_unit = log.codec.decode_log_density(jnp.zeros(log.capacity), log.codec.encode_actions(log.actions))
    return Prepared({LOG_PROPENSITIES: log.extras[LOG_PROPENSITIES] - per_unit}, {})


def init(key: Array, spec: Spec, config: Config) -> State:
    actor_key, critic_key = jax.random.split(key)
    actor = nets.actor(actor_key, spec, config, ClippedGaussian)
    critics, behaviour = actor_critic.make_critics(critic_key, spec, config), TrainState.create(actor, config.optimizer)
    return State.create(actor, critics, config.optimizer, behaviour=behaviour, log_multiplier=jnp.float32(0))


def state_values(policy: distrax.Distribution, critics: nets.Network, episodes: Batch, key: Array) -> Array:
    """E_π Q, and 0 after the last logged step."""
    if isinstance(policy, distrax.Categorical):
        return (policy.probs * critics(episodes.observations).mean(0)).sum(-1) * episodes.valid
    return critics(episodes.observations, policy.sample(seed=key).clip(-1, 1)).mean(0) * episodes.valid


def later(values: Array) -> Array:
    return jnp.pad(values[:, 1:], ((0, 0), (0, 1)))


def surrogate(
    log_probs: Array, log_propensities: Array, q_values: Array, values: Array, episodes: Batch, config: Config
) -> Array:
    """A scalar whose gradient through `log_probs` and `values` estimates ∇J. Arrays are (episodes, time)."""
    assert episodes.valid is not None
    valid, discounts = episodes.valid, config.discount ** jnp.arange(log_probs.shape[1])
    log_weights = jnp.cumsum(valid * jax.lax.stop_gradient(log_probs - log_propensities), 1)
    if not config.per_decision:
        log_weights = jnp.broadcast_to(log_weights[:, -1:], log_weights.shape)
    if config.self_normalised:
        weights = len(log_weights) * jax.nn.softmax(log_weights, 0)
    else:
        weights = jnp.exp(jnp.minimum(log_weights, MAX_LOG_WEIGHT))

    terms = episodes.rewards
    if config.baseline != "none":
        terms += valid * (config.discount * later(values) - (values if config.baseline == "value" else q_values))
    if config.self_normalised:
        terms -= (weights * terms).mean(0)
    to_go = jax.lax.cumsum(discounts * weights * terms, 1, reverse=True)
    objective = valid * log_probs * jax.lax.stop_gradient(to_go)
    if config.baseline == "doubly_robust":
        earlier = jnp.pad(weights[:, :-1], ((0, 0), (1, 0)), constant_values=1)
        objective += discounts * (earlier if config.per_decision else weights) * values
    return objective.sum(1).mean()


def cloning_loss(model: nets.Network, episodes: Batch) -> tuple[Array, Metrics]:
    loss = -log_likelihoods(model, episodes).mean(where=episodes.valid)
    return loss, {"behaviour_loss": loss}


def actor_loss(actor: nets.Network, state: State, episodes: Batch, key: Array, config: Config) -> tuple[Array, Metrics]:
    policy, behaviour = (each(episodes.observations, episodes.action_masks) for each in (actor, state.behaviour.params))
    log_probs, modelled = (nets.acting_log_prob(each, episodes.actions) for each in (policy, behaviour))
    q_values = state.critics.params(episodes.observations, episodes.actions).mean(0)
    values = state_values(policy, state.critics.params, episodes, key)
    log_propensities = (episodes.extras or {}).get(LOG_PROPENSITIES, modelled)
    gain = surrogate(log_probs, log_propensities, q_values, values, episodes, config)
    kl = policy.kl_divergence(behaviour).sum(1, where=episodes.valid).mean()
    # Scaled, so that Adam's moments do not have to follow the multiplier.
    multiplier = jnp.exp(state.log_multiplier)
    loss = (multiplier * kl - gain) / (1 + multiplier)
    return loss, {"actor_loss": loss, "kl": kl, "multiplier": multiplier}


def critic_loss(
    critics: nets.Network, state: State, episodes: Batch, key: Array, config: Config
) -> tuple[Array, Metrics]:
    """Like the objective, Q ends where the logged steps do."""
    policy = state.actor.params(episodes.observations, episodes.action_masks)
    next_values = later(state_values(policy, state.target_critics, episodes, key))
    targets = losses.td_target(episodes.rewards, episodes.terminals, next_values, config.discount)
    loss = jnp.square(critics(episodes.observations, episodes.actions) - targets).sum(0).mean(where=episodes.valid)
    return loss, {"critic_loss": loss}


@jax.jit
def update(state: State, episodes: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    # 1. Model the behaviour policy.
    gradients, behaviour_metrics = jax.grad(cloning_loss, has_aux=True)(state.behaviour.params, episodes)
    behaviour = state.behaviour.step(gradients, config.critic_learning_rate)

    # 2. Follow the policy gradient, and fit its baseline. At first π is only a copy of that model.
    actor_key, critic_key = jax.random.split(key)
    actor_gradients, actor_metrics = jax.grad(actor_loss, has_aux=True)(
        state.actor.params, state, episodes, actor_key, config
    )
    critic_gradients, critic_metrics = jax.grad(critic_loss, has_aux=True)(
        state.critics.params, state, episodes, critic_key, config
    )
    cloning = state.step < config.cloning_share * config.total_steps
    state = actor_critic.apply_gradients(state, actor_gradients, critic_gradients, config)
    actor = state.actor.replace(params=optax.tree.where(cloning, behaviour.params, state.actor.params))

    # 3. Raise the multiplier while the KL is over its limit.
    excess = jnp.where(cloning, 0, jnp.minimum(actor_metrics["kl"] / config.max_kl - 1, 1))
    log_multiplier = state.log_multiplier + config.multiplier_rate * excess
    log_multiplier = log_multiplier.clip(-MAX_LOG_MULTIPLIER, MAX_LOG_MULTIPLIER)
    state = state.replace(actor=actor, behaviour=behaviour, log_multiplier=log_multiplier)
    return state, actor_metrics | critic_metrics | behaviour_metrics


acting_params, act, log_prob = acting.acting_params, acting.act, acting.log_prob
