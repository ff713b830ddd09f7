"""Deep Q-network (Mnih et al., 2015).

    L(Q) = E[(Q(s,a) - r - γ Qt(s',a*))² / 2],    a* = argmax Q(s',·), or argmax Qt(s',·) without `double_q`

Nothing keeps it close to the log, so it needs one that tries every action. `tightening_steps` adds optimality
tightening (He et al., 2017), whose bounds hold only where the dynamics are deterministic. The atari preset is the
"DQN (Adam)" of Agarwal et al. (2020); the original has optimizer="rmsprop".
"""

import jax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, losses
from offrl.algos.config import NON_NEGATIVE, static, traced
from offrl.algos.discrete import q_learning, tightening
from offrl.algos.discrete.q_learning import QConfig, QFunction, of_actions
from offrl.algos.interface import Metrics, Prepared
from offrl.algos.optim import LearningRate
from offrl.data import Batch, Spec
from offrl.data.errors import OffrlError
from offrl.data.sampling import Sampling
from offrl.data.table import Table


@struct.dataclass
class Config(QConfig):
    tightening_steps: int = static(0, "Q is bounded from this many steps around; the paper takes 4.", NON_NEGATIVE)
    tightening_weight: float = traced(4.0, "The weight λ of a violated bound, against the TD error.")

    batch_size: int = 32
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    learning_rate: LearningRate = 3e-4
    target_period: int = 200


PRESETS = {"atari": {**q_learning.ATARI, "huber": True}, "minatar": q_learning.MINATAR}
choose_settings = q_learning.warn_if_narrow


def sampling(config: Config) -> Sampling:
    if not config.tightening_steps:
        return q_learning.sampling(config)
    if config.operator != "bellman":
        raise OffrlError("Tightening bounds the true Q-values, which other operators change; use operator='bellman'.")
    return Sampling(before=config.tightening_steps + 1, length=max(config.tightening_steps + 1, config.n_step))


def prepare(log: Table, key: Array, config: Config) -> Prepared:
    columns = {tightening.RETURNS: tightening.observed_returns(log, config.discount)} if config.tightening_steps else {}
    return Prepared(columns, {})


State = q_learning.State


def init(key: Array, spec: Spec, config: Config) -> State:
    return State.create(nets.action_values(key, spec, config), config.optimizer)


def td_loss(critic: QFunction, target: QFunction, batch: Batch, config: QConfig) -> tuple[Array, Array]:
    """The mean loss over the batch and the heads, and the logged actions' values."""
    batch, weights = q_learning.fold(batch, config)
    rewards, weights, next_actions = q_learning.backup(critic, target, batch, weights, config)
    targets = rewards + weights * of_actions(target(batch.next_observations), next_actions)
    q_values = of_actions(critic(batch.observations), batch.actions)
    return losses.regression_loss(q_values - targets, config.huber).mean(), q_values


def critic_loss(critic: QFunction, target: QFunction, batch: Batch, config: Config) -> tuple[Array, Array]:
    if not config.tightening_steps:
        return td_loss(critic, target, batch, config)
    now = config.tightening_steps + 1
    ahead = batch.at(slice(now, now + config.n_step))
    loss, q_values = td_loss(critic, target, ahead, config)
    lower, upper = tightening.bounds(target, batch, config.tightening_steps, config.discount)
    return loss + config.tightening_weight * tightening.violation(q_values[:, 0], lower, upper).mean(), q_values


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    (loss, q_values), gradients = jax.value_and_grad(critic_loss, has_aux=True)(
        state.critic.params, state.target, batch, config
    )
    return q_learning.apply_gradients(state, gradients, config), q_learning.metrics(loss, q_values)


acting_params, q_values = q_learning.acting_params, q_learning.mean_q_values
act, log_prob = acting.greedy_on(q_values)
