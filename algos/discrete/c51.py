"""Categorical DQN (Bellemare, Dabney and Munos, 2017).

Learns the return's probabilities p on fixed atoms z. With a* greedy on their mean, and Φ the projection of the
moved atoms r + γz back onto z:

    L(p) = -E[Σ_i Φ(pt(s',a*))_i log p_i(s,a)]

By default the atoms span the values that the logged rewards allow, so that their units do not matter.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, losses
from offrl.algos.config import ANY, static
from offrl.algos.discrete import q_learning
from offrl.algos.discrete.q_learning import QFunction, of_actions
from offrl.algos.interface import Inputs, Metrics
from offrl.algos.optim import LearningRate
from offrl.data import Batch, Spec
from offrl.data.errors import OffrlError

# Where episodes terminate, the atoms leave room for returns this many times the largest logged one.
HEADROOM = 5


@struct.dataclass
class Config(q_learning.BackupConfig):
    atoms: int = static(51, "The number of points in the return's distribution.", "[2, inf)")
    support: tuple[float, ...] = static((0.0, 0.0), "The end atoms, in scaled rewards; (0, 0) derives them.", ANY)

    batch_size: int = 32
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    learning_rate: LearningRate = 3e-4
    target_period: int = 200


PRESETS = {
    "atari": {**q_learning.ATARI, "learning_rate": 2.5e-4, "support": (-10.0, 10.0)},
    "minatar": q_learning.MINATAR,
}
choose_settings = q_learning.warn_if_narrow
sampling = q_learning.sampling


class State(q_learning.State):
    support: Array


def make_support(spec: Spec, config: Config) -> Array:
    if any(config.support):
        if len(config.support) != 2 or config.support[0] >= config.support[1]:
            raise OffrlError(f"The setting support must be (lowest, highest), not {config.support}.")
        return jnp.linspace(config.support[0], config.support[1], config.atoms)
    steps = jnp.where(config.discount < 1, 1 / (1 - jnp.asarray(config.discount)), HEADROOM * spec.horizon)
    ends = steps * jnp.array([min(spec.reward_range[0], 0), max(spec.reward_range[1], 0)])
    if spec.episodic:
        largest = HEADROOM * max(map(abs, (*spec.return_range, *spec.reward_range)))
        ends = ends.clip(-largest, largest)
    low, high = jnp.where(ends[1] > ends[0], ends, jnp.array([-1, 1]))
    return jnp.linspace(low, high, config.atoms)


def init(key: Array, spec: Spec, config: Config) -> State:
    critic = nets.action_values(key, spec, config, config.atoms)
    return State.create(critic, config.optimizer, support=make_support(spec, config))


def mean_of(logits: QFunction, support: Array) -> QFunction:
    return lambda observations: jax.nn.softmax(logits(observations)) @ support[:, None]


def critic_loss(
    critic: QFunction, target: QFunction, batch: Batch, support: Array, config: Config
) -> tuple[Array, Array]:
    batch, weights = q_learning.fold(batch, config)
    rewards, weights, next_actions = q_learning.backup(
        mean_of(critic, support), mean_of(target, support), batch, weights, config
    )
    next_probabilities = jax.nn.softmax(of_actions(target(batch.next_observations), next_actions))
    targets = losses.project_onto(support, rewards + weights * support, next_probabilities)
    log_probabilities = jax.nn.log_softmax(of_actions(critic(batch.observations), batch.actions))
    return -(targets * log_probabilities).sum(-1).mean(), jnp.exp(log_probabilities) @ support


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    (loss, q_values), gradients = jax.value_and_grad(critic_loss, has_aux=True)(
        state.critic.params, state.target, batch, state.support, config
    )
    return q_learning.apply_gradients(state, gradients, config), q_learning.metrics(loss, q_values)


def acting_params(state: State) -> tuple[nets.Network, Array]:
    return state.critic.params, state.support


def q_values(params: tuple[nets.Network, Array], carry: Any, inputs: Inputs, config: Config) -> Array:
    return mean_of(*params)(inputs.observations)[..., 0]


act, log_prob = acting.greedy_on(q_values)
