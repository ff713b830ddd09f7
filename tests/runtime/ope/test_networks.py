"""The fitted estimators: their losses by hand, and what they learn against exact and Monte Carlo values."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import offrl
from offrl.algos.ope import balancing, dice, fitted, fqe, mis, propensities
from offrl.data import Batch, Spec
from offrl.envs import tasks
from offrl.experiments.papers import ope, ope_tasks
from offrl.runtime.ope.question import Question
from offrl.runtime.ope.scope import scope_of
from offrl.runtime.ope.targets import CrossFitted
from tests.helpers import patience_log, train
from tests.runtime.ope.tasks import ending_mdp, leaning, looked_up

NETWORKS = {"max_states": 0}
CONFIG = dice.Config(discount=0.5, leaving=0.25, fold=1, lowest_reward=-10.0, highest_reward=10.0)


def linear(observations, actions=None):
    """The observation, plus the action."""
    return observations[:, :1] + jnp.arange(2) if actions is None else observations[:, 0] + actions


def steps(steps_left=math.inf):
    """A step that goes on, a terminal one, and one that is held out."""
    policy = jnp.tile(jnp.array([0.25, 0.75]), (3, 1))
    extras = {
        "folds": jnp.array([0, 2, 1]),
        "steps_left": jnp.full(3, steps_left),
        "leaving": jnp.array([0.5, 1, 1]),
        "log_ratios": jnp.log(jnp.full(3, 2.0)),
    }
    observations, rewards = jnp.array([[0.0], [2.0], [5.0]]), jnp.array([1.0, 3.0, 100.0])
    columns = observations, jnp.array([1, 0, 0]), rewards, observations + 2, jnp.array([0.0, 1, 0])
    return Batch(*columns, extras=extras | {"policy": policy, "next_policy": policy})


@pytest.mark.parametrize(("steps_left", "first_error"), [(math.inf, 0.5 * 2.75), (1.0, 0)])
def test_fqe_loss(steps_left, first_error):
    loss, _ = fqe.critic_loss(linear, linear, steps(), jnp.full(3, steps_left), CONFIG)
    assert loss == pytest.approx((first_error**2 + 1) / 2)


def test_mis_loss():
    def ratio(observations):
        return mis.LARGEST_LOG_RATIO * jnp.arctanh(observations[:, 0] / mis.LARGEST_LOG_RATIO)

    loss, _ = mis.ratio_loss(ratio, ratio, steps(), steps(), CONFIG)
    assert loss == pytest.approx((1 + math.exp(2) - 0.5 * 2 * 2) / 2 - 0.25 * 1, 1e-5)


@pytest.mark.parametrize(
    ("preset", "terms"),
    [
        ("dual_dice", 2 * 0.375 - 2 + 3 * -2 - 4.5),
        ("gen_dice", 2.25 * 0.375 + 0.5 + 4 * -2 + 2 + 3 * (2 - 4.5 - 16)),
        ("best_dice", 2.25 * 1.375 - 2.25**2 / 2 + 4 * 1 - 8 + 3 * (2 - 4.5 - 16)),
    ],
)
def test_dice_lagrangian(preset, terms):
    value = dice.lagrangian((linear, 3.0), linear, steps(), steps(), CONFIG.replace(**dice.PRESETS[preset]))
    assert value == pytest.approx(0.25 * 1.75 + terms / 2)


@pytest.mark.parametrize("guess", [0.0, 1.0, 5.0])
def test_balancing_finds_the_exact_ratios_from_any_guess(guess, monkeypatch):
    """Of four steps from one state, two end the episode. The policy never does, so at γ = 0.5 it has two visits."""
    monkeypatch.setattr(balancing, "RIDGE", 0)
    monkeypatch.setattr(balancing, "ROWS_PER_DIRECTION", 1)
    monkeypatch.setattr(balancing, "ROWS_AT_ONCE", 2)
    here, stays = np.eye(2)[[0, 1, 0, 1, 0]], np.tile([1.0, 0], (5, 1))
    features = np.stack([here, 0.5 * here[:, :1] * stays, stays])
    features[1, 4] = 9  # the fifth step has no successor
    usable, starts = np.arange(5) < 4, np.arange(5) % 2 == 0
    ratios = balancing.balanced(np.full(5, guess), lambda rows: features[:, rows], usable, starts, 0.75)
    np.testing.assert_allclose(ratios, [3, 0, 3, 0, 3], atol=1e-9)  # c · 2 visits / half of the steps


def test_balancing_leaves_the_exact_ratios_of_a_small_log_nearly_alone():
    rng = np.random.default_rng(0)
    both, actions = np.tanh(rng.normal(size=(2, 100, 200)) + 1), rng.integers(2, size=100)
    features, everywhere = np.stack([both[actions, np.arange(100)], 0 * both[0], both[1]]), np.ones(100, bool)
    ratios = balancing.balanced(2.0 * actions, lambda rows: features[:, rows], everywhere, everywhere, 1.0)
    assert np.abs(ratios - 2 * actions).mean() < 0.3


@pytest.mark.parametrize(("discrete", "sizes"), [(True, (4,)), (False, (4,)), (True, ())])
def test_a_network_is_linear_in_its_last_layer(discrete, sizes):
    keys = jax.random.split(jax.random.key(0), 3)
    network = fitted.pair_network(keys[0], Spec((2,), 3, discrete), fitted.Config(hidden_sizes=sizes))
    observations, policy = jax.random.normal(keys[1], (40, 4)), jax.random.uniform(keys[2], (40, 2, 3))
    policy = jax.nn.softmax(5 * policy[:, 0]) if discrete else policy
    features, values = (np.array(read(network, observations, policy)) for read in (fitted.last_layer, fitted.expected))
    np.testing.assert_allclose(features @ np.linalg.lstsq(features, values)[0], values, atol=1e-5)


def test_dice_is_exact_on_few_states_however_short_its_training():
    mdp = ending_mdp()
    policy, data = looked_up(leaning(mdp, 1)), mdp.sample(None, 2000)
    exact = offrl.estimate(policy, data, "best_dice", 0.9).value
    solved, unsolved = (
        offrl.estimate(
            policy, data, "best_dice", 0.9, config=NETWORKS | {"steps": 100, "solve_last_layer": solve}
        ).value
        for solve in (True, False)
    )
    assert abs(solved - exact) < 0.1 * abs(unsolved - exact)


def test_dice_values_continuous_actions():
    """In `Patience`, waiting for a share x of the range is worth 1.5 (x - 0.5)."""
    options = {"bandwidth": 0.15, "config": {"steps": 100}}
    found = offrl.estimate(
        lambda seen: np.full(len(seen), 70), patience_log(episodes=2000), "dual_dice", 1.0, **options
    )
    assert found.value == pytest.approx(0.3, abs=0.04)


def test_clocks_join_images_too():
    seen = fitted.timed({"image": jnp.zeros((1, 5, 5, 1))}, jnp.array([1.0]), fitted.Config(discount=1.0, horizon=4.0))
    np.testing.assert_allclose(seen["vector"], [[-0.5, 0.5]], 1e-5)


def test_a_population_of_policies_on_a_cut_log_without_propensities():
    mdp = tasks.random_mdp(6, 3, discount=0.95)
    behaviour = np.tile([0.5, 0.5, 0], (6, 1))
    tables = [np.eye(3)[choose(mdp.q_values()[:, :2], 1)] for choose in (np.argmax, np.argmin)]
    data = dataclasses.replace(mdp.sample(behaviour, 2000, 4), propensities=None)
    policies = [looked_up(table) for table in (*tables, np.eye(3)[[2] * 6])]
    *found, unlogged = offrl.estimate(policies, data, ["fqe", "wdr"], 0.95, config=NETWORKS)
    for table, (direct, corrected) in zip(tables, found, strict=True):
        assert [direct.value, corrected.value] == pytest.approx([mdp.policy_value(table, 4)] * 2, abs=0.08)
        assert (direct.unlogged_share, direct.cannot_tell, corrected.cannot_tell) == (0, (), ())
        assert propensities.calibration_error(corrected.calibration) < 0.02
    assert all("no overlap" in each.cannot_tell[0] for each in unlogged)


@pytest.mark.long
@pytest.mark.parametrize("name", ["mis", "dual_dice", "gen_dice", "best_dice"])
def test_learned_ratios_find_the_exact_value(name):
    mdp = ending_mdp()
    table = leaning(mdp, 1)
    found = offrl.estimate(looked_up(table), mdp.sample(None, 2000), name, 0.9, config=NETWORKS)
    assert abs(found.value - mdp.policy_value(table)) < 0.2 * (mdp.policy_value(table) - mdp.policy_value())


@pytest.mark.long
def test_continuous_actions_in_the_user_s_units():
    """In `Patience`, waiting for a share x of the range is worth 1.5 (x - 0.5)."""
    data = patience_log(episodes=2000)
    dynamics = offrl.fit_dynamics(
        data, {"model_members": 2, "model_hidden_sizes": (32, 32), "model_steps": 600}, progress=False
    )
    options = {"bandwidth": 0.15, "dynamics": dynamics}
    found = offrl.estimate(lambda seen: np.full(len(seen), 70), data, ["fqe", "wdr", "model"], 1.0, **options)
    assert [each.value for each in found] == pytest.approx([0.3] * 3, abs=0.04)
    assert found[1].propensities == "fitted"
    assert offrl.estimate(lambda seen: np.full(len(seen), 150), data, "fqe", 1.0, bandwidth=None).cannot_tell

    policy = train("dt", data, config={"width": 8}).policies[0]
    found = offrl.estimate(policy, data, "model", 1.0, dynamics=dynamics)
    assert (found.value, found.trained_on) == (pytest.approx(1.5 * (policy.act([0, 0])[0] / 100 - 0.5), abs=0.04), True)


@pytest.mark.long
def test_fqe_ranks_pendulum_policies(public_data):
    task, skills = ope_tasks.Control("Pendulum-v1", ope_tasks.swinger, 0.99, 50), np.linspace(-1, 1, 10)
    data = offrl.load(public_data / "d3rlpy" / "pendulum_v1.1.0.h5")
    found = offrl.estimate(list(map(task.policy, skills)), data, "fqe", config={"steps": 2000})
    assert stats.spearmanr([each.value for each in found], [task.value(skill, 199) for skill in skills])[0] >= 0.8


def test_the_experiment_shows_the_variance_grow_with_the_horizon(tmp_path):
    config = ope.get_config()
    config.update({"tasks": "tabular", "estimators": "is,wdr,mis", "candidates": 3})
    config.tabular.update({"horizon": (5, 20, 35), "distance": (0.5,), "episodes": (300,), "logs": 3})
    rows = [row for row in ope.run(config, tmp_path) if row["study"] == "horizon"]
    errors = {name: [row["error"] for row in rows if row["estimator"] == name] for name in (ope.EXACT_IS, "is", "mis")}
    assert np.diff(np.log(errors[ope.EXACT_IS])).min() > 1.5
    assert errors["is"][0] == pytest.approx(errors[ope.EXACT_IS][0], 0.6)
    assert errors["mis"][-1] < errors["is"][-1] / 10
    assert (tmp_path / "ope_tabular.png").is_file()


def test_a_cross_fitted_policy_is_asked_about_the_steps_that_are_named():
    data = offrl.collect("random", "Pendulum-v1", 10, max_steps=3)
    question = Question(data, scope_of(data, None, None), fitted.Settings(), 0)
    target = CrossFitted("logged", lambda fold, steps: data.actions[steps], question, parallel=False)
    steps = question.sample(7)
    np.testing.assert_array_equal(target.choices(1, steps=steps)[:, 0], data.actions[steps])
