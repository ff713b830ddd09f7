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
from offrl.algos import acting, behaviours
from offrl.algos.config import static
from offrl.algos.continuous import actor_critic, iql
from offrl.algos.continuous.iql import State
from offrl.algos.interface import Metrics
from offrl.algos.optim import Adam
from offrl.data import Batch, Spec


@struct.dataclass
class Config(iql.ExpectileConfig):
    sampler_steps: int = static(10, "of denoising")
    candidates: int = static(32, "the policy acts with the best of this many draws; 1 turns that off")


_PAPER = {**actor_critic.PAPER, "sampler_steps": 5, "candidates": 64}
PRESETS = {
    "locomotion": {**_PAPER, "reward_scaling": "return_range"},
    "antmaze": {**_PAPER, "expectile": 0.9, "reward_shift": -1.0},
    "finetune": iql.PRESETS["finetune"],
}


def init(key: Array, spec: Spec, config: Config) -> State:
    actor_key, critic_key, value_key = jax.random.split(key, 3)
    head = functools.partial(nets.generative.DiffusionHead, steps=config.sampler_steps)
    return State.create(
        nets.generative_actor(actor_key, spec, config, head),
        actor_critic.make_critics(critic_key, spec, config),
        value=Adam.create(nets.value(value_key, spec, config, layer_norm=config.value_layer_norm)),
    )


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    next_values = state.value.params(batch.next_observations)
    return iql.step(
        state, batch, next_values, config.expectile, lambda actor, _: behaviours.loss(actor, batch, key), config
    )


acting_params, act = acting.actor_and_critics, acting.best_candidate
