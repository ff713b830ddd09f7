"""Model-predictive control around a cloned prior (Argenson and Dulac-Arnold, 2021).

Only the model and a clone b of the logged behaviour are fitted. Each action is the first of a plan that maximises

    Σ_t γ^t P(not ended before t) (r̂(s_t,a_t) - λ u(s_t,a_t)),    a_t = mode b(s_t) + reach · std b · x_t

over offsets x_t in [-1, 1]. So a narrow log keeps plans near it, and a random one leaves them free. For discrete
actions the offsets move b's logits. The elites take turns to predict a plan's steps. The search, by the cross-entropy
method or MPPI (Williams and others, 2017), starts from the last step's plan. Unlike the paper's, it has no value beyond
the horizon.
"""

from collections.abc import Callable, Mapping
from typing import Any

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from offrl import nets
from offrl.algos import behaviours, cem
from offrl.algos.config import NON_NEGATIVE, POSITIVE, ValueConfig, scheduled, static, traced
from offrl.algos.interface import Inputs, Metrics
from offrl.algos.model_based import mopo
from offrl.algos.model_based.model import Model, blank
from offrl.algos.optim import LearningRate, TrainState, decayed
from offrl.data import Batch, Spec
from offrl.data.errors import OffrlError
from offrl.data.table import Table


@struct.dataclass
class Config(mopo.PenaltyConfig, ValueConfig):
    planner: str = static("mppi", "The search for plans: the cross-entropy method, or MPPI.", ("cem", "mppi"))
    knots: int = static(5, "A plan is changed at this many evenly spaced steps, and linearly between them.")
    candidates: int = static(48, "The number of plans that are tried in each iteration of a search.", "[2, inf)")
    planning_members: int = static(1, "The elites that predict each step of a plan; 0 asks all members.", NON_NEGATIVE)
    search_rounds: int = static(1, "The number of iterations for each action.")
    search_deviation: float = traced(0.4, "The standard deviation of the changes to a plan's offsets.", POSITIVE)
    temperature: float = traced(0.1, "MPPI's temperature, in standard deviations of the scores.", POSITIVE)
    reach: float = traced(3.0, "How far a plan may go from the prior, in its standard deviations or in logits.")
    learning_rate: LearningRate = scheduled(1e-3, "The prior's first learning rate, which follows a cosine to zero.")

    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (64, 64)
    discount: float = 0.99
    horizon: int = 20
    penalty: float = 0.5
    clip_rewards: bool = True


class State(struct.PyTreeNode):
    step: Array
    prior: TrainState[nets.Network]
    model: Model

    @property
    def params(self) -> tuple[nets.Network, Model]:
        return self.prior.params, self.model


def init(key: Array, spec: Spec, config: Config) -> State:
    return State(jnp.int32(0), TrainState.create(nets.actor(key, spec, config), config.optimizer), blank(spec, config))


def refresh(
    state: State, sources: Mapping[str, Table], prepared: dict[str, Any], key: Array, config: Config
) -> tuple[State, dict[str, Batch]]:
    if (model := Model(**prepared["model"])).rule is not None:
        raise OffrlError("mpc saves its model in the policy, which holds no code; end episodes by Bounds, or learn it.")
    return state.replace(model=model), {}


@jax.jit
def update(state: State, batch: Batch, key: Array, config: Config) -> tuple[State, Metrics]:
    gradients, metrics = jax.grad(behaviours.loss, has_aux=True)(state.prior.params, batch, key)
    prior = state.prior.step(gradients, decayed(config.learning_rate, state.step, config.total_steps))
    return state.replace(step=state.step + 1, prior=prior), metrics


def steer(prior: distrax.Distribution, offsets: Array, reach: float) -> Array:
    if isinstance(prior, distrax.Categorical):
        return (prior.logits + reach * offsets).argmax(-1)
    return (prior.mode() + reach * prior.stddev() * offsets).clip(-1, 1)


def plan_values(params: tuple[nets.Network, Model], inputs: Inputs, plans: Array, config: Config) -> Array:
    """The penalised returns of plans of shape (rows, horizon, action size), one from each row of the inputs."""
    prior, model = params
    least = 2 if config.uncertainty == "disagreement" else 1
    in_turns = config.planning_members > 0 and len(model.elites) >= least

    def step(now: tuple[Any, ...], offsets: Array) -> tuple[tuple[Any, ...], Array]:
        time, observations, masks, weights = now
        asked = model.in_turn(time, max(config.planning_members, least)) if in_turns else model
        actions = steer(prior(observations, masks), offsets, config.reach)
        outcomes, _, uncertainties = asked.forecast(observations, actions, None, config.uncertainty)
        successors = mopo.confined(model, outcomes[:, 1:], config)
        endings, masks = model.flags(observations, actions, successors)
        rewards = mopo.penalised(model, outcomes[:, 0], uncertainties, config)
        return (time + 1, successors, masks, config.discount * (1 - endings) * weights), weights * rewards

    masks = inputs.action_masks
    masks = jnp.ones(plans[:, 0].shape, bool) if model.discrete and masks is None else masks
    return jax.lax.scan(step, (0, inputs.observations, masks, jnp.ones(len(plans))), plans.swapaxes(0, 1))[1].sum(0)


def mppi(score: Callable[[Array], Array], mean: Array, key: Array, config: Config) -> Array:
    """Like `cem.maximise`, but each round moves to the mean of its points, weighted by the softmax of their scores."""

    def one_round(mean: Array, noise: Array) -> tuple[Array, None]:
        points = (mean + config.search_deviation * noise.at[0].set(0)).clip(-1, 1)
        scores = score(points)
        weights = jax.nn.softmax(jax.nn.standardize(scores - scores[0], 0, epsilon=1e-12) / config.temperature, 0)
        return jnp.einsum("cb,cb...->b...", weights, points), None

    noise = jax.random.normal(key, (config.search_rounds, config.candidates, 1, *mean.shape[1:]))
    return jax.lax.scan(one_round, mean, noise)[0]


def init_carry(params: tuple[nets.Network, Model], batch_size: int, config: Config) -> Array:
    """The offsets that are planned for the steps to come."""
    model = params[1]
    return jnp.zeros((batch_size, config.horizon, len(model.input_mean) - len(model.alive_low)))


def act(
    params: tuple[nets.Network, Model], plan: Array, inputs: Inputs, key: Array, config: Config
) -> tuple[Array, Array]:
    knots = min(config.knots, config.horizon)
    places = np.linspace(0, knots - 1, config.horizon)
    spread = (1 - np.abs(places[:, None] - np.arange(knots))).clip(0)
    copies = jax.tree.map(lambda rows: jnp.concatenate([rows] * config.candidates), inputs)

    def changed(changes: Array) -> Array:
        return (plan + spread @ changes).clip(-1, 1)

    def score(changes: Array) -> Array:
        values = plan_values(params, copies, changed(changes).reshape(-1, *plan.shape[1:]), config)
        return values.reshape(config.candidates, -1)

    key, unchanged = key if inputs.sample else nets.fixed_key(), jnp.zeros_like(plan[:, :knots])
    if config.planner == "cem":
        sizes = config.search_rounds, config.candidates, max(2, config.candidates // 8)
        plan = changed(cem.maximise(score, unchanged, jnp.asarray(config.search_deviation), key, *sizes))
    else:
        plan = changed(mppi(score, unchanged, key, config))
    actions = steer(params[0](inputs.observations, inputs.action_masks), plan[:, 0], config.reach)
    return actions, jnp.roll(plan, -1, 1).at[:, -1].set(0)
