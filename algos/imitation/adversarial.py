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
from offrl.algos.config import NON_NEGATIVE, POSITIVE, redefault, static, traced
from offrl.algos.continuous import sac
from offrl.algos.imitation import ppo
from offrl.algos.interface import Metrics
from offrl.algos.optim import Adam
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
class Config(sac.Config, ppo.Config):
    generator: str = static("sac", "'sac' reuses old experience, and 'ppo' is on-policy", ("sac", "ppo"))
    absorbing: bool = static(True, "a terminal leads to an absorbing state that D judges too")
    state_only: bool = static(False, "the reward sees no actions")
    discriminator_sizes: tuple[int, ...] = static((64, 64), "widths of its hidden layers")
    discriminator_updates: int = static(10, "before each round; 0 freezes D at one half, as a control", NON_NEGATIVE)
    discriminator_learning_rate: float = traced(1e-3, "Adam's step size for D", POSITIVE)
    gradient_penalty: float = traced(0.3, "w, which keeps the reward smooth between the two sides")
    envs: int = static(8, "environments side by side")
    experience_per_update: float | None = static(None, "steps; by default 1 for SAC, and a tenth of a batch for PPO")
    demonstration_share: float = static(0.25, "of each of SAC's batches", "[0, 1)")
    hidden_sizes: tuple[int, ...] = redefault(sac.Config, "hidden_sizes", (64, 64))
    actor_decay: bool = redefault(sac.Config, "actor_decay", True)
    reward_scaling: str = static("none", "there are no logged rewards to scale by", ("none",))


class Judge(NamedTuple):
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
    discriminator: Adam[nets.Network]
    offsets: tuple[Array, Array]  # a Judge's logits
    entropy: Array  # the generator's, which it keeps in the absorbing state
    metrics: Metrics  # of the discriminator's latest updates


type Reward = Callable[[Judge, Observations, Array, Any], Array]
type Baseline = Callable[[nets.Network, Batch], Array]  # of the actor; it is taken off the score to give the logit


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
    discriminator = Adam.create(nets.Network.create(module, discriminator_key, example))
    metrics = {"discriminator_loss": jnp.log(jnp.float32(4)), "discriminator_accuracy": zero + 0.5}
    return State(generator, discriminator, (zero, zero), zero, metrics)


def discriminator_loss(
    network: nets.Network, sides: tuple[Batch, Batch], baselines: tuple[Array, Array], key: Array, config: Config
) -> tuple[Array, Metrics]:
    """`sides` are the demonstrator's batch and the learner's."""
    discounts = [config.discount * (1 - side.terminals) for side in sides]
    shown, own = (
        Step(side.observations, network.module.as_vectors(side.actions), side.next_observations, discount)
        for side, discount in zip(sides, discounts, strict=True)
    )
    margins = jnp.stack([network(shown) - baselines[0], baselines[1] - network(own)])
    loss = jax.nn.softplus(-margins).mean(1).sum()

    weights = jax.random.uniform(key, own.discounts.shape)
    blend = jax.tree.map(lambda first, second: (second.T + weights * (first - second).T).T, shown, own)
    slopes = jax.grad(lambda step: network(step).sum())(blend)
    penalty = sum(jnp.square(slope).sum() for slope in jax.tree.leaves(slopes[:-1])) / len(weights)
    metrics = {"discriminator_loss": loss, "discriminator_accuracy": (jnp.sign(margins).mean() + 1) / 2}
    return loss + config.gradient_penalty * penalty, metrics


def absorbed_share(table: Table, discount: float) -> Array:
    """Of a side's time, where each terminal is followed by γ / (1 - γ) steps in the absorbing state."""
    ends = discount * table.terminals.mean(where=table.positions >= 0)
    return ends / (ends + 1 - discount + 1e-8)


def absorbing_logits(shown: Array, own: Array) -> tuple[Array, Array]:
    """From the sides' absorbed shares: the log-odds of the demonstrator while the task runs, and after it."""
    return jnp.log((1 - shown + SMOOTHING) / (1 - own + SMOOTHING)), jnp.log((shown + SMOOTHING) / (own + SMOOTHING))


def discriminate(state: State, sources: Mapping[str, Table], key: Array, config: Config, baseline: Baseline) -> State:
    tables, actor = (sources[LOG], sources[FRESH]), acting_params(state)

    def step(discriminator: Adam[nets.Network], key: Array) -> tuple[Adam[nets.Network], tuple[Metrics, Array]]:
        *keys, blend_key = jax.random.split(key, 3)
        shown, own = (table.read(table.draw(key, config.batch_size)) for table, key in zip(tables, keys, strict=True))
        baselines = baseline(actor, shown), baseline(actor, own)
        discriminator, metrics = discriminator.minimise(
            lambda network: discriminator_loss(network, (shown, own), baselines, blend_key, config),
            config.discriminator_learning_rate,
        )
        return discriminator, (metrics, baselines[1])

    discriminator, seen = jax.lax.scan(step, state.discriminator, jax.random.split(key, config.discriminator_updates))
    metrics, own_baseline = jax.tree.map(jnp.mean, seen)
    state = state.replace(discriminator=discriminator, metrics=metrics)
    if not config.absorbing:
        return state
    running, absorbing = absorbing_logits(*(absorbed_share(table, config.discount) for table in tables))
    return state.replace(offsets=(running, absorbing + own_baseline))


def paid(state: State, batch: Batch, entropy_weight: Array | float, config: Config, reward: Reward) -> Batch:
    """The batch with the learned rewards in place of whatever the log or the environment paid."""
    rewards = reward(reward_params(state), batch.observations, batch.actions, config)
    rewards = config.reward_scale * rewards + config.reward_shift
    return batch._replace(rewards=rewards - config.absorbing * entropy_weight * state.entropy)


def refresh(
    state: State, sources: Mapping[str, Table], key: Array, config: Config, reward: Reward, baseline: Baseline
) -> tuple[State, dict[str, Batch]]:
    if config.discriminator_updates:
        state = discriminate(state, sources, key, config, baseline)
    if config.generator == "sac":
        return state, {}
    fresh = sources[FRESH]
    rows = jnp.arange(fresh.capacity).reshape(-1, fresh.lanes)
    rollout = fresh.read(rows)
    state = state.replace(entropy=-ppo.log_probs(acting_params(state), rollout).mean())
    rollout = paid(state, rollout, config.entropy_weight, config, reward)
    return state, {ROLLOUT: ppo.assess(state.generator, rollout, fresh.neighbours(rows, 1)[1], config)}


def update(state: State, batch: Batch, key: Array, config: Config, reward: Reward) -> tuple[State, Metrics]:
    if config.generator == "ppo":
        generator, metrics = ppo.update(state.generator, batch, config)
    else:
        batch = paid(state, batch, jnp.exp(state.generator.log_alpha.params), config, reward)
        generator, metrics = sac.update(state.generator, batch, key, config)
    metrics |= state.metrics | {"learned_reward": batch.rewards.mean()}
    return state.replace(generator=generator, entropy=metrics["entropy"]), metrics


def acting_params(state: State) -> nets.Network:
    return state.generator.actor.params


def reward_params(state: State) -> Judge:
    return Judge(state.discriminator.params, *state.offsets)
