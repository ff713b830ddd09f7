"""Marginalised importance sampling by the backward Bellman equation (Yang, Nachum, Dai, Li and Schuurmans, 2020).

ζ, the policy's discounted visits over the log's, is the saddle point of one Lagrangian, which needs no propensities.
With U' = E_{a'~π} U(s',a'), l a step's share of the horizon, and c the log's mean of l, which keeps ζ near 1:

    min_{U,λ} max_ζ  c E[U(s_0,π)] + E[ζ (c_R r + γ U' - U)] + λ (1 - E[ζ l] / c) + c_Q E[U²] / 2 - c_Z E[ζ²] / 2

Without a horizon l is 1 - γ, or 1 at a terminal step, which stands for an absorbing state. The presets are DualDICE
(Nachum et al., 2019), GenDICE (Zhang et al., 2020) and BestDICE.

Gradient steps approach the saddle point slowly, and leave ζ near 1. So, unlike in those papers, `balancing` then solves
for it exactly, on the `features` of both networks' last hidden layers.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos.config import static, traced
from offrl.algos.interface import Metrics
from offrl.algos.ope import fitted
from offrl.algos.optim import Adam
from offrl.data import Batch, Spec
from offrl.data.batch import Observations
from offrl.data.sampling import Sampling

# Steps that are as large as a regression's circle the saddle point, so they are smaller.
SLOWER = 4


@struct.dataclass
class Config(fitted.Config):
    value_weight: float = traced(0.0, "The weight c_Q of the penalty on U.")
    ratio_weight: float = traced(1.0, "The weight c_Z of the penalty on ζ.")
    reward_weight: float = traced(1.0, "The weight c_R of the rewards.")
    constrained: bool = static(True, "ζ is a square, and λ normalises it.")


PRESETS = {
    "dual_dice": {"reward_weight": 0.0, "constrained": False},
    "gen_dice": {"value_weight": 1.0, "ratio_weight": 0.0, "reward_weight": 0.0},
    "best_dice": {},
}
type Dual = tuple[nets.Network, Array]  # U and λ


class State(struct.PyTreeNode):
    step: Array
    dual: Adam[Dual]
    ratio: Adam[nets.Network]


def sampling(config: Config) -> Sampling:
    return fitted.WITH_STARTS


def init(key: Array, spec: Spec, config: Config) -> State:
    value, ratio = (fitted.pair_network(each, spec, config) for each in jax.random.split(key))
    return State(jnp.int32(0), Adam.create((value, jnp.float32(0))), Adam.create(ratio))


def pair_ratios(ratio: nets.Network, batch: Batch, config: Config) -> Array:
    outputs = ratio(fitted.timed(batch.observations, fitted.column(batch, "steps_left"), config), batch.actions)
    return jnp.square(1 + outputs / 2) if config.constrained else 1 + outputs


def lagrangian(dual: Dual, ratio: nets.Network, steps: Batch, starts: Batch, config: Config) -> Array:
    (value, multiplier), steps_left = dual, fitted.column(steps, "steps_left")
    first = fitted.timed(starts.observations, fitted.column(starts, "steps_left"), config)
    following = fitted.timed(steps.next_observations, steps_left - 1, config)
    values = value(fitted.timed(steps.observations, steps_left, config), steps.actions)
    next_values = fitted.expected(value, following, fitted.column(steps, "next_policy"))
    initial_values = fitted.expected(value, first, fitted.column(starts, "policy"))

    ratios, discounts = pair_ratios(ratio, steps, config), fitted.continuation(steps, steps_left, config)
    terms = ratios * (config.reward_weight * steps.rewards + discounts * next_values - values)
    terms += (config.value_weight * jnp.square(values) - config.ratio_weight * jnp.square(ratios)) / 2
    if config.constrained:
        terms += multiplier * (1 - ratios * fitted.column(steps, "leaving") / config.leaving)
    return config.leaving * fitted.fold_mean(initial_values, starts, config) + fitted.fold_mean(terms, steps, config)


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    loss, (down, up) = jax.value_and_grad(lagrangian, (0, 1))(
        state.dual.params, state.ratio.params, *fitted.split_starts(batch), config
    )
    rate = fitted.learning_rate(state.step, config) / SLOWER
    return State(state.step + 1, state.dual.step(down, rate), state.ratio.step(up, -rate)), {"loss": loss}


def predict(state: State, batch: Batch, config: Config) -> Array:
    return pair_ratios(state.ratio.params, batch, config)


def features(state: State, batch: Batch, config: Config) -> tuple[Array, Array, Array]:
    """φ of each logged action, and the policy's means of γ φ' and of φ."""
    networks, steps_left = (state.dual.params[0], state.ratio.params), fitted.column(batch, "steps_left")

    def both(observations: Observations, steps_left: Array, policy: Array) -> Array:
        seen = fitted.timed(observations, steps_left, config)
        return jnp.concatenate([fitted.last_layer(network, seen, policy) for network in networks], -1)

    policy = fitted.column(batch, "policy")
    logged = jax.nn.one_hot(batch.actions, policy.shape[1]) if policy.ndim == 2 else batch.actions[:, None]
    following = both(batch.next_observations, steps_left - 1, fitted.column(batch, "next_policy"))
    return (
        both(batch.observations, steps_left, logged),
        fitted.continuation(batch, steps_left, config)[:, None] * following,
        both(batch.observations, steps_left, policy),
    )
