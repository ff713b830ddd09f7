"""Path consistency learning (Nachum, Norouzi, Xu and Schuurmans, 2017).

At the entropy-regularised optimum, every sub-path of d steps is consistent, whoever took it:

    C = -V(s_t) + γ^d V(s_{t+d}) + Σ_{j<d} γ^j (r_{t+j} - τ log π(a_{t+j}|s_{t+j}))
    L(π, V) = E[C² / 2]

So it needs no importance weights and no target network, and logged and fresh paths mix freely. Stochastic
dynamics bias the squared loss.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, losses
from offrl.algos.config import POSITIVE, ValueConfig, scheduled, static, traced
from offrl.algos.interface import Metrics
from offrl.algos.optim import LearningRate, TrainState
from offrl.data.batch import Batch, Observations, Spec
from offrl.data.sampling import FRESH, LOG, Collection, Sampling, Source


@struct.dataclass
class Config(ValueConfig):
    temperature: float = traced(0.1, "The weight τ of the policy's entropy, in scaled rewards.", POSITIVE)
    learning_rate: LearningRate = scheduled(3e-4, "The learning rate of the networks.")
    path_steps: int = static(10, "The length d of a path. It is shorter where its episode ends.")
    fresh_share: float = static(0.0, "The share of a batch from the policy's own episodes; 1 needs no log.", "[0, 1]")

    batch_size: int = 32
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99


def sampling(config: Config) -> Sampling:
    shares = {LOG: 1 - config.fresh_share, FRESH: config.fresh_share}
    sources = tuple(Source(name, share) for name, share in shares.items() if share)
    return Sampling(length=config.path_steps, sources=sources, collection=Collection(steps=25, envs=4))


class State(struct.PyTreeNode):
    actor: TrainState[nets.Network]
    value: TrainState[nets.Network]


def init(key: Array, spec: Spec, config: Config) -> State:
    actor_key, value_key = jax.random.split(key)
    actor, value = nets.actor(actor_key, spec, config), nets.value(value_key, spec, config)
    return State(TrainState.create(actor, config.optimizer), TrainState.create(value, config.optimizer))


def consistency_loss(
    log_probs: Array, value: Callable[[Observations, Array | None], Array], paths: Batch, config: Config
) -> Array:
    """`log_probs` are those of the paths' actions, and `value(observations, masks)` is V."""
    assert paths.valid is not None
    soft_rewards = paths.rewards - config.temperature * log_probs
    total, weights, last = losses.n_step_return(soft_rewards, paths.terminals, paths.valid, config.discount)
    start, end = paths.at(0), paths.at(last)
    later, now = value(end.next_observations, end.next_action_masks), value(start.observations, start.action_masks)
    return jnp.square(total + weights * later - now).mean() / 2


def loss(actor: nets.Network, value: nets.Network, paths: Batch, config: Config) -> Array:
    log_probs = actor(paths.observations, paths.action_masks).log_prob(paths.actions)
    return consistency_loss(log_probs, lambda observations, _: value(observations), paths, config)


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    inconsistency, gradients = jax.value_and_grad(loss, (0, 1))(state.actor.params, state.value.params, batch, config)
    actor = state.actor.step(gradients[0], config.learning_rate)
    value = state.value.step(gradients[1], config.learning_rate)
    return State(actor, value), {"consistency_loss": inconsistency}


acting_params, act, log_prob = acting.acting_params, acting.act, acting.log_prob
