"""A column that is not the logged action's probability is caught, and an honest one never is."""

import dataclasses
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import offrl
from offrl.data.codec import Codec
from offrl.data.table import Table
from offrl.runtime.training.sources import best_episodes
from tests.runtime.ope.tasks import bandit, ending_mdp, looked_up

BEHAVIOURS = ("uniform", "softmax", "epsilon", "states", "hidden", "drifting", "subset", "greedy")


def behaving(kind, rows, count, seed=0):
    """Observations, every action's probability, and the drawn actions."""
    rng = np.random.default_rng(seed)
    seen = rng.integers(3, size=(rows, 2)) - 1.0 if kind == "states" else rng.normal(size=(rows, 5))
    scores = seen @ rng.normal(size=(seen.shape[1], count))
    best = np.eye(count)[scores.argmax(1)]
    chances = {
        "uniform": lambda: np.full((rows, count), 1 / count),
        "softmax": lambda: special.softmax(scores, 1),
        "states": lambda: special.softmax(scores, 1),
        "epsilon": lambda: 0.8 * best + 0.2 / count,
        "hidden": lambda: rng.dirichlet(np.full(count, 0.5), rows),
        "drifting": lambda: special.softmax(np.linspace(0, 4, rows)[:, None] * scores[0], 1),
        "subset": lambda: (scores.argsort(1).argsort(1) >= count - 2) / 2,
        "greedy": lambda: best,
    }[kind]()
    return seen, chances, rng.multinomial(1, chances).argmax(1)


def own(chances, actions):
    return chances[np.arange(len(actions)), actions]


def log_with(column, seen, actions):
    return bandit(seen, actions, 1.0 * (actions == 1), propensities=column)


@pytest.mark.parametrize("kind", BEHAVIOURS)
def test_honest_logs_raise_no_alarm(kind):
    for seed, (rows, count) in enumerate((rows, count) for rows in (8, 60, 500, 4000) for count in (2, 3, 10, 40)):
        seen, chances, actions = behaving(kind, rows, count, seed)
        column = own(chances, actions)
        order = np.lexsort([column, actions])
        assert log_with(column, seen, actions).propensity_fault is None
        assert log_with(column.round(2).clip(0.01)[order], seen[order], actions[order]).propensity_fault is None


def test_a_behaviour_that_repeats_its_last_action_raises_no_alarm():
    switches = np.random.default_rng(0).random(6000) < 0.1
    actions = switches.cumsum() % 2
    logged = {"timeouts": np.arange(6000) % 100 == 99, "propensities": np.where(switches, 0.1, 0.9)}
    assert offrl.Dataset.from_arrays(np.arange(6000) / 100, actions, **logged).propensity_fault is None


FAULTS = {
    "of action 1": lambda chances, actions: chances[:, 1],
    "of the likeliest action": lambda chances, actions: chances.max(1),
    "one minus it": lambda chances, actions: (1 - own(chances, actions)).clip(1e-6),
    "shifted": lambda chances, actions: np.roll(own(chances, actions), 1),
    "too small": lambda chances, actions: own(chances, actions) / 100,
    "uniform": lambda chances, actions: np.full(len(actions), 1 / chances.shape[1]),
    "constant": lambda chances, actions: np.full(len(actions), 0.6),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", ["softmax", "epsilon", "states"])
@pytest.mark.parametrize("count", [2, 4])
def test_another_column_is_caught(fault, kind, count):
    seen, chances, actions = behaving(kind, 2000, count)
    assert "disagree" in log_with(FAULTS[fault](chances, actions), seen, actions).propensity_fault


def test_the_chance_of_action_1_is_caught_where_the_observations_do_not_show_it():
    rng = np.random.default_rng(0)
    chances = rng.uniform(0.3, 0.7, 4000)
    assert log_with(chances, np.zeros(4000), 1 * (rng.random(4000) < chances)).propensity_fault


@pytest.mark.parametrize(("constant", "count"), [(1, 2), (0.5, 3), (0.5, 50)])
def test_a_constant_that_is_too_large_gives_no_verdict(constant, count):
    seen, _, actions = behaving("uniform", 2000, count)
    repeating, distinct = (log_with(np.full(2000, constant), each, actions) for each in (seen[:, 0] > 0, seen))
    assert f"add up to {constant * count:g}" in repeating.propensity_fault
    # Where no observation repeats, each might have had only some of the actions.
    assert any(f"Every propensity is {constant}" in note for note in distinct.notes)
    assert not Table.from_dataset(distinct, Codec.fit(distinct)[0]).extras
    assert offrl.estimate(lambda rows: np.eye(count)[[1] * len(rows)], distinct, "wis").verdict == "cannot_tell"


def test_densities():
    rng = np.random.default_rng(0)
    seen = rng.uniform(0.2, 0.8, 2000)
    actions = rng.normal(seen, 0.1)
    densities = stats.norm.pdf(actions, seen, 0.1)
    wrong = (densities / 10, np.roll(densities, 1), np.full(2000, 1 / np.ptp(actions)))
    assert log_with(densities, seen, actions).propensity_fault is None
    assert all(log_with(column, seen, actions).propensity_fault for column in wrong)
    assert log_with(np.full(2000, 0.1), seen, rng.uniform(0, 10, 2000).round()).propensity_fault is None


def test_nothing_uses_a_column_that_was_caught():
    behaviour = np.array([[0.8, 0.2, 0.0], [0.7, 0.1, 0.2]] * 3)
    honest = ending_mdp().sample(behaviour, 1000)
    data = dataclasses.replace(honest, propensities=np.roll(honest.propensities, 1))
    assert any("propensities disagree" in note for note in data.notes)
    assert [bool(Table.from_dataset(log, Codec.fit(log)[0]).extras) for log in (honest, data)] == [True, False]
    weighted, direct = offrl.estimate(looked_up(behaviour), data, ["wdr", "fqe"])
    assert (weighted.high, weighted.verdict, direct.cannot_tell) == (np.inf, "cannot_tell", ())
    assert "disagree" in weighted.cannot_tell[0]
    assert not offrl.estimate(looked_up(behaviour), data, "wdr", fit_propensities=True).cannot_tell


def test_cloning_the_best_episodes_raises_no_alarm():
    seen, chances, actions = behaving("uniform", 1000, 2)
    assert best_episodes(log_with(own(chances, actions), seen, actions), 0.3).propensity_fault is None


def test_inspect_says_so_without_jax(tmp_path):
    seen, chances, actions = behaving("states", 1000, 2)
    np.savez(tmp_path / "log.npz", observations=seen, actions=actions, terminals=[1] * 1000, propensities=chances[:, 1])
    code = "import sys; from offrl.cli import main; main(['inspect', '--dataset=log.npz']); print('jax' in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "propensities disagree" in printed.stdout
    assert printed.stdout.endswith("False\n")


@pytest.mark.parametrize("name", ["bts", "random"])
def test_open_bandit_raises_no_alarm(public_data, name):
    rows = pd.read_csv(public_data / "obd" / name / "men" / "men.csv")
    roles = {"observations": ["position", "user_feature_*"], "action": "item_id", "reward": "click"}
    assert offrl.load(rows, roles | {"propensity": "propensity_score"}).propensity_fault is None
