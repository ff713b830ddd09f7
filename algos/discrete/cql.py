"""Conservative Q-learning (Kumar, Zhou, Tucker and Levine, 2020).

QR-DQN whose mean values are pushed down on all allowed actions and up on the logged one:

    L(Z) = L_QR(Z) + w E[logsumexp Q(s,·) - Q(s,a)]

The default of one quantile without Huber is double DQN, which is cheaper and unbiased. The paper's 200 are in the
atari preset; L_QR is a sum over quantiles, so the same w then weighs less.
"""

import jax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, losses
from offrl.algos.config import redefault, traced
from offrl.algos.discrete import q_learning, qr_dqn
from offrl.algos.discrete.q_learning import QFunction, State
from offrl.algos.interface import Metrics
from offrl.data import Batch


@struct.dataclass
class Config(qr_dqn.Config):
    penalty_weight: float = traced(1.0, "w: 0 is plain Q-learning, large values clone the log")
    quantiles: int = redefault(qr_dqn.Config, "quantiles", 1)
    huber: bool = redefault(qr_dqn.Config, "huber", False)


PRESETS = qr_dqn.PRESETS
sampling, init = qr_dqn.sampling, qr_dqn.init


def critic_loss(critic: QFunction, target: QFunction, batch: Batch, config: Config) -> tuple[Array, Array]:
    td_loss, quantiles = qr_dqn.critic_loss(critic, target, batch, config)
    start, _ = q_learning.fold(batch, config)
    q_values = nets.mask_logits(critic(start.observations).mean(-1), start.action_masks)
    return td_loss + config.penalty_weight * losses.conservative_gap(q_values, quantiles.mean(-1)).mean(), quantiles


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    return q_learning.descend(state, lambda critic: critic_loss(critic, state.target, batch, config), config)


acting_params, q_values = q_learning.acting_params, q_learning.mean_q_values
act, log_prob = acting.greedy_on(q_values)
