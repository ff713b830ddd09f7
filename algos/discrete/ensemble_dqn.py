"""Ensemble-DQN (Agarwal, Schuurmans and Norouzi, 2020).

Many Q-heads, each backed up from its own target head. The policy is greedy on their mean.

    L(Q) = E[mean_k (Q_k(s,a) - r - γ max Qt_k(s',·))² / 2]

By default the online network picks a' and errors are squared; the atari preset has the paper's max and Huber loss.
"""

import jax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting
from offrl.algos.config import static
from offrl.algos.discrete import q_learning
from offrl.algos.discrete.q_learning import QConfig, State
from offrl.algos.interface import Metrics
from offrl.data import Batch, Spec


@struct.dataclass
class Config(QConfig):
    heads: int = static(200, "Q-functions in the ensemble")
    separate_networks: bool = static(False, "a whole network for each head, not one torso; use a handful of heads")


PRESETS = {"atari": {**q_learning.ATARI, "huber": True}, "minatar": q_learning.MINATAR}
choose_settings = q_learning.warn_if_narrow
sampling = q_learning.sampling


def init(key: Array, spec: Spec, config: Config) -> State:
    return State.create(nets.action_values(key, spec, config, config.heads, config.separate_networks))


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    return q_learning.descend(state, lambda critic: q_learning.td_loss(critic, state.target, batch, config), config)


acting_params, q_values = q_learning.acting_params, q_learning.mean_q_values
act, log_prob = acting.greedy_on(q_values)
