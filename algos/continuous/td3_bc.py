"""TD3+BC (Fujimoto and Gu, 2021).

`td3` whose actor is also pulled towards the logged actions:

    L(π) = -α E[Q_1(s,π(s))] / E|Q_1(s,π(s))| + E[(π(s) - a)²]

Unless it is given, α is raised on a log of nearly random actions, where there is little to clone.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import losses
from offrl.algos.config import traced
from offrl.algos.continuous import actor_critic, td3
from offrl.algos.interface import Choice, Metrics
from offrl.algos.optim import LearningRate
from offrl.data import Batch, Dataset, coverage

RANDOM_ALPHA = 200.0
# Uniform actions have a standard deviation of 0.58.
RANDOM_SCATTER, RANDOM_SHARE = 0.5, 0.9


@struct.dataclass
class Config(td3.Config):
    alpha: float = traced(2.5, "The weight α of Q in the actor's loss. At 0 the policy clones the log.")

    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    critics: int = 2
    actor_learning_rate: LearningRate = 1e-3
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.005


PRESETS = {
    "locomotion": {**actor_critic.PAPER, "observation_scaling": "standard", "alpha": 2.5},
    "antmaze": {**actor_critic.PAPER, "reward_shift": -1.0, "alpha": 2.5},
}


def choose_settings(data: Dataset) -> Choice:
    given_state, overall = coverage.action_scatter(data)
    if given_state < max(RANDOM_SCATTER, RANDOM_SHARE * overall):
        return Choice({})
    return Choice({"alpha": RANDOM_ALPHA}, f"alpha={RANDOM_ALPHA:g}, since the log's actions are close to random")


State, init = td3.State, td3.init


def actor_loss(actor: nets.Network, critics: nets.Network, batch: Batch, config: Config) -> Array:
    actions = actor(batch.observations).mode()
    q_values = nets.first_member(critics)(batch.observations, actions)
    return jnp.square(actions - batch.actions).mean() - config.alpha * losses.relative_value(q_values)


@jax.jit
def update(state: td3.State, batch: Batch, key: Array, config: Config) -> tuple[td3.State, Metrics]:
    return td3.step(
        state,
        lambda actor, critics: actor_loss(actor, critics, batch, config),
        lambda critics: td3.critic_loss(critics, state, batch, key, config),
        config,
    )


acting_params, act, log_prob = td3.acting_params, td3.act, td3.log_prob
