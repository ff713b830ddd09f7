"""Offline SARSA (Rummery and Niranjan, 1994).

Learns the values of the logged behaviour from the logged next action, and acts greedily on them: one step of
policy improvement, with no maximum in the backup.

    L(Q) = E[(Q(s,a) - r - γ Qt(s',a'))² / 2]
"""

import jax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, losses
from offrl.algos.discrete import q_learning
from offrl.algos.discrete.q_learning import QFunction, of_actions
from offrl.algos.interface import Metrics
from offrl.algos.optim import LearningRate
from offrl.data import Batch, Spec
from offrl.data.sampling import Sampling


@struct.dataclass
class Config(q_learning.TDConfig):
    batch_size: int = 32
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    learning_rate: LearningRate = 3e-4
    target_period: int = 200


PRESETS = {"minatar": q_learning.MINATAR}
choose_settings = q_learning.warn_if_narrow


def sampling(config: Config) -> Sampling:
    return q_learning.sampling(config, "sarsa")


State = q_learning.State


def init(key: Array, spec: Spec, config: Config) -> State:
    return State.create(nets.action_values(key, spec, config), config.optimizer)


def critic_loss(critic: QFunction, target: QFunction, batch: Batch, config: Config) -> tuple[Array, Array]:
    batch, weights = q_learning.fold(batch, config)
    assert batch.next_actions is not None
    targets = batch.rewards + weights * of_actions(target(batch.next_observations), batch.next_actions)[:, 0]
    q_values = of_actions(critic(batch.observations), batch.actions)[:, 0]
    return losses.regression_loss(q_values - targets, huber=False).mean(), q_values


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    (loss, q_values), gradients = jax.value_and_grad(critic_loss, has_aux=True)(
        state.critic.params, state.target, batch, config
    )
    return q_learning.apply_gradients(state, gradients, config), q_learning.metrics(loss, q_values)


acting_params, q_values = q_learning.acting_params, q_learning.mean_q_values
act, log_prob = acting.greedy_on(q_values)
