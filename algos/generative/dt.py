"""Decision Transformer (Chen, Lu, Rajeswaran, Lee, Grover, Laskin, Abbeel, Srinivas and Mordatch, 2021).

Clones the log with a causal transformer that is also told R_t, the undiscounted return still to come:

    L = E[|π(R_{t-K+1}, s_{t-K+1}, a_{t-K+1}, ..., R_t, s_t) - a_t|²]        or cross-entropy, for discrete actions

Acting starts from `target_return`, by default the log's best, and takes off each reward received: pass them as
`policy.act(observation, reward=r)`. Rewards keep the log's units, and the network divides by the largest return.
"""

from typing import NamedTuple

import distrax
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import losses
from offrl.algos.config import ANY, POSITIVE, NetworkConfig, scheduled, static, traced
from offrl.algos.interface import Inputs, Metrics, Prepared
from offrl.algos.optim import LearningRate, TrainState, decayed
from offrl.data import Batch, Spec
from offrl.data.errors import OffrlError
from offrl.data.sampling import Sampling
from offrl.data.table import Table
from offrl.nets.transformer import Context, DecisionTransformer


@struct.dataclass
class Config(NetworkConfig):
    target_return: float | None = static(None, "The return that is asked for; by default the log's best.", ANY)
    context: int = static(10, "The number K of steps that the transformer sees.", "[1, 1024]")
    width: int = static(64, "The width of each token.")
    heads: int = static(1, "The number of attention heads.")
    hidden_sizes: tuple[int, ...] = static((256, 256), "Each is a block, with a feed-forward layer of this width.")
    dropout: float = static(0.1, "The dropout rate on what each layer adds.", "[0, 1)")
    learning_rate: LearningRate = scheduled(1e-3, "The learning rate after the warm-up.")
    warmup_share: float = traced(0.05, "The learning rate rises over this share of `total_steps`.", "[0, 1]")
    decay: bool = static(True, "The learning rate follows a cosine to zero.")
    weight_decay: float = traced(1e-4, "The weight decay, decoupled as in AdamW.")
    max_gradient_norm: float = traced(0.25, "Larger gradients are scaled down to this norm.", POSITIVE)

    batch_size: int = 64


PAPER = {"context": 20, "width": 128, "hidden_sizes": (512, 512, 512), "learning_rate": 1e-4, "decay": False}
PRESETS = {
    task: {**PAPER, "warmup_share": 0.1, "target_return": target}
    for task, target in {"halfcheetah": 12000.0, "hopper": 3600.0, "walker2d": 5000.0}.items()
}


class Params(NamedTuple):
    actor: nets.Network
    start: Context  # of one episode that has not begun: all padding, with the log's best return to go


class State(struct.PyTreeNode):
    step: Array
    actor: TrainState[nets.Network]
    start: Context


def sampling(config: Config) -> Sampling:
    return Sampling("steps", length=1, before=config.context - 1)


def cautions(spec: Spec, config: Config) -> list[str]:
    (low, high), target = spec.return_range, config.target_return
    if target is None or low - 0.1 * (high - low) <= target <= high + 0.1 * (high - low):
        return []
    return [f"target_return is {target:.6g}, but the logged returns span {low:.6g} to {high:.6g}; aim within."]


def prepare(log: Table, key: Array, config: Config) -> Prepared:
    continues = log.neighbours(jnp.arange(log.capacity), 1)[1]
    return Prepared({"returns_to_go": losses.sums_to_go(log.rewards, continues), "timesteps": log.positions}, {})


def init(key: Array, spec: Spec, config: Config) -> State:
    if config.width % config.heads or not config.hidden_sizes:
        raise OffrlError("dt needs a width that its heads divide, and at least one entry in hidden_sizes.")
    module = DecisionTransformer(
        head=(nets.heads.Categorical if spec.discrete else nets.heads.Deterministic)(spec.action_size),
        action_count=spec.action_size if spec.discrete else None,
        horizon=spec.horizon,
        return_scale=max(map(abs, (*spec.return_range, *spec.reward_range))) or 1.0,
        **{
            name: getattr(config, name)
            for name in ("width", "heads", "hidden_sizes", "dropout", "precision", "encoder")
        },
    )
    step = Context(
        returns_to_go=jnp.full(1, spec.return_range[1], jnp.float32),
        observations=nets.example_observations(spec),
        actions=jnp.zeros(1, jnp.int32) if spec.discrete else jnp.zeros((1, spec.action_size)),
        timesteps=jnp.full(1, -1, jnp.int32),
        valid=jnp.zeros(1, bool),
    )
    start = jax.tree.map(lambda leaf: leaf[None], step)
    return State(jnp.int32(0), TrainState.create(nets.Network.create(module, key, start), config.optimizer), start)


def actor_loss(actor: nets.Network, windows: Batch, key: Array) -> Array:
    assert windows.extras is not None
    assert windows.valid is not None
    extras = windows.extras
    context = Context(
        extras["returns_to_go"], windows.observations, windows.actions, extras["timesteps"], windows.valid
    )
    policy = actor(context, windows.action_masks, key=key)
    if isinstance(policy, distrax.Categorical):
        return -policy.log_prob(windows.actions).mean(where=windows.valid)
    return jnp.square(policy.mode() - windows.actions).mean(-1).mean(where=windows.valid)


@jax.jit
def update(state: State, windows: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    loss, gradients = jax.value_and_grad(actor_loss)(state.actor.params, windows, key)
    gradients = optax.projections.projection_l2_ball(gradients, config.max_gradient_norm)
    rate = decayed(config.learning_rate, state.step, config.total_steps, config.decay)
    if not callable(rate):
        rate *= jnp.minimum((state.step + 1) / (config.warmup_share * config.total_steps), 1)
    actor = state.actor.step(gradients, rate, weight_decay=config.weight_decay)
    return State(state.step + 1, actor, state.start), {"actor_loss": loss}


def acting_params(state: State) -> Params:
    return Params(state.actor.params, state.start)


def init_carry(params: Params, batch_size: int, config: Config) -> Context:
    start = params.start
    if config.target_return is not None:
        start = start._replace(returns_to_go=jnp.full_like(start.returns_to_go, config.target_return))
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (batch_size, config.context, *leaf.shape[2:])), start)


def observe(actor: nets.Network, context: Context, inputs: Inputs) -> tuple[distrax.Distribution, Context]:
    """The policy after this observation, with a time axis of 1, and the context that ends with it."""
    last = jax.tree.map(lambda leaf: leaf[:, -1], context)
    rewards = 0 if inputs.last_rewards is None else inputs.last_rewards
    step = Context(
        last.returns_to_go - rewards, inputs.observations, last.actions, last.timesteps + 1, last.valid | True
    )
    context = jax.tree.map(lambda old, new: jnp.concatenate([old[:, 1:], new[:, None]], 1), context, step)
    return actor(context, None if inputs.action_masks is None else inputs.action_masks[:, None], True), context


def act(params: Params, context: Context, inputs: Inputs, key: Array, config: Config) -> tuple[Array, Context]:
    policy, context = observe(params.actor, context, inputs)
    actions = nets.choose(policy, key, inputs.sample)[:, -1]
    return actions, context._replace(actions=context.actions.at[:, -1].set(actions))


def log_prob(params: Params, context: Context, inputs: Inputs, actions: Array, config: Config) -> Array:
    return observe(params.actor, context, inputs)[0].log_prob(actions[:, None])[:, -1]
