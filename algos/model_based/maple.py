"""Offline model-based adaptable policy learning (Chen and others, 2021).

One policy learns to tell which of the ensemble's models it is in, and to act for that one. A GRU sums up the past,

    h_t = GRU(h_{t-1}, s_t, a_{t-1}),    z_t = tanh(W h_t),    a_t ~ π(·|s_t, z_t)

and the critics share a second one. Both learn through `sac`'s losses on segments, whose padding is masked. Each
rollout draws one elite and keeps it, starts from a logged step with the hidden states that its episode led to, and
is rewarded r̂ - λ min(u, cap). The authors' own code draws a new model at every step and never trains the actor's GRU;
this follows their paper.

Their code stores hidden states for the whole log. Here each round computes them afresh for a sample of episodes,
and stores those of its starts with the segments.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import losses
from offrl.algos.config import NON_NEGATIVE, static
from offrl.algos.continuous import sac
from offrl.algos.interface import Inputs, Metrics
from offrl.algos.model_based import mopo
from offrl.algos.model_based.model import Model
from offrl.algos.model_based.mopo import IMAGINED
from offrl.algos.optim import LearningRate, TrainState
from offrl.data import Batch, Spec
from offrl.data.sampling import LOG, Sampling, Source, sample
from offrl.data.table import Table
from offrl.nets.layers import output_layer
from offrl.nets.recurrent import GRU

REPLAYED = "replayed"
# A longer logged episode is read in parts, each from an empty memory.
LONGEST_PAST = 1000


@struct.dataclass
class Config(mopo.Config):
    memory_size: int = static(64, "The width of each GRU's hidden state.")
    context_size: int = static(16, "The width of z. At 0 the policy and the critics have no memory.", NON_NEGATIVE)
    start_episodes: int = static(32, "The number of logged episodes that each round's rollouts start from.")
    batch_size: int = static(32, "The number of segments, each of `horizon` steps, in an update.")

    hidden_sizes: tuple[int, ...] = (256, 256)
    discount: float = 0.99
    critics: int = 2
    actor_learning_rate: LearningRate = 1e-3
    critic_learning_rate: LearningRate = 1e-3
    target_rate: float = 0.005
    critic_layer_norm: bool = True
    entropy_per_dimension: float = -0.5
    horizon: int = 10
    penalty_cap: float = 20.0
    clip_rewards: bool = True
    rollouts: int = 1000


PAPER = {**mopo.PAPER, **mopo.LOOSE, "memory_size": 128, "start_episodes": 250, "batch_size": 256}
PRESETS = {"maple": PAPER, "maple_200": {**PAPER, "model_members": 200, "horizon": 20}}


class Context(nn.Module):
    """The hidden states after one step or each of a window, and their contexts followed by the observations."""

    memory_size: int
    size: int

    @nn.compact
    def __call__(self, hidden: Array, observations: Array, previous_actions: Array) -> tuple[Array, Array]:
        hidden = GRU(self.memory_size, name="gru")(hidden, jnp.concatenate([observations, previous_actions], -1))
        contexts = jnp.tanh(output_layer(self.size)(hidden)) if self.size else hidden[..., :0]
        return hidden, jnp.concatenate([contexts, observations], -1)


class Adaptive(struct.PyTreeNode):
    """An actor or the critics, as `head`, on the features of a `Context`."""

    context: nets.Network
    head: nets.Network
    spec: Spec = struct.field(pytree_node=False)

    def as_input(self, actions: Array) -> Array:
        return jax.nn.one_hot(actions, self.spec.action_size) if self.spec.discrete else actions


class Memory(NamedTuple):
    """A GRU's state before a step. An episode starts from zeros."""

    hidden: Array
    previous_actions: Array


class State(sac.State):
    actor: TrainState[Any]  # these three hold an `Adaptive`
    critics: TrainState[Any]
    target_critics: Any


def sampling(config: Config) -> Sampling:
    """A row of either buffer is a whole segment, so that it holds its hidden states once."""
    buffers = (
        Source(REPLAYED, config.real_share, config.kept_rounds * _real_segments(config)),
        Source(IMAGINED, 1 - config.real_share, config.kept_rounds * config.rollouts),
    )
    return Sampling("steps", sources=(Source(LOG, 0), *buffers), round_updates=config.round_updates)


