"""Small logs with known dynamics, and models whose predictions are set by hand."""

import functools

import jax.numpy as jnp
import numpy as np

import offrl
from offrl.algos.config import ModelConfig
from offrl.algos.model_based.model import blank
from offrl.data import Spec

TINY = {"model_members": 3, "model_hidden_sizes": (32, 32), "model_steps": 600}
SPEC = Spec((1,), 1, horizon=6, reward_range=(-10.0, 10.0))


def constant_model(rewards, changes, deviations=None):
    """Member i pays rewards[i] and moves a one-number state by changes[i], with these deviations of both."""
    count = len(rewards)
    model = blank(SPEC, ModelConfig(count, model_elite_share=1.0, model_hidden_sizes=(2,)))
    deviations = np.full((count, 2), 1e-9) if deviations is None else np.array(deviations)
    bias = jnp.column_stack([np.array(rewards), np.array(changes), 2 * np.log(deviations)])
    model.members["output"]["bias"] = bias
    model.members.update(floor=jnp.full((count, 2), -80.0), ceiling=jnp.full((count, 2), 20.0))
    return model._replace(elites=jnp.arange(count), target_scale=jnp.ones(2), low=-jnp.ones(2), high=jnp.ones(2))


@functools.cache
def drift_log():
    """Far from the origin, in odd units: x' = x + 10 (a - 3) and r = 1000 + 5 x, until x passes 580."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(300):
        place = rng.uniform(450, 570)
        for step in range(10):
            action = rng.uniform(2, 5)
            rows.append((place, action, 1000 + 5 * place, place := place + 10 * (action - 3), place > 580, step == 9))
            if place > 580:
                break
    places, actions, rewards, successors, terminals, timeouts = map(np.array, zip(*rows, strict=True))
    arrays = places[:, None], actions[:, None], rewards, terminals, timeouts, successors[:, None]
    return offrl.Dataset.from_arrays(*arrays, action_bounds=(2, 5))


@functools.cache
def drift_model():
    return offrl.fit_dynamics(drift_log(), TINY, progress=False)
