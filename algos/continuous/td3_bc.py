"""TD3+BC (Fujimoto and Gu, 2021).

TD3 whose actor is also pulled towards the logged actions. With a' the target actor's action under clipped noise:

    L(Q) = E[Σ_i (Q_i(s,a) - r - γ min_i Qt_i(s',a'))²]
    L(π) = -α E[Q_1(s,π(s))] / E|Q_1(s,π(s))| + E[(π(s) - a)²]

The actor and both targets move on every second step. Two defaults depart from the paper, and the presets undo
both: rewards are brought to a root mean square of 1, so that their units do not matter, and the learning rates
are JAX-CORL's 1e-3, which gets further in runs shorter than the paper's million steps.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, losses
from offrl.algos.config import POSITIVE, ValueConfig, static, traced
from offrl.algos.interface import Metrics
from offrl.algos.optim import Adam, polyak
from offrl.data import Batch, Spec


@struct.dataclass
class Config(ValueConfig):
    alpha: float = traced(2.5, "α: 0 clones the log, larger values follow Q")
    target_noise: float = traced(0.2, "deviation of the noise on a', where actions span [-1, 1]")
    target_noise_clip: float = traced(0.5, "bound on that noise")
    actor_learning_rate: float = traced(1e-3, "Adam's step size for π", POSITIVE)
    critic_learning_rate: float = traced(1e-3, "Adam's step size for Q", POSITIVE)
    target_rate: float = traced(0.005, "Polyak rate of the target networks", "(0, 1]")
    actor_period: int = static(2, "critic updates for each actor update")


_PAPER = {"reward_scaling": "none", "actor_learning_rate": 3e-4, "critic_learning_rate": 3e-4}
PRESETS = {"locomotion": _PAPER, "antmaze": {**_PAPER, "observation_scaling": "none", "reward_shift": -1.0}}


class State(struct.PyTreeNode):
    step: Array
    actor: Adam[nets.Network]
    critics: Adam[nets.Network]
    target_actor: nets.Network
    target_critics: nets.Network
    last_actor_loss: Array  # reported on the steps that skip the actor


def init(key: Array, spec: Spec, config: Config) -> State:
    actor_key, critic_key = jax.random.split(key)
    actor, critics = (
        nets.actor(actor_key, spec, config, nets.heads.Deterministic),
        nets.critics(critic_key, spec, config),
    )
    return State(jnp.int32(0), Adam.create(actor), Adam.create(critics), actor, critics, jnp.float32(0))


def critic_loss(critics: nets.Network, state: State, batch: Batch, key: Array, config: Config) -> tuple[Array, Array]:
    noise = config.target_noise * jax.random.normal(key, batch.actions.shape)
    noise = noise.clip(-config.target_noise_clip, config.target_noise_clip)
    next_actions = (state.target_actor(batch.next_observations).mode() + noise).clip(-1, 1)
    next_values = state.target_critics(batch.next_observations, next_actions).min(0)
    q_values = critics(batch.observations, batch.actions)
    targets = losses.td_target(batch.rewards, batch.terminals, next_values, config.discount)
    return losses.critic_loss(q_values, targets), q_values.mean()


def actor_loss(actor: nets.Network, critics: nets.Network, batch: Batch, config: Config) -> Array:
    actions = actor(batch.observations).mode()
    q_values = nets.first_member(critics)(batch.observations, actions)
    scale = jax.lax.stop_gradient(jnp.abs(q_values).mean()) + 1e-8
    return -config.alpha * q_values.mean() / scale + jnp.square(actions - batch.actions).mean()


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    def update_actor_and_targets(state: State) -> State:
        loss, gradients = jax.value_and_grad(actor_loss)(state.actor.params, state.critics.params, batch, config)
        actor = state.actor.step(gradients, config.actor_learning_rate)
        return state.replace(
            actor=actor,
            target_actor=polyak(actor.params, state.target_actor, config.target_rate),
            target_critics=polyak(state.critics.params, state.target_critics, config.target_rate),
            last_actor_loss=loss,
        )

    (q_loss, q_mean), gradients = jax.value_and_grad(critic_loss, has_aux=True)(
        state.critics.params, state, batch, key, config
    )
    state = state.replace(step=state.step + 1, critics=state.critics.step(gradients, config.critic_learning_rate))
    state = jax.lax.cond(state.step % config.actor_period == 0, update_actor_and_targets, lambda state: state, state)
    return state, {"actor_loss": state.last_actor_loss, "critic_loss": q_loss, "q_mean": q_mean}


acting_params, act = acting.acting_params, acting.act
