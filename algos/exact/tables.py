"""Tables with a row for each logged observation and a last row for all others."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from offrl.algos.config import SolverConfig, static
from offrl.algos.exact.model import Model
from offrl.algos.interface import Inputs
from offrl.data.errors import OffrlError
from offrl.data.transitions import Transitions

type Params = dict[str, Any]
# A compiled scaler may round an observation's last bits differently from the one that filled the table.
ROUNDING = 4e-7


@struct.dataclass
class TabularConfig(SolverConfig):
    max_states: int = static(10_000, "A log with more distinct observations is refused.")


def check_size(data: Transitions, config: TabularConfig) -> None:
    if len(data.observations) > config.max_states:
        raise OffrlError(
            f"The log has {len(data.observations):,} distinct observations and max_states is {config.max_states:,}; "
            "bin the observations, raise max_states, or use a method that generalises, such as lspi or iql."
        )


def rows_of(observations: Array, known: Array) -> Array:
    """Each observation's row of `known`, or the row past its end."""
    distances = jnp.abs(observations[:, None] - known).max(-1)
    nearest = distances.argmin(-1)
    found = jnp.asarray(known)[nearest]
    return jnp.where((jnp.abs(observations - found) <= ROUNDING * jnp.abs(found)).all(-1), nearest, len(known))


def q_table(model: Model, q_values: np.ndarray) -> np.ndarray:
    """Adds the last row. What was never tried ranks below all that was, in the order of the log's use of the action."""
    margin, shares = np.abs(q_values).max() or 1.0, model.counts.sum(0) / model.counts.sum()
    untried = min(q_values.min(), model.rewards.min()) - margin * (2 - shares)
    return np.vstack([np.where(model.counts > 0, q_values, untried), untried])


def q_values(params: Params, carry: Any, inputs: Inputs, config: TabularConfig) -> Array:
    return jnp.asarray(params["q_values"])[rows_of(inputs.observations, params["observations"])]