def _real_segments(config: Config) -> int:
    """In a round: so many that each is drawn about as often as an imagined one."""
    return max(math.ceil(config.real_share * config.rollouts), min(config.start_episodes, config.rollouts))


def init(key: Array, spec: Spec, config: Config) -> State:
    observations = nets.example_observations(spec)
    features = dataclasses.replace(spec, observation_shape=(config.context_size + observations.shape[-1],))
    inputs = jnp.zeros((1, config.memory_size)), observations, jnp.zeros((1, spec.action_size))
    head_key, *keys = jax.random.split(key, 3)
    heads, module = sac.init(head_key, features, config), Context(config.memory_size, config.context_size)
    actor: Any = Adaptive(nets.Network.create(module, keys[0], *inputs), heads.actor.params, spec)
    critics: Any = Adaptive(nets.Network.create(module, keys[1], *inputs), heads.critics.params, spec)
    return State.create(actor, critics, config.optimizer, log_alpha=heads.log_alpha)


def _delayed(values: Array) -> Array:
    return jnp.concatenate([jnp.zeros_like(values[:, :1]), values[:, :-1]], 1)


def along(network: Adaptive, episodes: Batch) -> tuple[Array, Array]:
    """The hidden state after each step of episodes of shape (batch, time), and [z, s]."""
    previous = _delayed(network.as_input(episodes.actions))
    empty = jnp.zeros((len(previous), network.context.module.memory_size))
    return network.context(empty, episodes.observations, previous)  # type: ignore[no-any-return]


def remembered(state: State, episodes: Batch) -> dict[str, Array]:
    """Both GRUs' states and the previous action, before each step."""
    return {
        "actor_hidden": _delayed(along(state.actor.params, episodes)[0]),
        "critic_hidden": _delayed(along(state.critics.params, episodes)[0]),
        "previous_actions": _delayed(state.actor.params.as_input(episodes.actions)),
    }


def logged_segments(state: State, sources: Mapping[str, Table], key: Array, config: Config) -> Batch:
    """One for each rollout, from a uniformly drawn step on. Its `extras` are what is `remembered` before that step."""
    episode_key, start_key = jax.random.split(key)
    length, real = min(state.actor.params.spec.horizon, LONGEST_PAST), mopo.real_sources(sources)

    def from_the_start(table: Table) -> Table:
        rows = table.candidates
        return table.replace(candidates=table.neighbours(rows, -(table.positions[rows] % length))[0])

    tables = {source.name: from_the_start(sources[source.name]) for source in real}
    episodes = sample(tables, Sampling(length=length, sources=real), config.start_episodes, episode_key)
    assert episodes.valid is not None
    chosen = jnp.arange(config.rollouts) % config.start_episodes
    lengths = episodes.valid.sum(-1)[chosen]
    starts = jax.random.randint(start_key, chosen.shape, 0, lengths)
    times = starts[:, None] + jnp.arange(config.horizon)
    segments = jax.tree.map(lambda column: column[chosen[:, None], jnp.minimum(times, length - 1)], episodes)
    extras = {name: column[chosen, starts] for name, column in remembered(state, episodes).items()}
    return segments._replace(valid=times < lengths[:, None], extras=extras)  # type: ignore[no-any-return]


def exploring(actor: Adaptive, config: Config) -> mopo.Behave:
    return lambda memory, observations, masks, key: act(
        actor, memory, Inputs(observations, None, masks, True), key, config
    )


def refresh(
    state: State, sources: Mapping[str, Table], prepared: dict[str, Any], key: Array, config: Config
) -> tuple[State, dict[str, Batch]]:
    def as_rows(segments: Batch, count: int) -> Any:
        assert segments.valid is not None
        rows = segments._replace(valid=None, extras={**stored, "valid": segments.valid})
        return jax.tree.map(lambda column: column[None, :count], rows)

    start_key, member_key, rollout_key = jax.random.split(key, 3)
    model, logged = Model(**prepared["model"]), logged_segments(state, sources, start_key, config)
    stored, members = logged.extras or {}, model.draw_members(member_key, config.rollouts)
    memory, starts = Memory(stored["actor_hidden"], stored["previous_actions"]), logged._replace(extras=None).at(0)
    imagined = mopo.roll_out(model, starts, exploring(state.actor.params, config), memory, rollout_key, config, members)
    imagined = jax.tree.map(lambda column: column.swapaxes(0, 1), imagined)
    return state, {REPLAYED: as_rows(logged, _real_segments(config)), IMAGINED: as_rows(imagined, config.rollouts)}


