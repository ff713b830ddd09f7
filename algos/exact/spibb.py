"""Safe policy improvement with baseline bootstrapping (Laroche, Trichelair and Tachet des Combes, 2019).

Plans on the log's counts N, but leaves the logged behaviour b only where they support it:

    π(a|s) = b(a|s) where N(s,a) < min_count; the best of the other actions gets the rest

b is each state's action frequencies, or the whole log's in a state never seen. The safe policy is stochastic, so
use `policy.with_mode("sample")`; the greedy mode takes its most likely action.
"""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from offrl.algos.config import traced
from offrl.algos.exact import tables
from offrl.algos.exact.model import Model
from offrl.algos.exact.planning import fixed_point
from offrl.algos.interface import Inputs
from offrl.data.transitions import Transitions


@struct.dataclass
class Config(tables.TabularConfig):
    min_count: float = traced(10.0, "An action's probability may change once it was logged this often in a state.")


def safe_policy(xp: ModuleType, q_values: Any, counts: Any, overall: Any, masks: Any, config: Config) -> Any:
    """Action probabilities for rows of `q_values`, `counts` and `masks`. `xp` is numpy or jax.numpy."""
    counts = counts * masks
    weights = xp.where(counts.any(-1, keepdims=True), counts, overall * masks)
    behaviour = weights / weights.sum(-1, keepdims=True)
    supported = (counts >= config.min_count) & (counts > 0)
    best = xp.where(supported, q_values, -xp.inf).argmax(-1, keepdims=True) == xp.arange(counts.shape[-1])
    return behaviour * ~supported + best * (behaviour * supported).sum(-1, keepdims=True)


def solve(data: Transitions, config: Config) -> tables.Params:
    tables.check_size(data, config)
    model = Model.of_log(data, config.discount)
    # The small addition leaves something to choose when a mask allows only actions that were never logged.
    counts, overall = model.counts[model.states], model.counts.sum(0) + 1e-6

    def sweep(q_values: np.ndarray) -> np.ndarray:
        rows = q_values[model.states]
        return model.backup((safe_policy(np, rows, counts, overall, model.masks, config) * rows).sum(1))

    return {
        "observations": data.observations,
        "q_values": tables.q_table(model, fixed_point(sweep, np.zeros_like(model.rewards))),
        "counts": np.pad(model.counts, ((0, 1), (0, 0))),
        "overall": overall,
    }


def _log_probs(params: tables.Params, inputs: Inputs, config: Config) -> Array:
    rows = tables.rows_of(inputs.observations, params["observations"])
    values, counts = (jnp.asarray(params[name])[rows] for name in ("q_values", "counts"))
    masks = jnp.ones(counts.shape, bool) if inputs.action_masks is None else inputs.action_masks
    return jnp.log(safe_policy(jnp, values, counts, params["overall"], masks, config))


def act(params: tables.Params, carry: Any, inputs: Inputs, key: Array, config: Config) -> tuple[Array, Any]:
    log_probs = _log_probs(params, inputs, config)
    return jax.random.categorical(key, log_probs) if inputs.sample else log_probs.argmax(-1), carry


def log_prob(params: tables.Params, carry: Any, inputs: Inputs, actions: Array, config: Config) -> Array:
    return jnp.take_along_axis(_log_probs(params, inputs, config), actions[:, None], -1)[:, 0]


q_values = tables.q_values
