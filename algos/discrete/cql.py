"""Conservative Q-learning (Kumar, Zhou, Tucker and Levine, 2020).

Q-learning whose values are pushed down on all allowed actions and up on the logged one:

    L(Q) = L_TD(Q) + w E[logsumexp Q(s,·) - Q(s,a)]

By default L_TD is `dqn`'s. With several `quantiles`, as in the paper and the atari preset, it is `qr_dqn`'s and Q is
their mean. That loss is a sum over quantiles, so the same w then weighs less. Unless it is given, w is lowered on
a log whose episodes are short or whose states recur. Online, the penalty is on the log's steps alone.
"""

import jax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, losses
from offrl.algos.config import static, traced
from offrl.algos.discrete import q_learning, qr_dqn
from offrl.algos.discrete.q_learning import QConfig, QFunction
from offrl.algos.interface import Choice, Metrics
from offrl.algos.optim import LearningRate
from offrl.data import Batch, Dataset


@struct.dataclass
class Config(QConfig):
    penalty_weight: float = traced(4.0, "The weight w of the penalty. The paper takes 4 for small logs, 1 for large.")
    quantiles: int = static(1, "At 1 this is a plain Q-function. More learn the return's distribution.")

    batch_size: int = 32
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    learning_rate: LearningRate = 3e-4
    target_period: int = 200


PRESETS = {name: {**values, "penalty_weight": Config.penalty_weight} for name, values in qr_dqn.PRESETS.items()}
sampling = qr_dqn.sampling


def choose_settings(data: Dataset) -> Choice:
    return q_learning.choose_caution(data, "penalty_weight", Config.penalty_weight)


State, init = q_learning.State, qr_dqn.init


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
    return td_loss.mean() + config.penalty_weight * losses.logged_mean(gaps, batch.fresh), logged


@jax.jit
def update(state: q_learning.State, batch: Batch, key: Array, config: Config) -> tuple[q_learning.State, Metrics]:
    (loss, q_values), gradients = jax.value_and_grad(critic_loss, has_aux=True)(
        state.critic.params, state.target, batch, config
    )
    return q_learning.apply_gradients(state, gradients, config), q_learning.metrics(loss, q_values)


acting_params, q_values = q_learning.acting_params, q_learning.mean_q_values
act, log_prob = acting.greedy_on(q_values)
