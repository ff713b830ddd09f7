"""Twin delayed DDPG (Fujimoto, van Hoof and Meger, 2018).

With a' the target actor's action under clipped noise:

    L(Q) = E[Σ_i (Q_i(s,a) - r - γ min_i Qt_i(s',a'))²]
    L(π) = -E[Q_1(s,π(s))]

The actor and both targets move on every second step. Given an environment and no log, it gathers its own experience.
On a log nothing keeps it near the logged actions; `td3_bc` and `rebrac` add that to its `step`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting
from offrl.algos.config import POSITIVE, static, traced
from offrl.algos.continuous import actor_critic
from offrl.algos.continuous.actor_critic import Loss
from offrl.algos.interface import Inputs, Metrics
from offrl.algos.optim import LearningRate, polyak
from offrl.data import Batch, Spec
from offrl.data.sampling import Sampling

type ActorLoss = Callable[[nets.Network, nets.Network], Array]  # of the actor, under these critics


@struct.dataclass
class Config(actor_critic.Config):
    target_noise: float = traced(0.2, "The standard deviation of the noise on a', where actions span [-1, 1].")
    target_noise_clip: float = traced(0.5, "The bound on that noise.")
    exploration_noise: float = traced(0.1, "The standard deviation of the noise when the policy samples.", POSITIVE)
    actor_period: int = static(2, "The number of critic updates for each actor update.")

    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    critics: int = 2
    actor_learning_rate: LearningRate = 1e-3
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.005


PRESETS = {"locomotion": actor_critic.PAPER}


class State(actor_critic.State):
    target_actor: nets.Network
    last_actor_loss: Array  # reported on the steps that skip the actor


def sampling(config: Config) -> Sampling:
    return Sampling(online=True)


def init(key: Array, spec: Spec, config: Config, **critic_options: Any) -> State:
    actor_key, critic_key = jax.random.split(key)
    actor = nets.actor(actor_key, spec, config, nets.heads.Deterministic)
    critics = actor_critic.make_critics(critic_key, spec, config, **critic_options)
    return State.create(actor, critics, config.optimizer, target_actor=actor, last_actor_loss=jnp.float32(0))


def actor_loss(actor: nets.Network, critics: nets.Network, batch: Batch) -> Array:
    return -nets.first_member(critics)(batch.observations, actor(batch.observations).mode()).mean()


def next_actions(state: State, batch: Batch, key: Array, config: Config) -> Array:
    noise = config.target_noise * jax.random.normal(key, batch.actions.shape)
    noise = noise.clip(-config.target_noise_clip, config.target_noise_clip)
    return (state.target_actor(batch.next_observations).mode() + noise).clip(-1, 1)


def critic_loss(critics: nets.Network, state: State, batch: Batch, key: Array, config: Config) -> tuple[Array, Metrics]:
    next_values = state.target_critics(batch.next_observations, next_actions(state, batch, key, config)).min(0)
    return actor_critic.td_loss(critics(batch.observations, batch.actions), batch, next_values, config)


def step(
    state: State, actor_loss: ActorLoss, critic_loss: Loss, config: Config, leads: bool = False
) -> tuple[State, Metrics]:
    """A step on the critics and, once in `actor_period`, on the actor under the new critics and on the targets.

    An actor that `leads` moves at the start of each period, and its target moves towards where it was before.
    """

    def move_actor_and_targets(state: State) -> State:
        loss, gradients = jax.value_and_grad(actor_loss)(state.actor.params, state.critics.params)
        actor = state.actor.step(gradients, actor_critic.actor_rate(state.step, config))
        return state.replace(
            actor=actor,
            target_actor=polyak((state.actor if leads else actor).params, state.target_actor, config.target_rate),
            target_critics=polyak(state.critics.params, state.target_critics, config.target_rate),
            last_actor_loss=loss,
        )

    gradients, metrics = jax.grad(critic_loss, has_aux=True)(state.critics.params)
    critics = actor_critic.step_critic(state.critics, gradients, state.step, config)
    state = state.replace(step=state.step + 1, critics=critics)
    due = (state.step - 1 if leads else state.step) % config.actor_period == 0
    state = jax.lax.cond(due, move_actor_and_targets, lambda state: state, state)
    return state, {"actor_loss": state.last_actor_loss, **metrics}


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    return step(
        state,
        lambda actor, critics: actor_loss(actor, critics, batch),
        lambda critics: critic_loss(critics, state, batch, key, config),
        config,
    )


def best_action(actor: nets.Network, inputs: Inputs, config: Config) -> Array:
    return actor(inputs.observations).mode()


acting_params = acting.acting_params
act, log_prob = acting.noisy_around(best_action)
