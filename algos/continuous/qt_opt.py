"""QT-Opt (Kalashnikov and others, 2018).

Q-learning with no actor. The cross-entropy method finds a* = argmax_a Qt_1(s',a), inside the compiled update:

    L(Q) = E[Σ_i (Q_i(s,a) - r - γ min_i Qt_i(s',a*))²]

and maximises the critics' minimum to act. Nothing keeps it near the logged actions, so it needs a broad log or
fine-tuning. Twin critics stand in for the paper's two lagged copies of one. The paper's Q is a sigmoid, trained by
cross-entropy, which suits only returns in [0, 1]: that is the grasping preset.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import acting, cem, losses
from offrl.algos.config import POSITIVE, static, traced
from offrl.algos.continuous import actor_critic
from offrl.algos.interface import Inputs, Metrics
from offrl.algos.optim import LearningRate, TrainState, polyak
from offrl.data import Batch, Spec
from offrl.data.batch import Observations


@struct.dataclass
class Config(actor_critic.CriticConfig):
    rounds: int = static(2, "The number of iterations of the cross-entropy method.")
    samples: int = static(64, "The number of actions tried in each iteration, when acting.", "[2, inf)")
    backup_samples: int = static(12, "The number tried in the backup. They take most of the time.", "[2, inf)")
    elite_share: float = static(0.1, "This share of the samples, and at least two, fit the next Gaussian.", "(0, 1]")
    sigmoid: bool = static(False, "Q is a probability, trained by cross-entropy.")
    exploration_noise: float = traced(0.1, "The standard deviation of the noise when the policy samples.", POSITIVE)

    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    critics: int = 2
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.005


PRESETS = {"grasping": {"sigmoid": True, "reward_scaling": "none", "discount": 0.9, "backup_samples": 64}}


class State(struct.PyTreeNode):
    critics: TrainState[nets.Network]
    target_critics: nets.Network
    origin: Array  # the middle of the action space, where each search starts


def init(key: Array, spec: Spec, config: Config) -> State:
    critics = actor_critic.make_critics(key, spec, config)
    return State(TrainState.create(critics, config.optimizer), critics, jnp.zeros(spec.action_size))


def search(
    critic: Callable[..., Array], observations: Observations, origin: Array, key: Array, samples: int, config: Config
) -> Array:
    start = jnp.broadcast_to(origin, (len(jax.tree.leaves(observations)[0]), len(origin)))
    elites = max(2, round(config.elite_share * samples))
    return cem.maximise(lambda a: critic(observations, a), start, jnp.ones(()), key, config.rounds, samples, elites)


def critic_loss(critics: nets.Network, state: State, batch: Batch, key: Array, config: Config) -> tuple[Array, Metrics]:
    first = nets.first_member(state.target_critics)
    best = search(first, batch.next_observations, state.origin, key, config.backup_samples, config)
    next_values = state.target_critics(batch.next_observations, best).min(0)
    outputs = critics(batch.observations, batch.actions)
    if not config.sigmoid:
        return actor_critic.td_loss(outputs, batch, next_values, config)
    targets = losses.td_target(batch.rewards, batch.terminals, jax.nn.sigmoid(next_values), config.discount)
    loss = optax.sigmoid_binary_cross_entropy(outputs, targets.clip(0, 1)).sum(0).mean()
    return loss, {"critic_loss": loss, **actor_critic.q_metrics(jax.nn.sigmoid(outputs))}


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    gradients, metrics = jax.grad(critic_loss, has_aux=True)(state.critics.params, state, batch, key, config)
    critics = state.critics.step(gradients, config.critic_learning_rate, weight_decay=config.critic_weight_decay)
    return State(critics, polyak(critics.params, state.target_critics, config.target_rate), state.origin), metrics


def acting_params(state: State) -> tuple[nets.Network, Array]:
    return state.critics.params, state.origin


def best_action(params: tuple[nets.Network, Array], inputs: Inputs, config: Config) -> Array:
    critics, origin = params
    return search(
        lambda *pair: critics(*pair).min(0), inputs.observations, origin, nets.fixed_key(), config.samples, config
    )


act, log_prob = acting.noisy_around(best_action)
