"""Turns what happened in an environment into a dataset."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from offrl.data import Dataset, columns
from offrl.data.gym_spaces import action_options, observation_categories, with_environment_bounds
from offrl.envs.pool import Outcome


def dataset_of(steps: Sequence[tuple[Any, ...]], env: gymnasium.Env, name: str) -> Dataset:
    """From (outcome, action) or (outcome, action, propensity) in any order of episodes. Open episodes count as cut."""
    ordered = sorted(steps, key=lambda step: (step[0].episode, step[0].position))
    outcomes: tuple[Outcome, ...]
    outcomes, actions, *propensities = zip(*ordered, strict=True)
    ends = np.diff([outcome.episode for outcome in outcomes], append=-1) != 0
    views = [
        view for step, end in zip(outcomes, ends, strict=True) for view in (step.before, step.after)[: 1 + int(end)]
    ]
    data = Dataset.from_arrays(
        {part: columns.Pieces([view.parts[part][None] for view in views], "observations") for part in views[0].parts},
        np.array(actions),
        [outcome.reward for outcome in outcomes],
        [outcome.terminal for outcome in outcomes],
        ends,
        propensities=propensities[0] if propensities else None,
        action_masks=None if views[0].mask is None else [view.mask for view in views],
        observation_categories=observation_categories(env.observation_space),
        name=name,
        **action_options(env.action_space),
    )
    return with_environment_bounds(data, env.action_space)
