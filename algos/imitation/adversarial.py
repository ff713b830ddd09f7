"""What GAIL and AIRL share: a discriminator that learns before each round, and a generator that learns from it.

D = sigmoid(logit) is the chance that a step is the demonstrator's. With a gradient penalty on blends of the two sides:

    L(D) = -E_log[log D] - E_π[log(1 - D)] + w E[|∇ score|²]

A task that terminates goes on in an absorbing state (Kostrikov et al., 2019), so that length does not pay by itself.
No rows are added for it. Each side's share of time there follows from how often it terminates, and gives the best
logit for that state in closed form. Taking its reward off every step changes no policy's rank, and leaves a terminal
worth 0, as any learner expects.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos.config import NON_NEGATIVE, POSITIVE, scheduled, static, traced
from offrl.algos.continuous import sac
from offrl.algos.imitation import ppo
from offrl.algos.interface import Metrics
from offrl.algos.optim import LearningRate, TrainState
from offrl.data import Batch, Spec
from offrl.data.batch import Observations
from offrl.data.sampling import FRESH, LOG, Collection, Sampling, Source
from offrl.data.table import Table
from offrl.nets.discriminators import Discriminator, Score, Step
from offrl.nets.models import Torso

ROLLOUT = "rollout"
ROUND_UPDATES, PPO_EPOCHS, SAC_WARMUP_STEPS = 100, 10, 1000
# Added to both sides' shares, so that the absorbing state's logit is finite where one side never terminates.
SMOOTHING = 0.01


@struct.dataclass
class Config(sac.Config):
    generator: str = static("sac", "The policy's learner. SAC reuses old experience; PPO does not.", ("sac", "ppo"))
    absorbing: bool = static(True, "A terminal step leads to an absorbing state, which D scores too.")
    state_only: bool = static(False, "The learned reward sees no actions.")
    discriminator_sizes: tuple[int, ...] = static((64, 64), "The widths of the discriminator's hidden layers.")
    discriminator_updates: int = static(10, "D's updates before each round. 0 freezes it, as a control.", NON_NEGATIVE)
    discriminator_learning_rate: LearningRate = scheduled(1e-3, "The learning rate of the discriminator.")
    gradient_penalty: float = traced(0.3, "The weight w of the penalty that keeps the reward smooth.")
    envs: int = static(8, "The number of environments side by side.")
    experience_per_update: float | None = static(None, "The steps for each update: 1 in SAC, a batch's tenth in PPO.")
    demonstration_share: float = static(0.25, "The share of SAC's batches that comes from the log.", "[0, 1)")
    clip_ratio: float = traced(0.2, "PPO's ε, which is how far an action's probability may move in a round.", POSITIVE)
    advantage_decay: float = traced(0.95, "PPO's λ of generalised advantage estimation.", "[0, 1]")
    entropy_weight: float = traced(0.01, "PPO's weight of the causal entropy. SAC tunes its own, α.")
    reward_scaling: str = static("none", "There are no logged rewards to scale by.", ("none",))


class RewardParams(NamedTuple):
    """All that the learned reward needs. The last two are logits, of which the first is added to the network's."""

    network: nets.Network
    running: Array
    absorbing: Array

    def scores(self, observations: Observations, actions: Array) -> Array:
        """g(s, a), without the shaping."""
        module, params = self.network.module, self.network.params
        return nets.Network(module.reward, params["reward"])(observations, module.as_vectors(actions)) + self.running


class State(struct.PyTreeNode):
    generator: Any  # the State of sac or ppo
    discriminator: TrainState[nets.Network]
    offsets: tuple[Array, Array]  # the logits of `RewardParams`
    entropy: Array  # the generator's, which it keeps in the absorbing state
    metrics: Metrics  # of the discriminator's latest updates


type Reward = Callable[[RewardParams, Observations, Array, Any], Array]


def sampling(config: Config) -> Sampling:
    on_policy = config.generator == "ppo"
    experience = config.experience_per_update or (config.batch_size / PPO_EPOCHS if on_policy else 1)
    steps = math.ceil(experience * ROUND_UPDATES / config.envs)
    rows, share = steps * config.envs, config.demonstration_share
    sources: tuple[Source, ...] = Source(LOG, share), Source(FRESH, 1 - share)
    if on_policy:
        sources = Source(LOG, 0), Source(FRESH, 0, capacity=rows), Source(ROLLOUT, capacity=rows)
    collection = Collection(steps, config.envs, 0 if on_policy else math.ceil(SAC_WARMUP_STEPS / rows), compiled=True)
    return Sampling(sources=sources, needs_rewards=False, round_updates=ROUND_UPDATES, collection=collection)


def init(key: Array, spec: Spec, config: Config, shaped: bool) -> State:
    def score(state_only: bool) -> Score:
        return Score(Torso(config.discriminator_sizes, config.precision, config.encoder), spec.action_size, state_only)

    generator_key, discriminator_key = jax.random.split(key)
    generator = (ppo if config.generator == "ppo" else sac).init(generator_key, spec, config)
    observations, zero = nets.example_observations(spec), jnp.float32(0)
    example = Step(observations, jnp.zeros((1, spec.action_size)), observations, jnp.zeros(1))
    module = Discriminator(score(config.state_only), score(True) if shaped else None)
    discriminator = TrainState.create(nets.Network.create(module, discriminator_key, example), config.optimizer)
    metrics = {"discriminator_loss": jnp.log(jnp.float32(4)), "discriminator_accuracy": zero + 0.5}
    return State(generator, discriminator, (zero, zero), zero, metrics)


