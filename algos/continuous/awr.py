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
from offrl.algos.config import POSITIVE, redefault, static, traced
from offrl.algos.continuous import extraction
from offrl.algos.interface import Metrics
from offrl.algos.optim import Adam, cosine_decay, polyak
from offrl.data import Batch, Spec
from offrl.data.sampling import Sampling


@struct.dataclass
class Config(extraction.Config):
    trace_decay: float = traced(0.5, "λ: 0 is one-step TD, 1 sums all of `trace_steps`", "[0, 1]")
    trace_steps: int = static(5, "logged steps in each return")
    actor_learning_rate: float = traced(1e-3, "at the start; it follows a cosine to zero", POSITIVE)
    critic_learning_rate: float = traced(1e-3, "Adam's step size for V", POSITIVE)
    target_rate: float = traced(0.005, "Polyak rate of Vt", "(0, 1]")
    beta: float = redefault(extraction.Config, "beta", 3.0)
    max_weight: float = redefault(extraction.Config, "max_weight", 20.0)


PRESETS = {"locomotion": {"trace_decay": 0.95, "trace_steps": 50, "beta": 1.0, "reward_scaling": "rms"}}


class State(struct.PyTreeNode):
    step: Array
    actor: Adam[nets.Network]
    value: Adam[nets.Network]
    target_value: nets.Network


def sampling(config: Config) -> Sampling:
    return Sampling(length=config.trace_steps)


def init(key: Array, spec: Spec, config: Config) -> State:
    actor_key, value_key = jax.random.split(key)
    actor, value = extraction.make_actor(actor_key, spec, config), nets.value(value_key, spec, config)
    return State(jnp.int32(0), Adam.create(actor), Adam.create(value), value)


def returns(target_value: nets.Network, windows: Batch, config: Config) -> Array:
    assert windows.valid is not None
    next_values = target_value(windows.next_observations)
    return losses.lambda_return(
        windows.rewards, windows.terminals, windows.valid, next_values, config.discount, config.trace_decay
    )


def value_loss(value: nets.Network, batch: Batch, targets: Array) -> tuple[Array, Array]:
    advantages = targets - value(batch.observations)
    return jnp.square(advantages).mean(), advantages


@jax.jit
def update(state: State, windows: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    batch, targets = windows.at(0), returns(state.target_value, windows, config)
    (loss, advantages), gradients = jax.value_and_grad(value_loss, has_aux=True)(state.value.params, batch, targets)
    value = state.value.step(gradients, config.critic_learning_rate)

    advantages = jax.nn.standardize(advantages, variance=advantages.var(), epsilon=1e-12)
    actor, metrics = state.actor.minimise(
        lambda actor: extraction.actor_loss(actor, batch, advantages, key, config),
        config.actor_learning_rate * cosine_decay(state.step, config.total_steps),
    )
    target_value = polyak(value.params, state.target_value, config.target_rate)
    return State(state.step + 1, actor, value, target_value), {"value_loss": loss, "q_mean": targets.mean(), **metrics}


acting_params, act, log_prob = acting.acting_params, acting.act, acting.log_prob
