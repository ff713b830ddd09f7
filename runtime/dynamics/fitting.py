"""Fits a `Model` to a log: its members, then its classifier of terminations, each as a population on the one loop."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from offrl.algos.config import ModelConfig
from offrl.algos.interface import Algorithm, Metrics
from offrl.algos.model_based import gaussian, termination
from offrl.algos.model_based.gaussian import Rows
from offrl.algos.model_based.model import Model, blank, elite_count
from offrl.data import Batch, Spec, scalers
from offrl.data.codec import Codec
from offrl.data.errors import OffrlError
from offrl.data.table import Table
from offrl.runtime.devices import trees
from offrl.runtime.devices.layout import Layout
from offrl.runtime.loop.loop import Callbacks, Loop
from offrl.runtime.loop.population import Population, initial_states
from offrl.runtime.loop.stopping import KEPT_LOSS, EarlyStopping

MIN_TRANSITIONS = 10
# Rows are held out in stretches, so that errors over several steps can be measured on them.
HELD_OUT_SHARE, MAX_HELD_OUT, STRETCH = 0.1, 10_000, 50
VALIDATION_ROWS, MIN_GAIN = 2000, 0.01
MIN_EPOCH, MIN_EPOCHS = 200, 20
CLASSIFIER_STEPS, CLASSIFIER_RATE = 20_000, 1e-2


def fit(
    log: Table,
    key: Array,
    config: ModelConfig,
    worlds: np.ndarray | None = None,
    progress: bool = False,
    folder: Path | None = None,
) -> tuple[Model, np.ndarray]:
    """The model, and which rows were held out. With a group's number for each row, members take `worlds` in turn.

    Given a `folder`, the fit keeps checkpoints there and resumes from them.
    """
    check_observations(log.codec)
    settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(ModelConfig)}
    rng, fitter = np.random.default_rng(np.asarray(jax.random.key_data(key))), _Fitter(progress, folder)
    steps, usable, known, near_terminal = jax.device_get(_read(log))
    worlds = np.zeros(len(usable), int) if worlds is None else worlds
    groups = [usable & (worlds == world) for world in range(worlds.max() + 1)]
    held_out = np.any([_hold_out(group, rng, MAX_HELD_OUT // len(groups)) for group in groups], 0)

    model, targets = _with_statistics(log, steps, usable, known, config)
    weights = np.column_stack([usable, *[known] * (targets.shape[1] - 1)])
    examples = np.asarray(model.inputs(steps.observations, steps.actions)), targets.astype(np.float32), weights
    members, errors = fitter.members(examples, groups, held_out, rng, gaussian.Config(**settings))
    # Errors compare only within a group, so each group's best come before any group's second best.
    ranks = [(errors[own % len(groups) :: len(groups)] < error).sum() for own, error in enumerate(errors)]
    elites = np.lexsort((errors, ranks))[: elite_count(config)].astype(np.int32)
    model = model._replace(members=trees.stack(members), errors=jnp.float32(errors), elites=jnp.sort(elites))
    if model.learned.any():
        inputs = np.asarray(model.classifier_inputs(steps.observations, steps.actions, steps.next_observations))
        successor = np.arange(inputs.shape[-1]) >= len(model.input_mean)
        # Most tasks end by s' alone, which is far easier to learn, so that is tried too. Some logs lack the last s'.
        masks = [successor, np.ones_like(successor)] if known[usable].all() else [~successor]
        examples, parts = (inputs, termination.flags_of(steps, model), near_terminal), (usable & ~held_out, held_out)
        model = model._replace(classifier=fitter.classifier(examples, parts, masks, rng, settings))
    return jax.tree.map(jnp.asarray, model), held_out


@dataclasses.dataclass
class _StopFinalMembers(Callbacks):
    population: Population
    stopping: EarlyStopping

    def after_round(self, start: int, metrics: Metrics, saving: bool) -> dict[str, float]:
        self.population.stop(self.stopping.final)
        return {"held_out_loss": float(self.stopping.marks[KEPT_LOSS].mean())}


@dataclasses.dataclass(frozen=True)
class _Fitter:
    progress: bool
    folder: Path | None

    def members(
        self,
        examples: tuple[np.ndarray, ...],
        groups: list[np.ndarray],
        held_out: np.ndarray,
        rng: np.random.Generator,
        config: gaussian.Config,
    ) -> tuple[list[Any], np.ndarray]:
        training = trees.stack([Rows.where(group & ~held_out) for group in groups])
        # The same rows for every member of a group, so that their errors compare.
        chosen = [rng.choice(np.flatnonzero(group & held_out), VALIDATION_ROWS) for group in groups]
        validation = [[column[rows] for column in examples] for rows in chosen]
        seeds = rng.integers(2**32, size=config.model_members, dtype=np.uint32)
        configs = [dataclasses.replace(config, group=own % len(groups), seed=seed) for own, seed in enumerate(seeds)]

        def validate(state: gaussian.State, config: gaussian.Config) -> Array:
            return gaussian.squared_error(state.network.params, *validation[config.group])

        data, rows = (examples, training), int(training.count.mean())
        return self._fit(gaussian, "dynamics", configs, seeds, data, rows, validate, MIN_GAIN)

    def classifier(
        self,
        examples: tuple[np.ndarray, ...],
        parts: tuple[np.ndarray, np.ndarray],
        masks: list[np.ndarray],
        rng: np.random.Generator,
        settings: dict[str, Any],
    ) -> Any:
        """The best of one classifier for each mask of the inputs."""
        training, held_out = ((Rows.where(part), Rows.where(part & examples[2])) for part in parts)
        # It never stops early: the edge of a rule sharpens only as the step size falls.
        steps = min(4 * settings["model_steps"], CLASSIFIER_STEPS)
        settings = settings | {"model_steps": steps, "model_patience": steps, "model_learning_rate": CLASSIFIER_RATE}
        configs = [termination.Config(**settings, input_mask=mask) for mask in masks]
        # Held-out rows without a termination would favour a classifier that never predicts one.
        strata, seed = held_out if held_out[1].count else training, int(rng.integers(2**32))
        validation = termination.draw(examples, strata, jax.random.key(np.uint32(seed)), 4 * VALIDATION_ROWS)

        def validate(state: gaussian.State, config: termination.Config) -> Array:
            return termination.loss(state.network.params, *validation, config.input_mask)

        data, rows = (examples, training), int(training[0].count)
        fitted, losses = self._fit(termination, "terminations", configs, [seed] * len(masks), data, rows, validate, 0)
        return termination.masked(fitted[losses.argmin()], masks[losses.argmin()])

    def _fit(
        self,
        module: ModuleType,
        label: str,
        configs: Sequence[ModelConfig],
        seeds: Any,
        data: Any,
        rows: int,
        validate: Callable[..., Array],
        min_gain: float,
    ) -> tuple[list[Any], np.ndarray]:
        """Each member's parameters at its lowest validation loss, and that loss. A round is an epoch."""
        algorithm, layout, total = Algorithm.without_policy(module), Layout.of(len(configs)), configs[0].model_steps
        # A pass over the rows, within limits that give patience a meaning on very small and very large logs.
        epochs = math.ceil(total / max(min(rows // configs[0].model_batch_size, total // MIN_EPOCHS), MIN_EPOCH))
        epoch, sizes = math.ceil(total / epochs), tuple(column.shape[-1] for column in data[0][:2])
        states, data = initial_states(algorithm, sizes, seeds, configs), layout.replicate(data)

        def losses(states: list[Any]) -> list[Array]:
            return list(map(validate, states, configs, strict=True))

        stopping = EarlyStopping(losses, (configs[0].model_patience + 1) * epoch, states, min_gain)
        population = Population(
            algorithm, layout, states, configs, seeds, module.sample, lambda _: data, stopping=stopping
        )
        callbacks, folder = _StopFinalMembers(population, stopping), self.folder and self.folder / label
        Loop(population, epochs * epoch, epoch, callbacks, folder).run_to_end(label, self.progress)
        return [state.network.params.params for state in stopping.states], stopping.marks[KEPT_LOSS]


def check_observations(codec: Codec | None) -> None:
    for field in codec.fields if codec else ():
        if field.kind != "number":
            cure = "certainty_equivalent or iql" if field.kind == "category" else "a model-free method, such as iql"
            raise OffrlError(f"A dynamics model predicts vectors of numbers, not this ({field}); use {cure}.")


@jax.jit
def _read(log: Table) -> tuple[Batch, Array, Array, Array]:
    """Every step, and whether it can be learned from, has a known successor, and is near a termination."""
    rows = jnp.arange(log.capacity)
    near_terminal = log.terminals[log.neighbours(rows[:, None], jnp.arange(termination.NEAR_TERMINAL))[0]].any(-1)
    return log.read(rows), log.holds("transitions", rows), log.successors != rows, near_terminal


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
        learned=termination.flags_of(steps, model)[usable].any(0),
    )
    return model, (np.hstack([rewards, changes]) - mean) / scale
