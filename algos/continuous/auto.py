"""Chooses its settings from the log, and clones it with a shift up the critics' gradient (after Fujimoto and Gu, 2021).

`td3` with LayerNorm critics and n-step targets. With g = ∇_a Σ_i Q_i(s,π(s)), the actor regresses on shifted actions:

    L(π) = E[(π(s) - a - δ g / rms(g))²]
    δ = max(min(σ / 2, shift), relative_shift σ, 2σ³),    σ = rms(π(s) - a)

Only g's direction counts, so the rewards' units do not. σ is how widely the log scatters around the policy: a narrow
log is cloned, and past σ = 0.44, where nearly every action was tried, the last term outgrows the cloning.
Every other row of a batch is drawn by `return_weight`, and the actor learns from those alone.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import auto
from offrl.algos.config import traced
from offrl.algos.continuous import td3
from offrl.algos.interface import Choice, Metrics
from offrl.algos.optim import LearningRate
from offrl.data import Batch, Dataset
from offrl.data.sampling import Sampling

ONLINE_SHIFT = 0.9  # the `relative_shift` of a run whose own steps far outnumber its log's


@struct.dataclass
class Config(td3.Config):
    shift: float = traced(0.03, "How far the policy departs from the log, where actions span [-1, 1].")
    relative_shift: float = traced(0.16, "It departs by at least this share of the log's scatter.", "[0, 1)")

    batch_size: int = 128
    hidden_sizes: tuple[int, ...] = (128, 128)
    discount: float = 0.99
    critics: int = 2
    actor_learning_rate: LearningRate = 4e-3
    critic_learning_rate: LearningRate = 4e-3
    target_rate: float = 0.025
    actor_decay: bool = True
    critic_decay: bool = True
    critic_layer_norm: bool = True
    reward_scale: float = 0.2
    actor_period: int = 1


PRESETS = {"finetune": auto.FINETUNE}


def choose_settings(data: Dataset) -> Choice:
    choice = auto.choose_settings(data, most_steps=8000, most_n_step=5)
    # A departure needs rows to show that it pays, and it compounds over the steps that follow it.
    choice.settings["shift"] = round(Config.shift * min(len(data) / 100_000, 1) ** 0.5, 3)
    choice.settings["relative_shift"] = round(0.9 / auto.horizon(data) ** 0.25, 2)
    return choice


def online_settings(config: Config, share: float) -> dict[str, float]:
    """The less of the experience is the log's, the less reason there is to keep to it, or to fear memorising it."""
    relative_shift = config.relative_shift + share**2 * max(ONLINE_SHIFT - config.relative_shift, 0)
    weight_decay = config.critic_weight_decay * (1 - share) ** 0.5
    return {"relative_shift": round(relative_shift, 2), "critic_weight_decay": round(weight_decay, 3)}


def sampling(config: Config) -> Sampling:
    return Sampling(weighted_every=2)


State, init = td3.State, td3.init


def rms(values: Array) -> Array:
    return jnp.sqrt(jnp.square(values).mean())


def shift_length(scatter: Array, config: Config) -> Array:
    usual = jnp.maximum(jnp.minimum(scatter / 2, config.shift), config.relative_shift * scatter)
    return jnp.maximum(usual, 2 * scatter**3)


def actor_loss(actor: nets.Network, critics: nets.Network, batch: Batch, config: Config) -> Array:
    actions = actor(batch.observations).mode()
    held = jax.lax.stop_gradient(actions)
    gradients = jax.grad(lambda actions: critics(batch.observations, actions).sum())(held)
    shifts = shift_length(rms(held - batch.actions), config) * gradients / (rms(gradients) + 1e-12)
    return jnp.square(actions - batch.actions - shifts).mean()


@jax.jit
def update(state: td3.State, batch: Batch, key: Array, config: Config) -> tuple[td3.State, Metrics]:
    weighted = jax.tree.map(lambda column: column[::2], batch)
    return td3.step(
        state,
        lambda actor, critics: actor_loss(actor, critics, weighted, config),
        lambda critics: td3.critic_loss(critics, state, batch, key, config),
        config,
    )


acting_params, act, log_prob = td3.acting_params, td3.act, td3.log_prob
