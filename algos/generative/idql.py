"""Implicit diffusion Q-learning (Hansen-Estruch, Kostrikov, Janner, Kuba and Levine, 2023).

`iql`'s critics, beside a diffusion model that clones the log with no weights:

    L(π) = E[|ε - ε_θ(a_t,s,t)|²]

All improvement happens in acting, which takes the best of `candidates` draws under Q. Unlike one Gaussian, the
clone never averages two behaviours into a third. The denoiser is a plain MLP, where the paper's is residual.
"""

import functools

import jax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting
from offrl.algos.config import static, traced
from offrl.algos.continuous import actor_critic, iql
from offrl.algos.interface import Metrics
from offrl.algos.optim import LearningRate, TrainState
from offrl.data import Batch, Spec


@struct.dataclass
class Config(actor_critic.Config):
    expectile: float = traced(0.7, "The expectile τ. At 0.5, V is the behaviour's value; near 1, its best.", "(0, 1)")
    value_layer_norm: bool = static(False, "Puts LayerNorm in V's hidden layers.")
    sampler_steps: int = static(10, "The number of denoising steps in a draw.")
    candidates: int = static(32, "The policy acts with the best of this many draws under Q; 1 turns that off.")

    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    critics: int = 2
    actor_learning_rate: LearningRate = 1e-3
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.005
    actor_decay: bool = True


_PAPER = {**actor_critic.PAPER, "sampler_steps": 5, "candidates": 64}
PRESETS = {
    "locomotion": {**_PAPER, "reward_scaling": "return_range"},
    "antmaze": {**_PAPER, "expectile": 0.9, "reward_shift": -1.0},
    "finetune": iql.PRESETS["finetune"],
}


State = iql.State


def init(key: Array, spec: Spec, config: Config) -> State:
    actor_key, critic_key, value_key = jax.random.split(key, 3)
    head = functools.partial(nets.generative.DiffusionHead, steps=config.sampler_steps)
    value = nets.value(value_key, spec, config, layer_norm=config.value_layer_norm)
    return State.create(
        nets.generative_actor(actor_key, spec, config, head),
        actor_critic.make_critics(critic_key, spec, config),
        config.optimizer,
        value=TrainState.create(value, config.optimizer),
    )


def actor_loss(actor: nets.Network, batch: Batch, key: Array) -> tuple[Array, Metrics]:
    loss = actor(batch.observations).loss(batch.actions, key).mean()
    return loss, {"behaviour_loss": loss}


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    q_values = state.target_critics(batch.observations, batch.actions).min(0)
    value_gradients, value_metrics = jax.grad(iql.value_loss, has_aux=True)(
        state.value.params, q_values, batch, config.expectile
    )
    critic_gradients, critic_metrics = jax.grad(iql.critic_loss, has_aux=True)(
        state.critics.params, state.value.params, batch, config.discount
    )
    actor_gradients, actor_metrics = jax.grad(actor_loss, has_aux=True)(state.actor.params, batch, key)
    value = actor_critic.step_critic(state.value, value_gradients, state.step, config)
    state = actor_critic.apply_gradients(state, actor_gradients, critic_gradients, config)
    return state.replace(value=value), value_metrics | actor_metrics | critic_metrics


acting_params, act = acting.actor_and_critics, acting.best_candidate
