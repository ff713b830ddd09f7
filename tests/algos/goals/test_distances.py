"""Learned values against exact ones, in a maze of nine cells that a random walk logged in pieces."""

import functools

import numpy as np
import pytest

import offrl
from offrl.algos.goals.time_scale import time_scale
from offrl.envs.suite.walls import Maze
from offrl.envs.tasks import MOVES

MAZE = Maze(("...", "##.", "...", ".#."))
COUNT, DISCOUNT = len(MAZE.cells), 0.9
AFTER = MAZE.cell_of(MAZE.cells[:, None] + MOVES)
AFTER = np.where(AFTER < 0, np.arange(COUNT)[:, None], AFTER)
STATES, GOALS = np.divmod(np.arange(COUNT**2), COUNT)


def walks(episodes, length, after=AFTER):
    rng = np.random.default_rng(0)
    cells, actions = [rng.integers(COUNT, size=episodes)], rng.integers(after.shape[1], size=(length, episodes))
    for moves in actions:
        cells.append(after[cells[-1], moves])
    timeouts = np.arange(actions.size) % length == length - 1
    observations = np.stack(cells, 1).ravel()
    return offrl.Dataset.from_arrays(observations, actions.T.ravel(), timeouts=timeouts, observation_categories=COUNT)


def trained(algo, data, steps=3000, **config):
    return offrl.train(algo, data, steps, config={"hidden_sizes": (48, 48)} | config, progress=False).policies[0]


def value_of(distances):
    return -(1 - DISCOUNT**distances) / (1 - DISCOUNT)


@functools.cache
def stitched(algo, **config):
    """No episode is longer than 2 steps, and the longest route has 7."""
    return trained(algo, walks(4000, 2), discount=DISCOUNT, reward_scale=0.3, n_step=1, expectile=0.99, **config)


def nearer(policy):
    moved = AFTER[STATES, policy.act(STATES, goal=GOALS)]
    return (MAZE.distances[moved, GOALS] < MAZE.distances[STATES, GOALS])[STATES != GOALS].mean()


@pytest.mark.parametrize(
    ("algo", "config"),
    [
        ("hiql", {}),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [("hiql", {"representation": "value", "critics": 2}), ("gciql", {})]
        ),
    ],
)
def test_values_count_the_discounted_steps_of_routes_that_no_episode_took(algo, config):
    policy = stitched(algo, **config)
    np.testing.assert_allclose(policy.value(STATES, goal=GOALS), value_of(MAZE.distances[STATES, GOALS]), atol=0.25)
    assert nearer(policy) == 1
    if algo == "gciql":
        exact = value_of((1 + MAZE.distances[AFTER[STATES], GOALS[:, None]]) * (STATES != GOALS)[:, None])
        np.testing.assert_allclose(policy.q_values(STATES, goal=GOALS), exact, atol=0.25)


@pytest.mark.long
@pytest.mark.parametrize("algo", ["hiql", "gciql"])
def test_no_route_leads_through_a_terminal_state(algo):
    """FrozenLake ends in its holes, and in cell 15, which pays."""
    data = offrl.collect("random", 'FrozenLake-v1 {"is_slippery": false}', 3000)
    after = np.zeros((16, 4), int)
    after[data.observations.astype(int), data.actions] = data.next_observations
    safe = np.unique(data.observations).astype(int)
    states, goals = (each.ravel() for each in np.meshgrid(safe, [*safe, 15]))
    policy = trained(algo, data, 5000)
    for _ in range(12):
        states = np.where(states == goals, states, after[states, policy.act(states, goal=goals)])
        assert np.isin(states[states != goals], safe).all()
    assert (states == goals).mean() > 0.9


@pytest.mark.long
def test_cloning_finds_the_near_goals_and_cannot_stitch():
    policy = trained("gcbc", walks(4000, 2), 1000)
    near = MAZE.distances[STATES, GOALS] == 1
    np.testing.assert_array_equal(AFTER[STATES, policy.act(STATES, goal=GOALS)][near], GOALS[near])
    assert nearer(policy) < 0.9


@pytest.mark.long
def test_the_contrastive_critic_falls_by_log_gamma_for_each_step():
    """On a one-way ring, a goal d steps on has the chance γ^(d-1) (1 - γ) / (1 - γ^9), against 1/9 at large."""
    ring, discount = (np.arange(COUNT)[:, None] + [1, 1]) % COUNT, 0.7
    policy = trained("crl", walks(20, 1000, ring), 8000, discount=discount, batch_size=64)
    chances = discount ** ((GOALS - STATES - 1) % COUNT) * (1 - discount) / (1 - discount**COUNT)
    np.testing.assert_allclose(policy.q_values(STATES, goal=GOALS).mean(1), np.log(chances * COUNT / 63), atol=0.2)


@pytest.mark.parametrize(("speed", "expected"), [(0.01, 11), (0.1, 2), (0.002, 50), (0, 1)])
def test_the_time_scale_follows_the_slowest_number_that_moves(speed, expected):
    """Positions spread over [0, 1] have a standard deviation of 0.29, of which 0.35 is 0.101."""
    rng = np.random.default_rng(0)
    slow = np.abs((rng.uniform(0, 2, (400, 1)) + speed * np.arange(200)) % 2 - 1)
    fixed = rng.normal(size=(400, 1)).repeat(200, 1)
    observations = np.stack([slow, fixed, rng.normal(size=slow.shape)], -1).reshape(-1, 3)
    data = offrl.Dataset.from_arrays(observations, observations[:, :1], timeouts=np.arange(slow.size) % 200 == 199)
    assert time_scale(data) == pytest.approx(expected, abs=1)
