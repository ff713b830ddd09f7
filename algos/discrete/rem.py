"""Random ensemble mixture (Agarwal, Schuurmans and Norouzi, 2020).

Every convex mixture of Q-heads should satisfy the Bellman equation. Each batch draws one, w = u / Σu with u
uniform, uses it on both sides, and maximises after mixing. The policy is greedy on the heads' mean.

    L(Q) = E[(Σ_k w_k Q_k(s,a) - r - γ max_a' Σ_k w_k Qt_k(s',a'))² / 2]

By default the online network picks a' and errors are squared; the atari preset has the paper's max and Huber loss.
"""

import jax
from jax import Array

from offrl.algos import acting
from offrl.algos.discrete import ensemble_dqn, q_learning
from offrl.algos.discrete.ensemble_dqn import Config
from offrl.algos.discrete.q_learning import QFunction, State
from offrl.algos.interface import Metrics
from offrl.data import Batch

PRESETS = ensemble_dqn.PRESETS
choose_settings = q_learning.warn_if_narrow
sampling, init = ensemble_dqn.sampling, ensemble_dqn.init


def draw_mixture(key: Array, heads: int) -> Array:
    weights = 1 - jax.random.uniform(key, (heads,))  # never 0, so that the sum is not
    return weights / weights.sum()


def critic_loss(
    critic: QFunction, target: QFunction, batch: Batch, mixture: Array, config: Config
) -> tuple[Array, Array]:
    def mixed(heads: QFunction) -> QFunction:
        return lambda observations: heads(observations) @ mixture[:, None]

    return q_learning.td_loss(mixed(critic), mixed(target), batch, config)


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    mixture = draw_mixture(key, config.heads)
    return q_learning.descend(state, lambda critic: critic_loss(critic, state.target, batch, mixture, config), config)


acting_params, q_values = q_learning.acting_params, q_learning.mean_q_values
act, log_prob = acting.greedy_on(q_values)
