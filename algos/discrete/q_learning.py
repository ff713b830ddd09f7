"""What the DQN family shares: its settings, its state, its backup and its optimiser step.

A Q-function here maps observations to shape (batch, actions, heads), and each head is backed up on its own.
With gap(s,a) = max Qt(s,·) - Qt(s,a) and y the usual target, the operators of Bellemare et al. (2016) are

    consistent:  y, but where s' equals s the backup repeats the action a
    advantage:   y - α gap(s,a)
    persistent:  y - α min(gap(s,a), gap(s',a))
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import losses
from offrl.algos.config import POSITIVE, ValueConfig, scheduled, static, traced
from offrl.algos.interface import Choice, Inputs, Metrics
from offrl.algos.optim import LearningRate, Optimizer, TrainState, decayed
from offrl.data import Dataset, coverage
from offrl.data.batch import Batch, Observations
from offrl.data.sampling import Sampling

type QFunction = Callable[[Observations], Array]
OPERATORS = ("bellman", "consistent", "advantage", "persistent")
LEAST_CAUTION = 0.01
MIN_EXTRAPOLATION, NARROW_SHARE = 0.25, 0.05

# Agarwal, Schuurmans and Norouzi (2020), for logs whose rewards are already clipped.
ATARI = {
    "encoder": "nature",
    "frame_stack": 4,
    "hidden_sizes": (512,),
    "learning_rate": 5e-5,
    "decay": False,
    "adam_epsilon": 3.125e-4,
    "target_period": 2000,
    "double_q": False,
    "reward_scaling": "none",
}
MINATAR = {"encoder": "minatar", "hidden_sizes": (128,), "reward_scaling": "none"}


@struct.dataclass
class TDConfig(ValueConfig):
    learning_rate: LearningRate = scheduled(3e-4, "The learning rate of the Q-network.")
    decay: bool = static(True, "The learning rate follows a cosine to zero, so that the last checkpoint is settled.")
    adam_epsilon: float = traced(1e-8, "Adam's ε, which damps its steps where gradients are small.", POSITIVE)
    target_period: int = traced(200, "The number of updates between copies to the target network.", POSITIVE)


@struct.dataclass
class BackupConfig(TDConfig):
    double_q: bool = static(True, "The online network picks the next action, and the target network values it.")
    operator: str = static("bellman", "The backup. All but bellman widen the best action's lead.", OPERATORS)
    gap_weight: float = traced(0.9, "The weight α in the advantage and persistent operators.", "[0, 1)")


@struct.dataclass
class QConfig(BackupConfig):
    huber: bool = static(False, "Errors beyond 1 count linearly, which biases the values of noisy tasks.")


class State(struct.PyTreeNode):
    step: Array
    critic: TrainState[nets.Network]
    target: nets.Network

    @classmethod
    def create(cls, critic: nets.Network, optimizer: Optimizer, **more: Any) -> Self:
        return cls(jnp.int32(0), TrainState.create(critic, optimizer), critic, **more)


class Backup(NamedTuple):
    """A target is `rewards + weights * value(next_observations, next_actions)`. Each has shape (batch, heads)."""

    rewards: Array
    weights: Array
    next_actions: Array


def sampling(config: TDConfig, unit: str = "transitions") -> Sampling:
    return Sampling(unit, length=config.n_step if config.n_step > 1 else None)


def choose_caution(data: Dataset, name: str, most: float) -> Choice:
    """Keeping to the usual actions passes over better ones, so it is done only as far as backups extrapolate."""
    value = float(f"{most * max(coverage.extrapolation(data), LEAST_CAUTION):.1g}")
    reason = f"{name}={value}, since the log's episodes are short or its states recur"
    return Choice({name: value}, reason if value < most else "")


def warn_if_narrow(data: Dataset) -> Choice:
    """The `choose_settings` of a method that nothing keeps close to the log."""
    if coverage.extrapolation(data) < MIN_EXTRAPOLATION or (share := coverage.seldom_tried(data)) < NARROW_SHARE:
        return Choice({})
    return Choice(
        {},
        warning=f"In {share:.0%} of its steps the log seldom tries some action, so it is too narrow for a method that "
        "trusts every value: the policy may do far worse than the log. auto and cql keep to what the log supports.",
    )


def fold(batch: Batch, config: TDConfig) -> tuple[Batch, Array]:
    """Windows as n-step transitions, and the weight of the value that follows each."""
    if batch.valid is None:
        return batch, config.discount * (1 - batch.terminals)
    rewards, weights, last = losses.n_step_return(batch.rewards, batch.terminals, batch.valid, config.discount)
    start, end = batch.at(0), batch.at(last)
    folded = end._replace(observations=start.observations, actions=start.actions, action_masks=start.action_masks)
    return folded._replace(rewards=rewards, valid=None, extras=start.extras), weights


def allowed(values: Array, masks: Array | None) -> Array:
    return nets.mask_logits(values, None if masks is None else masks[..., None])


def of_actions(values: Array, actions: Array) -> Array:
    """Picks from (batch, actions, heads) one action for each row, or one for each row and head."""
    actions = actions.reshape(*values.shape[:-2], 1, -1)
    return jnp.where(actions == jnp.arange(values.shape[-2])[:, None], values, 0).sum(-2)


def backup(online: QFunction, target: QFunction, batch: Batch, weights: Array, config: BackupConfig) -> Backup:
    def gaps(observations: Observations, masks: Array | None) -> Array:
        values = allowed(target(observations), masks)
        return values.max(-2) - of_actions(values, batch.actions)

    chooser = online if config.double_q else target
    next_actions = allowed(chooser(batch.next_observations), batch.next_action_masks).argmax(-2)
    rewards, weights = batch.rewards[:, None], weights[:, None]
    if config.operator == "consistent":
        next_actions = jnp.where(_unchanged(batch)[:, None], batch.actions[:, None], next_actions)
    elif config.operator == "advantage":
        rewards -= config.gap_weight * gaps(batch.observations, batch.action_masks)
    elif config.operator == "persistent":
        later = jnp.where(weights > 0, gaps(batch.next_observations, batch.next_action_masks), 0)
        rewards -= config.gap_weight * jnp.minimum(gaps(batch.observations, batch.action_masks), later)
    return jax.lax.stop_gradient(Backup(rewards, weights, next_actions))


def _unchanged(batch: Batch) -> Array:
    pairs = zip(jax.tree.leaves(batch.observations), jax.tree.leaves(batch.next_observations), strict=True)
    return jnp.stack([(now == later).reshape(len(now), -1).all(-1) for now, later in pairs]).all(0)


def learning_rate(step: Array, config: TDConfig) -> LearningRate:
    return decayed(config.learning_rate, step, config.total_steps, config.decay)


def apply_gradients[S: State](state: S, gradients: nets.Network, config: TDConfig) -> S:
    """An optimiser step on the critic, and the periodic copy to the target."""
    critic = state.critic.step(gradients, learning_rate(state.step, config), config.adam_epsilon)
    due = (state.step + 1) % config.target_period == 0
    target = jax.tree.map(lambda new, old: jnp.where(due, new, old), critic.params, state.target)
    return state.replace(step=state.step + 1, critic=critic, target=target)


def metrics(loss: Array, q_values: Array) -> Metrics:
    return {"critic_loss": loss, "q_mean": q_values.mean()}


def acting_params(state: State) -> nets.Network:
    return state.critic.params


def mean_q_values(critic: nets.Network, carry: Any, inputs: Inputs, config: Any) -> Array:
    return critic(inputs.observations).mean(-1)
