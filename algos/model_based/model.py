"""A fitted model of the environment: what its members predict, how uncertain they are, and where episodes end.

All is pure, and in the learner's units. The statistics that standardise the networks' inputs and outputs are kept
beside them, so a change of units rewrites those and leaves the networks alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from offrl.algos.config import ModelConfig
from offrl.data import Spec
from offrl.data.errors import OffrlError
from offrl.nets.dynamics import Classifier, GaussianModel
from offrl.nets.network import Network

# Members times rows that are evaluated at once. It bounds the memory of a step, whatever the ensemble's size.
CHUNK = 2**14


def largest_deviation(means: Array, deviations: Array) -> Array:
    """max_i ‖σ_i‖, for predictions of shape (members, ..., outputs)."""
    return jnp.linalg.norm(deviations, axis=-1).max(0)


def disagreement(means: Array, deviations: Array) -> Array:
    """‖std_i μ_i‖. It leaves out the noise that the members agree on."""
    return jnp.linalg.norm(means.std(0), axis=-1)


UNCERTAINTIES = {"deviation": largest_deviation, "disagreement": disagreement}


class Forecast(NamedTuple):
    """Of outcomes: each is the reward, followed by the next observation."""

    means: Array
    deviations: Array
    uncertainties: Array


class Step(NamedTuple):
    rewards: Array
    next_observations: Array
    terminals: Array
    next_action_masks: Array | None
    uncertainties: Array


class Affine(NamedTuple):
    """A change of units."""

    gain: Any
    shift: Any

    def __call__(self, values: Any) -> Any:
        return values * self.gain + self.shift


class Model(NamedTuple):
    members: Any  # stacked parameters of a `GaussianModel`
    elites: Array  # the members that generate steps
    errors: Array  # each member's held-out squared error, as a share of the targets' variance
    input_mean: Array  # of the observation and the action
    input_scale: Array
    target_mean: Array  # of the reward and the observation's change
    target_scale: Array
    low: Array  # of the logged outcomes
    high: Array
    classifier: Any  # its flags: the step terminates, then each discrete action is forbidden after it
    learned: Array  # the flags that are taken from the classifier; the others are never set
    alive_low: Array  # an episode also ends in any observation that is not strictly between these
    alive_high: Array
    rule: Callable[[Array], Array] | None = None  # or for which this is True

    @property
    def discrete(self) -> bool:
        return len(self.learned) > 1

    def inputs(self, observations: Array, actions: Array) -> Array:
        actions = jax.nn.one_hot(actions, len(self.learned) - 1) if self.discrete else actions
        return (jnp.concatenate([observations, actions], -1) - self.input_mean) / self.input_scale

    def predict(self, observations: Array, actions: Array) -> tuple[Array, Array]:
        """Every member's means and standard deviations of the outcomes: (members, ..., 1 + observation size)."""
        inputs, module = self.inputs(observations, actions), GaussianModel.fitting(self.members)
        means, log_variances = jax.vmap(lambda params: Network(module, params)(inputs))(self.members)
        unchanged = jnp.concatenate([jnp.zeros_like(observations[..., :1]), observations], -1)
        return unchanged + self.target_mean + self.target_scale * means, self.target_scale * jnp.exp(log_variances / 2)

    def forecast(
        self, observations: Array, actions: Array, members: Array | None = None, uncertainty: str = "deviation"
    ) -> Forecast:
        """For each row, its member's prediction or else the elites' mean. One pass also gives the uncertainty."""

        def one_row(row: tuple[Array, Array, Array | None]) -> Forecast:
            means, deviations = self.predict(*row[:2])
            chosen = self.elites if row[2] is None else row[2][None]
            measured = UNCERTAINTIES[uncertainty](means, deviations)
            return Forecast(means[chosen].mean(0), deviations[chosen].mean(0), measured)

        rows = min(len(observations), max(CHUNK // len(self.errors), 256))
        return jax.lax.map(one_row, (observations, actions, members), batch_size=rows)

    def classifier_inputs(self, observations: Array, actions: Array, next_observations: Array) -> Array:
        size = observations.shape[-1]
        successors = (next_observations - self.input_mean[:size]) / self.input_scale[:size]
        return jnp.concatenate([self.inputs(observations, actions), successors], -1)

    def flags(self, observations: Array, actions: Array, next_observations: Array) -> tuple[Array, Array | None]:
        """The chance that each step terminates, and the discrete actions that are allowed after it."""
        classifier, shape = Network(Classifier(len(self.learned)), self.classifier), observations.shape[:-1]
        probabilities = self.learned * jax.lax.cond(
            self.learned.any(),
            lambda: jax.nn.sigmoid(classifier(self.classifier_inputs(observations, actions, next_observations))),
            lambda: jnp.zeros((*shape, len(self.learned))),
        )
        ended = ((next_observations <= self.alive_low) | (next_observations >= self.alive_high)).any(-1)
        if self.rule is not None:
            ended |= self.rule(next_observations)
        allowed = probabilities[..., 1:] < 0.5
        masks = allowed | ~allowed.any(-1, keepdims=True)
        return jnp.where(ended, 1, probabilities[..., 0]), masks if self.discrete else None

    def in_turn(self, turn: Array, count: int) -> Model:
        """The ensemble of only so many elites. Successive turns go round them all."""
        places = jnp.arange(min(count, len(self.elites)))
        chosen = self.elites[(turn * len(places) + places) % len(self.elites)]
        members, errors = jax.tree.map(lambda stacked: stacked[chosen], (self.members, self.errors))
        return self._replace(members=members, elites=places, errors=errors)

    def draw_members(self, key: Array, count: int) -> Array:
        return jax.random.choice(key, self.elites, (count,))

    def step(
        self,
        observations: Array,
        actions: Array,
        key: Array,
        members: Array | None = None,
        uncertainty: str = "deviation",
    ) -> Step:
        """Draws a step for each row: from its member, or else from a random elite."""
        member_key, noise_key, end_key = jax.random.split(key, 3)
        members = self.draw_members(member_key, len(observations)) if members is None else members
        means, deviations, uncertainties = self.forecast(observations, actions, members, uncertainty)
        outcomes = means + deviations * jax.random.normal(noise_key, means.shape)
        probabilities, masks = self.flags(observations, actions, outcomes[:, 1:])
        return Step(outcomes[:, 0], outcomes[:, 1:], jax.random.bernoulli(end_key, probabilities), masks, uncertainties)

    def in_units(self, observations: Affine, actions: Affine, rewards: Affine) -> Model:
        """The same model for a learner whose values are these functions of this one's."""
        inputs = Affine(*map(jnp.append, observations, actions, strict=True))
        outcomes = Affine(*map(jnp.append, rewards, observations, strict=True))
        return self._replace(
            input_mean=inputs(self.input_mean),
            input_scale=inputs.gain * self.input_scale,
            target_mean=(outcomes.gain * self.target_mean).at[0].add(rewards.shift),
            target_scale=outcomes.gain * self.target_scale,
            low=outcomes(self.low),
            high=outcomes(self.high),
            alive_low=observations(self.alive_low),
            alive_high=observations(self.alive_high),
        )


def blank(spec: Spec, config: ModelConfig) -> Model:
    """Zeros in the shape of a fitted model, for a state that is to hold one."""
    if not isinstance(spec.observation_shape, tuple):
        raise OffrlError("A dynamics model predicts vectors of numbers, not images; use a model-free method.")
    size, count = spec.observation_shape[0], config.model_members
    inputs, outcomes = jnp.zeros(size + spec.action_size), jnp.zeros(1 + size)
    learned, unbounded = jnp.zeros(1 + spec.discrete * spec.action_size, bool), jnp.full(size, jnp.inf, jnp.float32)

    def zeros(module: Any, width: int, *copies: int) -> Any:
        shapes = jax.eval_shape(lambda: Network.create(module, jax.random.key(0), jnp.zeros(width)).params)
        return jax.tree.map(lambda leaf: jnp.zeros((*copies, *leaf.shape)), shapes)

    return Model(
        zeros(GaussianModel(config.model_hidden_sizes, 1 + size), len(inputs), count),
        jnp.zeros(elite_count(config), jnp.int32),
        jnp.zeros(count),
        *(inputs, inputs + 1, outcomes, outcomes, outcomes, outcomes),
        *(zeros(Classifier(len(learned)), len(inputs) + size), learned),
        *(-unbounded, unbounded),
    )


def elite_count(config: ModelConfig) -> int:
    return max(1, round(config.model_elite_share * config.model_members))
