"""Generative adversarial imitation learning (Ho and Ermon, 2016).

Matches the demonstrator's occupancy. D learns to tell the log's steps from the policy's, and the policy maximises

    E[Σ_t γ^t (-log(1 - D(s_t, a_t)) - λ log π(a_t|s_t))]

whose second part is the causal entropy. SAC tunes λ, as its α; PPO takes `entropy_weight`. The environment's own
reward is never read. `adversarial.py` has the gradient penalty and the absorbing state.
"""

from collections.abc import Mapping
from typing import Any

import jax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting
from offrl.algos.config import static
from offrl.algos.imitation import adversarial
from offrl.algos.imitation.adversarial import RewardParams
from offrl.algos.interface import Metrics
from offrl.algos.optim import LearningRate
from offrl.data import Batch, Spec
from offrl.data.batch import Observations
from offrl.data.table import Table


@struct.dataclass
class Config(adversarial.Config):
    reward_form: str = static(
        "positive", "The reward: -log(1-D), log D or their sum.", ("positive", "negative", "logit")
    )

    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (64, 64)
    discount: float = 0.99
    critics: int = 2
    actor_learning_rate: LearningRate = 1e-3
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.005
    actor_decay: bool = True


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
State = adversarial.State


def init(key: Array, spec: Spec, config: Config) -> State:
    return adversarial.init(key, spec, config, shaped=False)


def discriminator_loss(
    discriminator: nets.Network, actor: nets.Network, expert: Batch, policy: Batch, key: Array, config: Config
) -> tuple[Array, Metrics]:
    steps = adversarial.as_steps(discriminator, expert, config), adversarial.as_steps(discriminator, policy, config)
    loss, metrics = adversarial.logistic_loss(discriminator(steps[0]), discriminator(steps[1]))
    return loss + config.gradient_penalty * adversarial.gradient_penalty(discriminator, *steps, key), metrics


def from_logits(logits: Array, form: str) -> Array:
    return {"positive": jax.nn.softplus(logits), "negative": jax.nn.log_sigmoid(logits), "logit": logits}[form]


def reward(params: RewardParams, observations: Observations, actions: Array, config: Config) -> Array:
    rewards = from_logits(params.scores(observations, actions), config.reward_form)
    return rewards - from_logits(params.absorbing, config.reward_form) if config.absorbing else rewards


def refresh(
    state: State, sources: Mapping[str, Table], prepared: Any, key: Array, config: Config
) -> tuple[State, dict[str, Batch]]:
    state = adversarial.train_discriminator(state, sources, key, config, discriminator_loss)
    return adversarial.relabel_rollout(state, sources, config, reward)


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    return adversarial.update_generator(state, batch, key, config, reward)


acting_params, reward_params = adversarial.acting_params, adversarial.reward_params
act, log_prob = acting.act, acting.log_prob
