"""Adversarial inverse reinforcement learning (Fu, Luo and Levine, 2018).

Like GAIL, but D is built around a reward g and a shaping potential h, with the policy's own density held constant:

    logit D(s, a, s') = g(s, a) + γ h(s') - h(s) - log π(a|s)

The policy trains on g with an entropy bonus. Unlike GAIL's, this reward does not fade as the policy comes to match
the log, so another learner can train on it. With `state_only` and deterministic dynamics it is the true one up to
a constant. `adversarial.py` has D's loss and the absorbing state.
"""

from collections.abc import Mapping
from typing import Any

import jax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting
from offrl.algos.config import redefault
from offrl.algos.imitation import adversarial, ppo
from offrl.algos.imitation.adversarial import Judge, State
from offrl.algos.interface import Metrics
from offrl.data import Batch, Spec
from offrl.data.batch import Observations
from offrl.data.table import Table

# In each dimension. A squashed policy's density is unbounded near the bounds, where demonstrators often act.
MAX_LOG_DENSITY = 5.0


@struct.dataclass
class Config(adversarial.Config):
    generator: str = redefault(adversarial.Config, "generator", "ppo")


sampling = adversarial.sampling


def init(key: Array, spec: Spec, config: Config) -> State:
    return adversarial.init(key, spec, config, shaped=True)


def reward(judge: Judge, observations: Observations, actions: Array, config: Config) -> Array:
    return judge.scores(observations, actions) - judge.absorbing


def log_densities(actor: nets.Network, batch: Batch) -> Array:
    limit = MAX_LOG_DENSITY * batch.actions[0].size
    return ppo.log_probs(actor, batch).clip(-limit, limit)


def refresh(
    state: State, sources: Mapping[str, Table], prepared: Any, key: Array, config: Config
) -> tuple[State, dict[str, Batch]]:
    return adversarial.refresh(state, sources, key, config, reward, log_densities)


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    return adversarial.update(state, batch, key, config, reward)


acting_params, reward_params = adversarial.acting_params, adversarial.reward_params
act, log_prob = acting.act, acting.log_prob
