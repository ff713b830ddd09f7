"""Checks that an environment fits a log or a policy."""

import math

import gymnasium
import numpy as np
from gymnasium import spaces

from offrl.data.actions import ActionSpace, ContinuousActions
from offrl.data.errors import OffrlError
from offrl.data.fields import Field
from offrl.data.gym_spaces import observation_parts, values_of


def check_fit(env: gymnasium.Env, fields: tuple[Field, ...], actions: ActionSpace) -> None:
    if problem := _observation_problem(env.observation_space, fields) or _action_problem(env.action_space, actions):
        name = env.spec.id if env.spec else type(env.unwrapped).__name__
        raise OffrlError(f"The environment {name} does not fit: {problem}; use the one that the log came from.")


def _observation_problem(space: spaces.Space, fields: tuple[Field, ...]) -> str | None:
    parts = observation_parts(space)
    for field in fields:
        if field.name not in parts:
            return f"its observations lack {repr(field.name) if field.name else 'the form of a plain array'}"
        shape = parts[field.name].shape
        if shape != field.shape and not (shape is not None and math.prod(shape) == field.size == 1):
            return f"its observations have shape {shape}, and the policy takes {field}"
    return None


def _action_problem(space: spaces.Space, actions: ActionSpace) -> str | None:
    if isinstance(actions, ContinuousActions):
        fits = isinstance(space, spaces.Box) and space.low.size == actions.size
        if isinstance(space, spaces.Box) and fits:
            (low, high), slack = actions.bounds, 1e-6 * np.subtract(actions.high, actions.low)
            floor, ceiling = space.low.ravel() - slack, space.high.ravel() + slack
            # A log may overshoot the bounds that clipped it, but declared bounds are a claim about units.
            inner, outer = (high, low) if actions.origin == "inferred" else (low, high)
            fits = bool(((inner >= floor) & (outer <= ceiling)).all())
    else:
        fits = isinstance(space, spaces.Discrete) and set(actions.labels) <= set(values_of(space))
    return None if fits else f"its actions are {space}, and the policy's are {actions}"
