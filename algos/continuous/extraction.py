"""Policy extraction by weighted cloning, which `iql`, `sarsa`, `awac` and `awr` share. They differ in the advantage A.

L(π) = -E[min(exp(βA), max_weight) log π(a|s)]
"""

import functools

from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import losses
from offrl.algos.config import POSITIVE, ValueConfig, static, traced
from offrl.algos.interface import Metrics
from offrl.data import Batch, Spec


@struct.dataclass
class Config(ValueConfig):
    beta: float = traced(10.0, "β: 0 clones the log, larger values follow the advantage")
    max_weight: float = traced(100.0, "cap on the advantage weights", POSITIVE)
    actor_dropout: float = static(0.0, "after each of the actor's hidden layers", "[0, 1)")
    tanh_mean: bool = static(False, "squash the Gaussian's mean into the bounds, rather than clip it when acting")


def make_actor(key: Array, spec: Spec, config: Config) -> nets.Network:
    head = functools.partial(nets.heads.Gaussian, tanh_mean=config.tanh_mean)
    return nets.actor(key, spec, config, head, dropout=config.actor_dropout)


def actor_loss(
    actor: nets.Network, batch: Batch, advantages: Array, key: Array, config: Config
) -> tuple[Array, Metrics]:
    """`weight_share` is the weights' effective share of the batch: at 1 this is plain cloning."""
    weights = losses.advantage_weights(advantages, config.beta, config.max_weight)
    loss = -(weights * actor(batch.observations, batch.action_masks, key=key).log_prob(batch.actions)).mean()
    return loss, {"actor_loss": loss, "weight_share": weights.mean() ** 2 / ((weights**2).mean() + 1e-30)}
