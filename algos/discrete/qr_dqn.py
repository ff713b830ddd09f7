"""Quantile regression DQN (Dabney, Rowland, Bellemare and Munos, 2018).

Learns N quantiles Z_i of the return, at levels τ_i = (i + 0.5) / N. With a* greedy on their mean:

    e_ij = r + γ Zt_j(s',a*) - Z_i(s,a)
    L(Z) = E[Σ_i mean_j |τ_i - 1(e_ij < 0)| Huber(e_ij)]
"""

from typing import Any

import jax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, losses
from offrl.algos.config import static
from offrl.algos.discrete import q_learning
from offrl.algos.discrete.q_learning import BackupConfig, QFunction, of_actions
from offrl.algos.interface import Metrics
from offrl.algos.optim import LearningRate
from offrl.data import Batch, Spec


@struct.dataclass
class Config(BackupConfig):
    quantiles: int = static(32, "The number N of quantiles. The loss costs N² for each sample.")

    batch_size: int = 32
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    learning_rate: LearningRate = 3e-4
    target_period: int = 200


PRESETS: dict[str, dict[str, Any]] = {"atari": {**q_learning.ATARI, "quantiles": 200}, "minatar": q_learning.MINATAR}
choose_settings = q_learning.warn_if_narrow
sampling = q_learning.sampling


State = q_learning.State


def init(key: Array, spec: Spec, config: Config) -> State:
    return State.create(nets.action_values(key, spec, config, config.quantiles), config.optimizer)


def target_quantiles(critic: QFunction, target: QFunction, batch: Batch, weights: Array, config: BackupConfig) -> Array:
    def mean_of(quantiles: QFunction) -> QFunction:
        return lambda observations: quantiles(observations).mean(-1, keepdims=True)

    rewards, weights, next_actions = q_learning.backup(mean_of(critic), mean_of(target), batch, weights, config)
    return rewards + weights * of_actions(target(batch.next_observations), next_actions)


def critic_loss(critic: QFunction, target: QFunction, batch: Batch, config: Config) -> tuple[Array, Array]:
    batch, weights = q_learning.fold(batch, config)
    quantiles = of_actions(critic(batch.observations), batch.actions)
    return losses.quantile_loss(quantiles, target_quantiles(critic, target, batch, weights, config)).mean(), quantiles


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    (loss, q_values), gradients = jax.value_and_grad(critic_loss, has_aux=True)(
        state.critic.params, state.target, batch, config
    )
    return q_learning.apply_gradients(state, gradients, config), q_learning.metrics(loss, q_values)


acting_params, q_values = q_learning.acting_params, q_learning.mean_q_values
act, log_prob = acting.greedy_on(q_values)
