"""The classifier that learns from (s, a, s') where episodes terminate, and which discrete actions are allowed next."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from offrl.algos.model_based.descent import CHECKED_ROWS, ModelConfig, Rows, descend
from offrl.algos.model_based.model import Model
from offrl.data import Batch
from offrl.nets.dynamics import Classifier
from offrl.nets.network import Network

# Endings are rare, so half of the classifier's batch is drawn from this many steps before one.
NEAR_ENDING = 4
CLASSIFIER_STEPS, CLASSIFIER_RATE = 20_000, 1e-2


def flags_of(steps: Batch, model: Model) -> np.ndarray:
    flags = np.zeros((len(steps.rewards), len(model.learned)), bool)
    flags[:, 0] = steps.terminals
    if steps.next_action_masks is not None:
        flags[:, 1:] = ~steps.next_action_masks
    return flags


def best_classifier(
    key: Array,
    model: Model,
    steps: Batch,
    parts: tuple[np.ndarray, np.ndarray],
    near_ending: np.ndarray,
    successors_known: bool,
    config: ModelConfig,
) -> Any:
    """Most tasks end by s' alone, which is far easier to learn, so that is tried too. Some logs lack the last s'."""
    inputs = model.classifier_inputs(steps.observations, steps.actions, steps.next_observations)
    successor = np.arange(inputs.shape[-1]) >= len(model.input_mean)
    examples = inputs, jnp.asarray(flags_of(steps, model)), jnp.asarray(near_ending)
    strata = [[Rows.where(part), Rows.where(part & near_ending)] for part in parts]
    updates = min(4 * config.model_steps, CLASSIFIER_STEPS)
    # It never stops early: the edge of a rule sharpens only as the step size falls.
    config = dataclasses.replace(
        config, model_steps=updates, model_patience=updates, model_learning_rate=CLASSIFIER_RATE
    )
    choices = [successor, np.ones_like(successor)] if successors_known else [~successor]
    return min((_fit_classifier(key, examples, read, *strata, config) for read in choices), key=lambda fit: fit[1])[0]


@jax.jit
def _fit_classifier(
    key: Array,
    examples: tuple[Array, ...],
    read: Array,
    training: list[Rows],
    held_out: list[Rows],
    config: ModelConfig,
) -> tuple[Any, Array]:
    inputs, flags, near_ending = examples
    init_key, check_key, descent_key = jax.random.split(key, 3)

    def loss(
        classifier: Network, key: Array, strata: list[Rows] = training, size: int = config.model_batch_size
    ) -> Array:
        """Weights undo the oversampling, so that the chances stay calibrated."""
        every, near = strata
        rows = jnp.where((jnp.arange(size) % 2) * near.count > 0, near.draw(key, size), every.draw(key, size))
        weights = 2 / (1 + near_ending[rows] * every.count / jnp.maximum(near.count, 1))
        return (
            weights * optax.sigmoid_binary_cross_entropy(classifier(read * inputs[rows]), flags[rows]).sum(-1)
        ).mean()

    def error(classifier: Network) -> Array:
        # Held-out rows without an ending would favour a classifier that never predicts one.
        strata = jax.tree.map(functools.partial(jnp.where, held_out[1].count > 0), held_out, training)
        return loss(classifier, check_key, strata, 4 * CHECKED_ROWS)

    classifier = Network.create(Classifier(flags.shape[-1]), init_key, inputs[0])
    params, least = descend(classifier, loss, error, descent_key, training[0].count, config)
    params["mlp"]["layer_0"]["kernel"] *= read[:, None]
    return params, least
