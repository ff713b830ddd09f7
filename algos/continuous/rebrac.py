"""Revisited BRAC (Tarasov, Kurenkov, Nikulin and Kolesnikov, 2023).

`td3` with LayerNorm in the critics, and the squared distance from the log charged to the actor and in the target:

    L(Q) = E[Σ_i (Q_i(s,a) - r - γ (min_i Qt_i(s',a') - β₂ |a' - a'_log|²))²]
    L(π) = E[β₁ |π(s) - a|²] - E[min_i Q_i(s,π(s))] / E|min_i Q_i(s,π(s))|

The squares are summed over the action's dimensions. The paper tunes β₁ and β₂ for each log: a robot's
preset has those of its medium log, and `antmaze` those of the U-maze. The presets also follow the authors' code in
where LayerNorm stands and when the actor moves.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import losses
from offrl.algos.config import static, traced
from offrl.algos.continuous import actor_critic, td3
from offrl.algos.interface import Metrics
from offrl.algos.optim import LearningRate
from offrl.data import Batch, Spec
from offrl.data.sampling import Sampling


@struct.dataclass
class Config(td3.Config):
    actor_penalty: float = traced(0.02, "The weight β₁ of the actor's distance from the log. Larger values clone it.")
    critic_penalty: float = traced(0.01, "The weight β₂ of that distance in the target, in scaled rewards.")
    late_layer_norm: bool = static(False, "The critics' LayerNorm follows each ReLU, where otherwise it precedes it.")
    actor_leads: bool = static(False, "The actor moves at the start of each period, and its target a period later.")

    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    critics: int = 2
    actor_learning_rate: LearningRate = 1e-3
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.005
    critic_layer_norm: bool = True


_PAPER = {
    "observation_scaling": "none",
    "reward_scaling": "none",
    "hidden_sizes": (256, 256, 256),
    "batch_size": 1024,
    "late_layer_norm": True,
    "actor_leads": True,
}
_SPARSE = {"batch_size": 256, "discount": 0.999, "actor_learning_rate": 3e-4, "critic_learning_rate": 5e-5}
PRESETS = {
    "halfcheetah": {**_PAPER, "actor_penalty": 0.001, "critic_penalty": 0.01},
    "hopper": {**_PAPER, "actor_penalty": 0.01, "critic_penalty": 0.01},
    "walker2d": {**_PAPER, "actor_penalty": 0.05, "critic_penalty": 0.1},
    "antmaze": {**_PAPER, **_SPARSE, "reward_scale": 100.0, "actor_penalty": 0.003, "critic_penalty": 0.002},
}


def sampling(config: Config) -> Sampling:
    return Sampling("sarsa")


State = td3.State


def init(key: Array, spec: Spec, config: Config) -> td3.State:
    return td3.init(key, spec, config, late_norm=config.late_layer_norm)


def actor_loss(actor: nets.Network, critics: nets.Network, batch: Batch, config: Config) -> Array:
    actions = actor(batch.observations).mode()
    distances = jnp.square(actions - batch.actions).sum(-1)
    return config.actor_penalty * distances.mean() - losses.relative_value(critics(batch.observations, actions).min(0))


def critic_loss(
    critics: nets.Network, state: td3.State, batch: Batch, key: Array, config: Config
) -> tuple[Array, Metrics]:
    assert batch.next_actions is not None
    actions = td3.next_actions(state, batch, key, config)
    distances = jnp.square(actions - batch.next_actions).sum(-1)
    next_values = state.target_critics(batch.next_observations, actions).min(0) - config.critic_penalty * distances
    return actor_critic.td_loss(critics(batch.observations, batch.actions), batch, next_values, config)


@jax.jit
def update(state: td3.State, batch: Batch, key: Array, config: Config) -> tuple[td3.State, Metrics]:
    return td3.step(
        state,
        lambda actor, critics: actor_loss(actor, critics, batch, config),
        lambda critics: critic_loss(critics, state, batch, key, config),
        config,
        config.actor_leads,
    )


acting_params, act, log_prob = td3.acting_params, td3.act, td3.log_prob
