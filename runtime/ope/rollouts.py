"""The estimator `model`: runs the policies from the log's first observations, in a learned ensemble."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from offrl.algos.model_based.model import Model, Step
from offrl.algos.model_based.mopo import RANGE_MARGIN
from offrl.data.codec import Codec
from offrl.runtime.dynamics.dynamics import as_dynamics, fit_dynamics
from offrl.runtime.ope.parts import Finding
from offrl.runtime.ope.question import DRAW_STREAM
from offrl.runtime.ope.targets import Target
from offrl.runtime.policy.actor import TimeStep

MIN_ROLLOUTS = 256
# Without a horizon, rollouts stop once this little discounted weight is left, or after so many of the longest episodes.
NEGLIGIBLE, PATIENCE = 1e-3, 10
MAX_UNFINISHED = 0.02


def roll_out(targets: Sequence[Target], dynamics: Any) -> list[Finding]:
    question = targets[0].question
    data, episodes = question.data, question.episodes
    dynamics = fit_dynamics(data, seed=question.seed, progress=False) if dynamics is None else as_dynamics(dynamics)
    codec = Codec.fit(data, observation_scaling="none")[0]
    model, starts = dynamics.for_codec(codec), episodes.starts.repeat(math.ceil(MIN_ROLLOUTS / len(episodes)))
    found = []
    for target in targets:
        play = functools.partial(_play, target, model, codec, question.rng(DRAW_STREAM))
        returns, unfinished = question.in_chunks(play, starts).reshape(len(episodes), -1, 2).mean(1).T
        doubts = ("in the model the policy does not terminate; lower the discount, or give a horizon",)
        found.append(Finding(returns, len(episodes), doubts if unfinished.mean() > MAX_UNFINISHED else ()))
    return found


def _play(target: Target, model: Model, codec: Codec, rng: np.random.Generator, starts: np.ndarray) -> np.ndarray:
    """Each rollout's discounted return, and the weight that it had left when it was stopped short."""
    question, (memory, timestep) = target.question, target.situation(starts)
    discount, store = question.discount, question.data.store
    reach = max(question.episodes.longest, 1 / (1 - discount) if discount < 1 else 0)
    observations = codec.encode_observations(
        {name: part[question.rows[starts], None] for name, part in store.parts.items()}
    )
    ends, returns, weights = (
        np.cumsum([field.size for field in codec.fields]),
        np.zeros(len(starts)),
        np.ones(len(starts)),
    )
    for _ in range(int(question.horizon if math.isfinite(question.horizon) else PATIENCE * reach)):
        actions, memory = target.act(memory, timestep, rng)
        step = jax.device_get(_step(model, codec, observations, actions, rng.integers(2**32, dtype=np.uint32)))
        observations, returns = step.next_observations, returns + weights * step.rewards
        weights = weights * discount * ~step.terminals
        if weights.mean() < NEGLIGIBLE:
            break
        flat = zip(codec.fields, np.split(observations, ends[:-1], 1), strict=True)
        parts = {field.name: part.reshape(-1, *field.shape) for field, part in flat if field.name in timestep.parts}
        timestep = TimeStep(
            parts, step.rewards, None if timestep.masks is None else step.next_action_masks, timestep.first & False
        )
    return np.stack([returns, weights * math.isinf(question.horizon)], 1)


@jax.jit
def _step(model: Model, codec: Codec, observations: Array, actions: Array, seed: Array) -> Step:
    """Observations stay within the log's range, since errors would grow without bound outside it."""
    step = model.step(observations, codec.encode_actions(actions), jax.random.key(seed))
    low, high = model.low[1:], model.high[1:]
    margin = RANGE_MARGIN * (high - low)
    return step._replace(next_observations=jnp.clip(step.next_observations, low - margin, high + margin))
