"""Fits a `Model` to a log (Chua, Calandra, McAllister and Levine, 2018).

Each member maximises the likelihood of (r, s' - s) on its own bootstrap sample, in standardised units:

    L = E[(μ(s,a) - y)² / σ²(s,a) + log σ²(s,a)] + 0.01 (ceiling - floor of log σ²)

It keeps the parameters with the least held-out squared error, and the best members are the elites.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from offrl.algos.interface import Prepared
from offrl.algos.model_based import endings
from offrl.algos.model_based.descent import CHECKED_ROWS, ModelConfig, Rows, descend
from offrl.algos.model_based.model import Model
from offrl.data import Batch, Spec, scalers
from offrl.data.codec import Codec
from offrl.data.errors import OffrlError
from offrl.data.table import Table
from offrl.nets.dynamics import Classifier, GaussianModel
from offrl.nets.network import Network

MIN_TRANSITIONS = 10
# Rows are held out in stretches, so that errors over several steps can be measured on them.
HELD_OUT_SHARE, MAX_HELD_OUT, STRETCH = 0.1, 10_000, 50
LIMIT_PENALTY = 0.01
# On a CPU, vmapped members are slower than one after another.
MEMBERS_AT_ONCE = {"cpu": 1}
ACCELERATOR_MEMBERS_AT_ONCE = 50


# The papers' networks and step size, and so many updates that only early stopping ends them.
PAPER = {"model_hidden_sizes": (200, 200, 200, 200), "model_steps": 1_000_000, "model_learning_rate": 1e-3}


def prepare(log: Table, key: Array, config: ModelConfig) -> Prepared:
    """The hook of every algorithm that uses a model. Given a fitted one, the runtime does not call it."""
    return Prepared({}, {"model": fit(log, key, config)[0]._asdict()})


def fit(
    log: Table,
    key: Array,
    config: ModelConfig,
    worlds: np.ndarray | None = None,
    on_members: Callable[[int], None] = lambda done: None,
) -> tuple[Model, np.ndarray]:
    """The model, and which rows were held out. With a world's number for each row, members take worlds in turn."""
    check_observations(log.codec)
    config = ModelConfig(**{field.name: getattr(config, field.name) for field in dataclasses.fields(ModelConfig)})
    split_key, member_key, classifier_key = jax.random.split(key, 3)
    steps, usable, known, near_ending = jax.device_get(_read(log))
    worlds = np.zeros(len(usable), int) if worlds is None else worlds
    groups = [usable & (worlds == world) for world in range(worlds.max() + 1)]
    rng = np.random.default_rng(np.asarray(jax.random.key_data(split_key)))
    held_out = np.any([_hold_out(group, rng, MAX_HELD_OUT // len(groups)) for group in groups], 0)

    model, targets = _with_statistics(log, steps, usable, known, config)
    weights = np.column_stack([usable, *[known] * (targets.shape[1] - 1)])
    examples = model.inputs(steps.observations, steps.actions), jnp.asarray(targets), jnp.asarray(weights)
    members, errors = _fit_members(member_key, examples, groups, held_out, config, on_members)
    # Errors compare only within a world, so each world's best come before any world's second best.
    ranks = [(errors[own % len(groups) :: len(groups)] < error).sum() for own, error in enumerate(errors)]
    elites = np.lexsort((errors, ranks))[: elite_count(config)].astype(np.int32)
    model = model._replace(members=members, errors=jnp.asarray(errors), elites=jnp.sort(elites))
    if model.learned.any():
        parts = usable & ~held_out, held_out
        classifier = endings.best_classifier(
            classifier_key, model, steps, parts, near_ending, known[usable].all(), config
        )
        model = model._replace(classifier=classifier)
    return jax.tree.map(jnp.asarray, model), held_out


def check_observations(codec: Codec | None) -> None:
    for field in codec.fields if codec else ():
        if field.kind != "number":
            cure = "certainty_equivalent or iql" if field.kind == "category" else "a model-free method, such as iql"
            raise OffrlError(f"A dynamics model predicts vectors of numbers, not this ({field}); use {cure}.")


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


@jax.jit
def _read(log: Table) -> tuple[Batch, Array, Array, Array]:
    """Every step, and whether it can be learned from, has a known successor, and is near an ending."""
    rows = jnp.arange(log.capacity)
    near_ending = log.terminals[log.neighbours(rows[:, None], jnp.arange(endings.NEAR_ENDING))[0]].any(-1)
    return log.read(rows), log.holds("transitions", rows), log.successors != rows, near_ending


def _hold_out(usable: np.ndarray, rng: np.random.Generator, most: int) -> np.ndarray:
    if (count := int(usable.sum())) < MIN_TRANSITIONS:
        raise OffrlError(f"A dynamics model needs {MIN_TRANSITIONS} transitions to learn from, not {count}; log more.")
    size = min(round(HELD_OUT_SHARE * count), most)
    length = np.clip(size // 20, 1, STRETCH)
    stretches = rng.permutation(count // length)[: size // length]
    return usable & np.isin((usable.cumsum() - 1) // length, stretches)


def _with_statistics(
    log: Table, steps: Batch, usable: np.ndarray, known: np.ndarray, config: ModelConfig
) -> tuple[Model, np.ndarray]:
    """A model that lacks only its networks, and the standardised targets."""
    assert log.codec is not None
    model = blank(Spec(steps.observations.shape[1:], log.codec.actions.size, log.codec.discrete), config)
    input_mean, input_scale, _ = scalers.moments(np.asarray(model.inputs(steps.observations, steps.actions)))
    changes, rewards = steps.next_observations - steps.observations, np.asarray(steps.rewards)[:, None]
    moments = scalers.moments(rewards[usable]), scalers.moments(changes[known] if known.any() else changes)
    mean, scale, constant = map(np.append, *moments, strict=True)
    outcomes = np.hstack([np.tile(rewards, (2, 1)), np.vstack([steps.observations, steps.next_observations])])
    model = model._replace(
        input_mean=jnp.asarray(input_mean),
        input_scale=jnp.asarray(input_scale),
        target_mean=jnp.asarray(mean),
        target_scale=scale * ~constant,  # what never varied is predicted exactly
        low=outcomes.min(0),
        high=outcomes.max(0),
        learned=endings.flags_of(steps, model)[usable].any(0),
    )
    return model, (np.hstack([rewards, changes]) - mean) / scale


def gaussian_loss(member: Network, inputs: Array, targets: Array, weights: Array) -> Array:
    means, log_variances = member(inputs)
    surprises = jnp.square(means - targets) * jnp.exp(-log_variances) + log_variances
    return (weights * surprises).mean() + LIMIT_PENALTY * (member.params["ceiling"] - member.params["floor"]).mean()


def _fit_members(
    key: Array,
    examples: tuple[Array, ...],
    groups: list[np.ndarray],
    held_out: np.ndarray,
    config: ModelConfig,
    on_members: Callable[[int], None],
) -> tuple[Any, np.ndarray]:
    count, fitted = config.model_members, []
    most = MEMBERS_AT_ONCE.get(jax.default_backend(), ACCELERATOR_MEMBERS_AT_ONCE)
    rows = [(Rows.where(group & ~held_out), Rows.where(group & held_out)) for group in groups]
    rows = jax.tree.map(lambda *leaves: jnp.stack(leaves), *rows)
    for numbers in np.array_split(np.arange(count), -(-count // most)):
        fitted.append(jax.device_get(_fit_chunk(numbers, key, examples, rows, config)))
        on_members(int(numbers[-1]) + 1)
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *fitted)


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None, None, None, None))
def _fit_chunk(
    number: Array, key: Array, examples: tuple[Array, ...], rows: tuple[Rows, Rows], config: ModelConfig
) -> tuple[Any, Array]:
    training, held_out = jax.tree.map(lambda leaf: leaf[number % len(leaf)], rows)
    init_key, bootstrap_key, descent_key = jax.random.split(jax.random.fold_in(key, number), 3)
    sample = training._replace(indices=training.draw(bootstrap_key, len(training.indices)))
    # The same rows for every member of a world, so that their errors compare.
    checked = held_out.draw(key, min(CHECKED_ROWS, len(held_out.indices)))
    inputs, targets, weights = (column[checked] for column in examples)

    def loss(member: Network, key: Array) -> Array:
        batch = sample.draw(key, config.model_batch_size)
        return gaussian_loss(member, *(column[batch] for column in examples))

    def error(member: Network) -> Array:
        return jnp.square(member(inputs)[0] - targets).mean(where=weights)

    member = Network.create(GaussianModel(config.model_hidden_sizes, targets.shape[-1]), init_key, inputs[0])
    return descend(member, loss, error, descent_key, training.count, config)