def features_of(network: Adaptive, stored: str, batch: Batch) -> Array:
    """[z, s] of a segment's steps and of the observation after its last, from the `stored` hidden state."""
    assert batch.extras is not None
    observations = jnp.concatenate([batch.observations[:, :1], batch.next_observations], 1)
    previous = jnp.concatenate([batch.extras["previous_actions"][:, None], network.as_input(batch.actions)], 1)
    return network.context(batch.extras[stored], observations, previous)[1]  # type: ignore[no-any-return]


def valid_mean(values: Array, batch: Batch) -> Array:
    """Over the last two axes, which are the batch's."""
    assert batch.extras is not None
    valid = batch.extras["valid"]
    return jnp.where(valid, values, 0).sum((-2, -1)) / jnp.maximum(valid.sum(), 1)


def actor_loss(actor: Any, state: State, batch: Batch, key: Array, config: Config) -> tuple[Array, Metrics]:
    critics = state.critics.params
    policy = actor.head(features_of(actor, "actor_hidden", batch)[:, :-1], batch.action_masks)
    features = features_of(critics, "critic_hidden", batch)[:, :-1]
    q_values, entropies = sac.values_and_entropies(policy, sac.minimum(critics.head), features, key)
    loss = -valid_mean(q_values + jnp.exp(state.log_alpha.params) * entropies, batch)
    return loss, {"actor_loss": loss, **sac.entropy_metrics(policy, valid_mean(entropies, batch), config)}


def critic_loss(critics: Any, state: State, batch: Batch, key: Array, config: Config) -> tuple[Array, Metrics]:
    """The targets read the critics' own context: there is no target GRU."""
    actor, features = state.actor.params, features_of(critics, "critic_hidden", batch)
    policy = actor.head(features_of(actor, "actor_hidden", batch)[:, 1:], batch.next_action_masks)
    next_features = jax.lax.stop_gradient(features[:, 1:])
    values, entropies = sac.values_and_entropies(policy, sac.minimum(state.target_critics.head), next_features, key)
    values += jnp.exp(state.log_alpha.params) * entropies
    targets = losses.td_target(batch.rewards, batch.terminals, values, config.discount)
    if config.clip_rewards:
        (low, high), lifetime = actor.spec.reward_range, mopo.lifetime(config.discount)
        targets = targets.clip((min(low, 0) - config.penalty * config.penalty_cap) * lifetime, max(high, 0) * lifetime)
    q_values = critics.head(features[:, :-1], batch.actions)
    loss = valid_mean(jnp.square(q_values - targets), batch).sum()
    return loss, {"critic_loss": loss, "q_mean": valid_mean(q_values, batch).mean()}


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    actor_key, critic_key = jax.random.split(key)
    return sac.step(
        state,
        lambda actor: actor_loss(actor, state, batch, actor_key, config),
        lambda critics: critic_loss(critics, state, batch, critic_key, config),
        config,
    )


def init_carry(actor: Adaptive, batch_size: int, config: Config) -> Memory:
    return Memory(jnp.zeros((batch_size, config.memory_size)), jnp.zeros((batch_size, actor.spec.action_size)))


def act(actor: Adaptive, memory: Memory, inputs: Inputs, key: Array, config: Config) -> tuple[Array, Memory]:
    hidden, features = actor.context(memory.hidden, inputs.observations, memory.previous_actions)
    actions = nets.choose(actor.head(features, inputs.action_masks), key, inputs.sample)
    return actions, Memory(hidden, actor.as_input(actions))


def log_prob(actor: Adaptive, memory: Memory, inputs: Inputs, actions: Array, config: Config) -> Array:
    features = actor.context(memory.hidden, inputs.observations, memory.previous_actions)[1]
    return nets.acting_log_prob(actor.head(features, inputs.action_masks), actions)


acting_params = sac.acting_params
