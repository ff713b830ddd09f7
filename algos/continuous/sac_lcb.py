"""SAC on a lower confidence bound (Buckman, Gelada and Bellemare, 2021).

`sac` with an ensemble's mean, less k of its deviations, in place of the minimum:

    Q(s,a) = mean_i Q_i(s,a) - k std_i Q_i(s,a)

k sets the pessimism directly, where `sac_n` can raise it only by adding members, and it can be swept.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl.algos.config import static, traced
from offrl.algos.continuous import sac
from offrl.algos.interface import Metrics
from offrl.data import Batch


@struct.dataclass
class Config(sac.Config):
    deviations: float = traced(2.0, "k: 0 trusts the mean")
    critics: int = static(5, "members of the ensemble of Q-functions", "[2, 500]")


def lower_bound(q_values: Array, deviations: float) -> Array:
    # The square root's gradient is infinite where the members agree.
    return q_values.mean(0) - deviations * jnp.sqrt(q_values.var(0) + 1e-12)


@jax.jit
def update(state: sac.State, batch: Batch, key: Array, config: Config) -> tuple[sac.State, Metrics]:
    return sac.update_with(lambda q_values: lower_bound(q_values, config.deviations), state, batch, key, config)


State, init = sac.State, sac.init
acting_params, act, log_prob = sac.acting_params, sac.act, sac.log_prob
