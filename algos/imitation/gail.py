"""Generative adversarial imitation learning (Ho and Ermon, 2016).

Matches the demonstrator's occupancy. D learns to tell the log's steps from the policy's, and the policy maximises

    E[Σ_t γ^t (-log(1 - D(s_t, a_t)) - λ log π(a_t|s_t))]

whose second part is the causal entropy. SAC tunes λ, as its α; PPO takes `entropy_weight`. The environment's own
reward is never read. `adversarial.py` has D's loss and the absorbing state.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting
from offrl.algos.config import static
from offrl.algos.imitation import adversarial
from offrl.algos.imitation.adversarial import Judge, State
from offrl.algos.interface import Metrics
from offrl.data import Batch, Spec
from offrl.data.batch import Observations
from offrl.data.table import Table


@struct.dataclass
class Config(adversarial.Config):
    reward_form: str = static("positive", "-log(1 - D), log D, or their sum", ("positive", "negative", "logit"))


PRESETS = {
    # With PPO in place of TRPO, and ReLU in place of tanh.
    "paper": {
        "generator": "ppo",
        "absorbing": False,
        "gradient_penalty": 0.0,
        "hidden_sizes": (100, 100),
        "discriminator_sizes": (100, 100),
        "discount": 0.995,
        "advantage_decay": 0.97,
        "entropy_weight": 0.0,
    }
}

sampling = adversarial.sampling


def init(key: Array, spec: Spec, config: Config) -> State:
    return adversarial.init(key, spec, config, shaped=False)


def pay(logits: Array, form: str) -> Array:
    return {"positive": jax.nn.softplus(logits), "negative": jax.nn.log_sigmoid(logits), "logit": logits}[form]


def reward(judge: Judge, observations: Observations, actions: Array, config: Config) -> Array:
    rewards = pay(judge.scores(observations, actions), config.reward_form)
    return rewards - pay(judge.absorbing, config.reward_form) if config.absorbing else rewards


def no_baseline(actor: nets.Network, batch: Batch) -> Array:
    return jnp.zeros_like(batch.terminals)


def refresh(
    state: State, sources: Mapping[str, Table], prepared: Any, key: Array, config: Config
) -> tuple[State, dict[str, Batch]]:
    return adversarial.refresh(state, sources, key, config, reward, no_baseline)


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    return adversarial.update(state, batch, key, config, reward)


acting_params, reward_params = adversarial.acting_params, adversarial.reward_params
act, log_prob = acting.act, acting.log_prob
