"""Conservative Q-learning (Kumar, Zhou, Tucker and Levine, 2020).

Q-learning whose values are pushed down on all allowed actions and up on the logged one:

    L(Q) = L_TD(Q) + w E[logsumexp Q(s,·) - Q(s,a)]

By default L_TD is `dqn`'s. With several `quantiles`, as in the paper and the atari preset, it is `qr_dqn`'s and Q is
their mean. That loss is a sum over quantiles, so the same w then weighs less. Unless it is given, w is lowered on
a log whose episodes are short or whose states recur.
"""

import jax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, losses
from offrl.algos.config import static, traced
from offrl.algos.discrete import q_learning, qr_dqn
from offrl.algos.discrete.q_learning import QConfig, QFunction, State
from offrl.algos.interface import Choice, Metrics
from offrl.data import Batch, Dataset


@struct.dataclass
class Config(QConfig):
    penalty_weight: float = traced(
        4.0, "w: 0 is plain Q-learning; the paper takes 4 for its smallest logs and 1 for large ones"
    )
    quantiles: int = static(1, "1 is a plain Q-function; more learn the return's distribution")


PRESETS = {name: {**values, "penalty_weight": Config.penalty_weight} for name, values in qr_dqn.PRESETS.items()}
sampling, init = qr_dqn.sampling, qr_dqn.init


def choose_settings(data: Dataset) -> Choice:
    return q_learning.choose_caution(data, "penalty_weight", Config.penalty_weight)


def critic_loss(critic: QFunction, target: QFunction, batch: Batch, config: Config) -> tuple[Array, Array]:
    batch, weights = q_learning.fold(batch, config)
    values = critic(batch.observations)
    logged = q_learning.of_actions(values, batch.actions)
    targets = qr_dqn.target_quantiles(critic, target, batch, weights, config)
    if config.quantiles > 1:
        td_loss = losses.quantile_loss(logged, targets)
    else:
        td_loss = losses.regression_loss(logged - targets, config.huber)
    gaps = losses.conservative_gap(nets.mask_logits(values.mean(-1), batch.action_masks), logged.mean(-1))
    return td_loss.mean() + config.penalty_weight * gaps.mean(), logged


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    return q_learning.descend(state, lambda critic: critic_loss(critic, state.target, batch, config), config)


acting_params, q_values = q_learning.acting_params, q_learning.mean_q_values
act, log_prob = acting.greedy_on(q_values)
