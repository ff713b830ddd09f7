"""Advantage-weighted regression (Peng, Kumar, Zhang and Levine, 2019).

Two regressions and no Q-function. With G the TD(λ) return of the logged steps that follow, under the target Vt:

    L(V) = E[(V(s) - G)²]
    L(π) = -E[min(exp(βA), 20) log π(a|s)],        A = G - V(s), standardised in the batch

G looks `trace_steps` ahead and then bootstraps. Vt stands for the returns that the paper holds fixed through an
iteration; without it, V's own errors outweigh the advantages. The paper's λ of 0.95 suits learning online. In a
log, the later actions' luck drowns the first one's effect, so the default is lower.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, losses
from offrl.algos.config import POSITIVE, ValueConfig, scheduled, static, traced
from offrl.algos.continuous import actor_critic
from offrl.algos.interface import Metrics
from offrl.algos.optim import LearningRate, TrainState, decayed, polyak
from offrl.data import Batch, Spec
from offrl.data.sampling import Sampling


@struct.dataclass
class Config(ValueConfig):
    beta: float = traced(3.0, "The inverse temperature β. At 0 the policy clones the log; larger values follow A.")
    max_weight: float = traced(20.0, "The cap on the advantage weights.", POSITIVE)
    actor_dropout: float = static(0.0, "The dropout rate after each of the actor's hidden layers.", "[0, 1)")
    tanh_mean: bool = static(False, "Squashes the Gaussian's mean into the bounds, where otherwise it is clipped.")
    trace_decay: float = traced(0.5, "The λ of TD(λ). At 0 a return is one step; at 1, all `trace_steps`.", "[0, 1]")
    trace_steps: int = static(5, "The number of logged steps in each return.")
    actor_learning_rate: LearningRate = scheduled(1e-3, "The policy's first learning rate, which decays to zero.")
    critic_learning_rate: LearningRate = scheduled(1e-3, "The learning rate of V.")
    target_rate: float = traced(0.005, "The share of the way that the target network moves in an update.", "(0, 1]")

    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99


PRESETS = {"locomotion": {"trace_decay": 0.95, "trace_steps": 50, "beta": 1.0, "reward_scaling": "rms"}}


class State(struct.PyTreeNode):
    step: Array
    actor: TrainState[nets.Network]
    value: TrainState[nets.Network]
    target_value: nets.Network


def sampling(config: Config) -> Sampling:
    return Sampling(length=config.trace_steps)


def init(key: Array, spec: Spec, config: Config) -> State:
    actor_key, value_key = jax.random.split(key)
    actor = TrainState.create(actor_critic.make_gaussian_actor(actor_key, spec, config), config.optimizer)
    value = TrainState.create(nets.value(value_key, spec, config), config.optimizer)
    return State(jnp.int32(0), actor, value, value.params)


def returns(target_value: nets.Network, windows: Batch, config: Config) -> Array:
    assert windows.valid is not None
    next_values = target_value(windows.next_observations)
    return losses.lambda_return(
        windows.rewards, windows.terminals, windows.valid, next_values, config.discount, config.trace_decay
    )


def value_loss(value: nets.Network, batch: Batch, targets: Array) -> tuple[Array, Array]:
    advantages = targets - value(batch.observations)
    return jnp.square(advantages).mean(), advantages


def actor_loss(
    actor: nets.Network, advantages: Array, batch: Batch, key: Array, config: Config
) -> tuple[Array, Metrics]:
    weights = losses.advantage_weights(advantages, config.beta, config.max_weight)
    loss = -(weights * actor(batch.observations, batch.action_masks, key=key).log_prob(batch.actions)).mean()
    return loss, {"actor_loss": loss, "weight_share": losses.effective_share(weights)}


@jax.jit
def update(state: State, windows: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    # 1. Regress V on the returns.
    batch, targets = windows.at(0), returns(state.target_value, windows, config)
    (loss, advantages), gradients = jax.value_and_grad(value_loss, has_aux=True)(state.value.params, batch, targets)
    value = state.value.step(gradients, config.critic_learning_rate)
    target_value = polyak(value.params, state.target_value, config.target_rate)

    # 2. Regress π on the logged actions, weighted by their advantages.
    advantages = jax.nn.standardize(advantages, variance=advantages.var(), epsilon=1e-12)
    gradients, metrics = jax.grad(actor_loss, has_aux=True)(state.actor.params, advantages, batch, key, config)
    actor = state.actor.step(gradients, decayed(config.actor_learning_rate, state.step, config.total_steps))
    return State(state.step + 1, actor, value, target_value), {"value_loss": loss, "q_mean": targets.mean(), **metrics}


acting_params, act, log_prob = acting.acting_params, acting.act, acting.log_prob
