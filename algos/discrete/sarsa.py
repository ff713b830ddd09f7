"""Offline SARSA (Rummery and Niranjan, 1994).

Learns the values of the logged behaviour from the logged next action, and acts greedily on them: one step of
policy improvement, with no maximum in the backup.

    L(Q) = E[(Q(s,a) - r - γ Qt(s',a'))² / 2]
"""

import jax
from jax import Array

from offrl import nets
from offrl.algos import acting, losses
from offrl.algos.discrete import q_learning
from offrl.algos.discrete.q_learning import QFunction, State, of_actions
from offrl.algos.discrete.q_learning import TDConfig as Config
from offrl.algos.interface import Metrics
from offrl.data import Batch, Spec
from offrl.data.sampling import Sampling

PRESETS = {"minatar": q_learning.MINATAR}
choose_settings = q_learning.warn_if_narrow


def sampling(config: Config) -> Sampling:
    return q_learning.sampling(config, "sarsa")


def init(key: Array, spec: Spec, config: Config) -> State:
    return State.create(nets.action_values(key, spec, config))


def critic_loss(critic: QFunction, target: QFunction, batch: Batch, config: Config) -> tuple[Array, Array]:
    batch, weights = q_learning.fold(batch, config)
    assert batch.next_actions is not None
    targets = batch.rewards + weights * of_actions(target(batch.next_observations), batch.next_actions)[:, 0]
    q_values = of_actions(critic(batch.observations), batch.actions)[:, 0]
    return losses.regression_loss(q_values - targets, huber=False).mean(), q_values


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    return q_learning.descend(state, lambda critic: critic_loss(critic, state.target, batch, config), config)


acting_params, q_values = q_learning.acting_params, q_learning.mean_q_values
act, log_prob = acting.greedy_on(q_values)
