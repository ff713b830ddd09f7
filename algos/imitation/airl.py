"""Adversarial inverse reinforcement learning (Fu, Luo and Levine, 2018).

Like GAIL, but D is built around a reward g and a shaping potential h, with the policy's own density held constant:

    logit D(s, a, s') = g(s, a) + γ h(s') - h(s) - log π(a|s)

The policy trains on g with an entropy bonus. Unlike GAIL's, this reward does not fade as the policy comes to match
the log, so another learner can train on it. With `state_only` and deterministic dynamics it is the true one up to
a constant. `adversarial.py` has the gradient penalty and the absorbing state.
"""

from collections.abc import Mapping
from typing import Any

import jax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting
from offrl.algos.imitation import adversarial, ppo
from offrl.algos.imitation.adversarial import RewardParams
from offrl.algos.interface import Metrics
from offrl.algos.optim import LearningRate
from offrl.data import Batch, Spec
from offrl.data.batch import Observations
from offrl.data.table import Table

# In each dimension. A squashed policy's density is unbounded near the bounds, where demonstrators often act.
MAX_LOG_DENSITY = 5.0


@struct.dataclass
class Config(adversarial.Config):
    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (64, 64)
    discount: float = 0.99
    critics: int = 2
    actor_learning_rate: LearningRate = 1e-3
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.005
    actor_decay: bool = True
    generator: str = "ppo"


sampling = adversarial.sampling
State = adversarial.State


def init(key: Array, spec: Spec, config: Config) -> State:
    return adversarial.init(key, spec, config, shaped=True)


def log_densities(actor: nets.Network, batch: Batch) -> Array:
    limit = MAX_LOG_DENSITY * batch.actions[0].size
    return ppo.log_probs(actor, batch).clip(-limit, limit)


def discriminator_loss(
    discriminator: nets.Network, actor: nets.Network, expert: Batch, policy: Batch, key: Array, config: Config
) -> tuple[Array, Metrics]:
    steps = adversarial.as_steps(discriminator, expert, config), adversarial.as_steps(discriminator, policy, config)
    log_policy = log_densities(actor, policy)
    logits = discriminator(steps[0]) - log_densities(actor, expert), discriminator(steps[1]) - log_policy
    loss, metrics = adversarial.logistic_loss(*logits)
    loss += config.gradient_penalty * adversarial.gradient_penalty(discriminator, *steps, key)
    return loss, metrics | {"log_policy": log_policy.mean()}


def reward(params: RewardParams, observations: Observations, actions: Array, config: Config) -> Array:
    return params.scores(observations, actions) - params.absorbing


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
