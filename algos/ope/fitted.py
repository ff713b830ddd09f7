"""What the estimators that train networks share.

Each is an algorithm without `act`: `predict` reads what it learned. A member of a population serves one policy, and
holds one fold of the episodes out. Both reach it as columns of the batch:

    folds, steps_left      of each step; the steps left are infinite if the horizon is
    leaving                each step's share of the discounted horizon
    policy, next_policy    for each policy: its action probabilities, or draws of its continuous action
    log_ratios             for each policy: log π(a|s) / b(a|s)
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos.config import POSITIVE, static, traced
from offrl.algos.optim import cosine_decay
from offrl.data import Batch, Spec
from offrl.data.batch import VECTOR, Observations
from offrl.data.sampling import LOG, NEW, Sampling, Source
from offrl.nets.encoders import ENCODERS
from offrl.nets.precision import PRECISIONS

STARTS = NEW  # the second log holds the episodes' first steps
FOR_EACH_POLICY = {"policy", "next_policy", "log_ratios"}
MAX_UNITS = 256  # that `last_layer` reads, since a linear solve costs their cube
WITH_STARTS = Sampling(sources=(Source(LOG, 3), Source(STARTS, 1)))


@struct.dataclass
class Settings:
    """What `offrl.estimate` takes as `config`."""

    max_states: int = static(10_000, "With more distinct observations, networks replace exact tables.", "[0, inf)")
    regressor: str = static(
        "auto", "What is fitted otherwise; auto is trees for a table.", ("auto", "trees", "networks")
    )
    folds: int = static(2, "The number of cross-fitting folds. Each policy has a network for each.", "[2, 20]")
    steps: float | None = traced(None, "The updates of each network; by default they follow the horizon.", "[1, 1e9]")
    hidden_sizes: tuple[int, ...] = static((64, 64), "The widths of each network's hidden layers.")
    batch_size: int = static(256, "The number of samples in each update.", "[4, inf)")
    precision: str = static("float32", "The number format in training.", PRECISIONS)
    encoder: str = static("auto", "The network that reads image observations.", ENCODERS)
    learning_rate: float = traced(3e-3, "The first learning rate, which follows a cosine to zero.", POSITIVE)
    target_rate: float = traced(0.1, "The share of the way that the target networks move in an update.", "(0, 1]")
    solve_last_layer: bool = static(True, "DICE ends with an exact linear solve, which its papers lack.")


@struct.dataclass
class Config(Settings):
    """The rest is set by `offrl.estimate`."""

    discount: float = 0.99
    horizon: float = math.inf  # steps that values cover
    leaving: float = 0.01  # c: the log's mean of the column `leaving`
    lowest_reward: float = 0.0
    highest_reward: float = 1.0
    fold: int = 0  # the one that this member holds out
    policy: int = 0  # the one that this member serves


def learning_rate(step: Array, config: Any) -> Array:
    return config.learning_rate * cosine_decay(step, config.steps)


def column(batch: Batch, name: str) -> Array:
    assert batch.extras is not None
    return batch.extras[name]


def own_columns(batch: Batch, config: Config, key: Array | None = None) -> Batch:
    """With only the member's policy in the columns that are for each. A `key` picks one of a continuous one's draws."""
    extras = dict(batch.extras or {})
    for name in extras.keys() & FOR_EACH_POLICY:
        own = extras[name][:, config.policy]
        picks = key is not None and own.ndim == 3
        extras[name] = own[:, jax.random.randint(key, (1,), 0, own.shape[1])] if picks else own  # type: ignore[arg-type]
    return batch._replace(extras=extras)


def fold_mean(values: Array, batch: Batch, config: Config) -> Array:
    """The mean over the rows that are not held out."""
    used = column(batch, "folds") != config.fold
    return jnp.where(used, values, 0).sum() / jnp.maximum(used.sum(), 1)


def split_starts(batch: Batch) -> tuple[Batch, Batch]:
    """The steps and the first steps of a batch that was drawn `WITH_STARTS`."""
    count = WITH_STARTS.counts(len(batch.rewards))[LOG]
    return jax.tree.map(lambda rows: rows[:count], batch), jax.tree.map(lambda rows: rows[count:], batch)


def continuation(batch: Batch, steps_left: Array, config: Config) -> Array:
    """γ, or 0 where the task or the horizon ends."""
    return config.discount * (1 - batch.terminals) * (steps_left > 1)


def span(steps: Any, config: Config) -> Array:
    """Σ_{t < steps} γ^t, kept finite."""
    rate = jnp.clip(-jnp.log(config.discount), 1e-9, 30)
    return jnp.expm1(-rate * steps) / jnp.expm1(-rate)


def timed(observations: Observations, steps_left: Array, config: Config) -> Observations:
    """Adds how much of a finite horizon lies ahead and behind, since values and ratios then depend on both."""
    clocks = span(jnp.stack([steps_left, config.horizon - steps_left], -1), config) / span(config.horizon, config)
    clocks = jnp.where(jnp.isfinite(config.horizon), 2 * clocks - 1, 0)
    if not isinstance(observations, dict):
        return jnp.concatenate([observations, clocks], -1)
    return observations | {VECTOR: jnp.concatenate([observations.get(VECTOR, clocks[..., :0]), clocks], -1)}


def timed_spec(spec: Spec) -> Spec:
    shapes = jax.eval_shape(lambda: timed(nets.example_observations(spec), jnp.ones(1), Config()))
    return dataclasses.replace(spec, observation_shape=jax.tree.map(lambda part: part.shape[1:], shapes))


def pair_network(key: Array, spec: Spec, config: Config) -> nets.Network:
    """A function of timed observations and actions. LayerNorm bounds it on actions that the log lacks."""
    return nets.first_member(nets.critics(key, timed_spec(spec), config, 1, layer_norm=True))


def expected(network: nets.Network, observations: Observations, policy: Array) -> Array:
    """A `pair_network`'s mean under a policy's probabilities, (batch, actions), or its draws, (batch, draws, size)."""
    if policy.ndim == 2:
        return (network(observations) * policy).sum(-1)
    return network(observations, policy.swapaxes(0, 1)).mean(0)


def last_layer(network: nets.Network, observations: Observations, policy: Array) -> Array:
    """Features of which a `pair_network` is a linear function, as a mean under a policy, like `expected`.

    A discrete action scales each hidden unit by its output weight, so more actions make no more features.
    """
    torso = nets.Network(network.module.torso, network.params.get("torso", {}))
    hidden = torso(observations) if policy.ndim == 2 else torso(observations, policy.swapaxes(0, 1)).mean(0)
    hidden = jnp.concatenate([hidden[:, :MAX_UNITS], jnp.ones_like(hidden[:, :1])], -1)
    if policy.ndim == 3:
        return hidden
    (output,) = (layer for name, layer in network.params.items() if name != "torso")
    return jnp.concatenate(
        [hidden, hidden * (policy @ jnp.vstack([output["kernel"][:MAX_UNITS], output["bias"]]).T)], -1
    )
