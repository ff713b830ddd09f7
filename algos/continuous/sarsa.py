"""One-step RL (Brandfonbrener, Whitney, Ranganath and Bruna, 2021).

Evaluates the logged behaviour by SARSA, from the logged next action, and improves on it once:

    L(Q) = E[Σ_i (Q_i(s,a) - r - γ mean_i Qt_i(s',a'_log))²]
    L(V) = E[A² / 2],        A = min_i Qt_i(s,a) - V(s)
    L(π) = -E[min(exp(βA), 100) log π(a|s)]

No value depends on π, so training all three at once ends where the paper's two stages do. Errors cannot feed on
themselves, but parts of different episodes are not stitched together as `iql` does.
"""

import jax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting
from offrl.algos.config import redefault
from offrl.algos.continuous import actor_critic, extraction, iql
from offrl.algos.continuous.iql import State
from offrl.algos.interface import Metrics
from offrl.algos.optim import Adam
from offrl.data import Batch, Spec
from offrl.data.sampling import Sampling

MEAN = 0.5  # the expectile


@struct.dataclass
class Config(extraction.Config, actor_critic.Config):
    actor_decay: bool = redefault(actor_critic.Config, "actor_decay", True)


def sampling(config: Config) -> Sampling:
    return Sampling("sarsa")


def init(key: Array, spec: Spec, config: Config) -> State:
    actor_key, critic_key, value_key = jax.random.split(key, 3)
    actor, critics = extraction.make_actor(actor_key, spec, config), actor_critic.make_critics(critic_key, spec, config)
    return State.create(actor, critics, value=Adam.create(nets.value(value_key, spec, config)))


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    def extract(actor: nets.Network, advantages: Array) -> tuple[Array, Metrics]:
        return extraction.actor_loss(actor, batch, advantages, key, config)

    next_values = state.target_critics(batch.next_observations, batch.next_actions).mean(0)
    return iql.step(state, batch, next_values, MEAN, extract, config)


acting_params, act, log_prob = acting.acting_params, acting.act, acting.log_prob
