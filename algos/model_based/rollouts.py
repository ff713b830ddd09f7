"""Penalised rollouts of a policy in a model, which `mopo`, `mobile` and `maple` learn from."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl.algos.config import redefault, static, traced
from offrl.algos.continuous import sac
from offrl.algos.model_based.descent import ModelConfig
from offrl.algos.model_based.model import UNCERTAINTIES, Model
from offrl.data import Batch
from offrl.data.sampling import FRESH, LOG, NEW, Source
from offrl.data.table import Table

IMAGINED = "imagined"
RANGE_MARGIN = 0.05

# From (carry, observations, masks, key) to (actions, carry).
type Behave = Callable[[Any, Array, Array | None, Array], tuple[Array, Any]]


@struct.dataclass
class PenaltyConfig(ModelConfig):
    horizon: int = static(5, "steps that are taken in the model")
    penalty: float = traced(0.5, "λ: what a unit of the model's uncertainty costs")
    penalty_cap: float = traced(1e6, "the most uncertainty that is charged for")
    uncertainty: str = static("deviation", "the largest predicted one, or that between members", tuple(UNCERTAINTIES))
    state_limit: float = traced(10.0, "scaled observations are allowed this far, or just beyond the log's if further")
    clip_rewards: bool = static(False, "keep predicted rewards, and MAPLE's targets, within what the log's allow")
    # A model may end episodes where the log never does, so its rewards are not centred.
    reward_scaling: str = static("rms", "to a size of 1, or returns that span 1000", ("none", "return_range", "rms"))


@struct.dataclass
class Config(PenaltyConfig, sac.Config):
    rollouts: int = static(4000, "started before each round of updates")
    round_updates: int = static(250, "updates in a round")
    kept_rounds: int = static(10, "whose rollouts stay in the buffer")
    real_share: float = static(0.5, "of each batch comes from the log", "[0, 1)")
    penalty: float = redefault(PenaltyConfig, "penalty", 1.5)
    entropy_per_dimension: float = redefault(sac.Config, "entropy_per_dimension", -0.5)
    critic_layer_norm: bool = redefault(sac.Config, "critic_layer_norm", True)


def real_sources(sources: Mapping[str, Table]) -> tuple[Source, ...]:
    """Where rollouts start: the log and, in fine-tuning, the new steps, in equal parts."""
    return tuple(Source(name) for name in (LOG, NEW, FRESH) if name in sources)


def penalised(model: Model, rewards: Array, uncertainties: Array, config: PenaltyConfig) -> Array:
    rewards = rewards.clip(model.low[0], model.high[0]) if config.clip_rewards else rewards
    return rewards - config.penalty * jnp.minimum(uncertainties, config.penalty_cap)


def confined(model: Model, observations: Array, config: PenaltyConfig) -> Array:
    """The nearest observations in the allowed range."""
    low, high = model.low[1:], model.high[1:]
    margin = RANGE_MARGIN * (high - low)
    floor, ceiling = jnp.minimum(low - margin, -config.state_limit), jnp.maximum(high + margin, config.state_limit)
    return jnp.nan_to_num(observations).clip(floor, ceiling)


def lifetime(discount: float) -> Array:
    """What a reward at every step adds up to."""
    return 1 / jnp.maximum(1 - discount, 1e-4)


def roll_out(
    model: Model, starts: Batch, behave: Behave, carry: Any, key: Array, config: Config, members: Array | None = None
) -> Batch:
    """Steps of shape (horizon, starts), not `valid` after an ending. Without `members`, each draws a fresh elite."""

    def step(now: tuple[Any, ...], key: Array) -> tuple[tuple[Any, ...], Batch]:
        observations, masks, carry, alive = now
        action_key, model_key = jax.random.split(key)
        actions, carry = behave(carry, observations, masks, action_key)
        drawn = model.step(observations, actions, model_key, members, config.uncertainty)
        successors, next_masks = confined(model, drawn.next_observations, config), drawn.next_action_masks
        escaped = (successors != drawn.next_observations).any(-1)
        rewards = penalised(model, drawn.rewards, drawn.uncertainties, config)
        # Where rewards are costs, an ending is a prize. Leaving the range must not win it.
        rewards = jnp.where(escaped, jnp.minimum(model.low[0], 0) * lifetime(config.discount), rewards)
        ended, next_masks = drawn.terminals | escaped, None if masks is None else next_masks
        taken = Batch(observations, actions, rewards, successors, 1.0 * ended, None, masks, next_masks, alive)
        return (successors, next_masks, carry, alive & ~ended), taken

    first = starts.observations, starts.action_masks, carry, jnp.ones(len(starts.observations), bool)
    return jax.lax.scan(step, first, jax.random.split(key, config.horizon))[1]