def as_steps(discriminator: nets.Network, batch: Batch, config: Config) -> Step:
    """What the discriminator reads."""
    actions = discriminator.module.as_vectors(batch.actions)
    return Step(batch.observations, actions, batch.next_observations, config.discount * (1 - batch.terminals))


def logistic_loss(expert_logits: Array, policy_logits: Array) -> tuple[Array, Metrics]:
    """-E_log[log D] - E_π[log(1 - D)]."""
    margins = jnp.stack([expert_logits, -policy_logits])
    loss = jax.nn.softplus(-margins).mean(1).sum()
    return loss, {"discriminator_loss": loss, "discriminator_accuracy": (jnp.sign(margins).mean() + 1) / 2}


def gradient_penalty(discriminator: nets.Network, expert: Step, policy: Step, key: Array) -> Array:
    """E[|∇ score|²] on random blends of the two sides."""
    weights = jax.random.uniform(key, policy.discounts.shape)
    blend = jax.tree.map(lambda first, second: (second.T + weights * (first - second).T).T, expert, policy)
    gradients = jax.grad(lambda step: discriminator(step).sum())(blend)
    return sum(jnp.square(gradient).sum() for gradient in jax.tree.leaves(gradients[:-1])) / jnp.float32(len(weights))


def absorbed_share(table: Table, discount: float) -> Array:
    """Of a side's time, where each terminal is followed by γ / (1 - γ) steps in the absorbing state."""
    ends = discount * table.terminals.mean(where=table.positions >= 0)
    return ends / (ends + 1 - discount + 1e-8)


def absorbing_logits(expert: Array, policy: Array) -> tuple[Array, Array]:
    """From the sides' absorbed shares: the log-odds of the demonstrator while the task runs, and after it."""
    return jnp.log((1 - expert + SMOOTHING) / (1 - policy + SMOOTHING)), jnp.log(
        (expert + SMOOTHING) / (policy + SMOOTHING)
    )


def train_discriminator(
    state: State, sources: Mapping[str, Table], key: Array, config: Config, loss: Callable[..., tuple[Array, Metrics]]
) -> State:
    """A round's steps down `loss(discriminator, actor, expert batch, policy batch, key, config)`.

    If that takes log π off the logits, it reports the mean as `log_policy`, and the absorbing state's logit follows.
    """
    if not config.discriminator_updates:
        return state
    tables, actor = (sources[LOG], sources[FRESH]), acting_params(state)

    def step(discriminator: TrainState[nets.Network], key: Array) -> tuple[TrainState[nets.Network], Metrics]:
        *keys, loss_key = jax.random.split(key, 3)
        sides = (table.read(table.draw(key, config.batch_size)) for table, key in zip(tables, keys, strict=True))
        gradients, metrics = jax.grad(loss, has_aux=True)(discriminator.params, actor, *sides, loss_key, config)
        return discriminator.step(gradients, config.discriminator_learning_rate), metrics

    keys = jax.random.split(key, config.discriminator_updates)
    discriminator, metrics = jax.lax.scan(step, state.discriminator, keys)
    metrics = jax.tree.map(jnp.mean, metrics)
    log_policy = metrics.pop("log_policy", 0.0)
    state = state.replace(discriminator=discriminator, metrics=metrics)
    if not config.absorbing:
        return state
    running, absorbing = absorbing_logits(*(absorbed_share(table, config.discount) for table in tables))
    return state.replace(offsets=(running, absorbing + log_policy))


def relabel(state: State, batch: Batch, entropy_weight: Array | float, config: Config, reward: Reward) -> Batch:
    """The batch with the learned rewards in place of the log's or the environment's."""
    rewards = reward(reward_params(state), batch.observations, batch.actions, config)
    rewards = config.reward_scale * rewards + config.reward_shift
    return batch._replace(rewards=rewards - config.absorbing * entropy_weight * state.entropy)


def relabel_rollout(
    state: State, sources: Mapping[str, Table], config: Config, reward: Reward
) -> tuple[State, dict[str, Batch]]:
    """PPO's rewards and advantages are fixed for a round. SAC has no rollout: it relabels each batch."""
    if config.generator == "sac":
        return state, {}
    fresh = sources[FRESH]
    rows = jnp.arange(fresh.capacity).reshape(-1, fresh.num_envs)
    rollout = fresh.read(rows)
    state = state.replace(entropy=-ppo.log_probs(acting_params(state), rollout).mean())
    rollout = relabel(state, rollout, config.entropy_weight, config, reward)
    return state, {ROLLOUT: ppo.assess(state.generator, rollout, fresh.neighbours(rows, 1)[1], config)}


def update_generator(state: State, batch: Batch, key: Array, config: Config, reward: Reward) -> tuple[State, Metrics]:
    if config.generator == "ppo":
        generator, metrics = ppo.update(state.generator, batch, config)
    else:
        batch = relabel(state, batch, jnp.exp(state.generator.log_alpha.params), config, reward)
        generator, metrics = sac.update(state.generator, batch, key, config)
    metrics |= state.metrics | {"learned_reward": batch.rewards.mean()}
    return state.replace(generator=generator, entropy=metrics["entropy"]), metrics


def acting_params(state: State) -> nets.Network:
    return state.generator.actor.params


def reward_params(state: State) -> RewardParams:
    return RewardParams(state.discriminator.params, *state.offsets)
