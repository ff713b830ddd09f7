"""`auto`: its losses by hand, what it reads from a log, and what it learns where the answer is known."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import offrl
from offrl.algos.continuous import auto as continuous
from offrl.algos.discrete import auto as discrete
from offrl.data import Batch
from offrl.nets.distributions import ClippedNormal
from tests.helpers import patience_log, seven_rows, train


def learned(data, **options):
    return offrl.train("auto", data, progress=False, **options).policies[0]


@pytest.mark.parametrize(("scatter", "length"), [(0.04, 0.02), (0.1, 0.03), (0.25, 0.04), (0.6, 0.432)])
def test_the_shift_follows_the_scatter(scatter, length):
    assert continuous.shift_length(scatter, continuous.Config()) == pytest.approx(length)


@pytest.mark.parametrize("units", [1, 100])
def test_the_actor_regresses_on_shifted_actions(units):
    batch = Batch(jnp.array([[1.0], [-7.0]]), jnp.array([[0.2], [-0.2]]), None, None, None)

    def loss(actions):
        return continuous.actor_loss(
            lambda _: ClippedNormal(actions, 1.0), lambda s, a: units * (s * a).T, batch, continuous.Config()
        )

    # The slopes 1 and -7 have a root mean square of 5, and the shift is 0.16 of a scatter of 0.2.
    targets = np.array([[0.2 + 0.032 / 5], [-0.2 - 0.032 * 7 / 5]])
    value, gradient = jax.value_and_grad(loss)(jnp.zeros((2, 1)))
    assert value == pytest.approx(np.square(targets).mean())
    np.testing.assert_allclose(gradient, -targets, rtol=1e-5)


def test_a_rare_action_pays_a_penalty_and_an_unsupported_one_is_out():
    def behaviour(observations, masks):
        return dataclasses.make_dataclass("Clone", ["probs"])(jnp.array([[0.81, 0.16, 0.01]]))

    params = discrete.Params(behaviour, lambda _: jnp.array([[[1.0, 2, 9]], [[3.0, 4, 9]]]), 0.98)
    scores = discrete.scores(params, None, None, discrete.Config(caution=0.36))[0]
    np.testing.assert_allclose(scores[:2], [2 - 0.4, 3 - 0.9], rtol=1e-5)
    assert scores[2] < -1e9


def test_it_says_what_it_chose_and_the_user_has_the_last_word():
    run = train("auto", patience_log(), config={"discount": 0.5})
    assert (run.step, run.blueprint.config.discount) == (16, 0.5)
    assert run.blueprint.config.relative_shift == 0.76
    assert run.notes[-1].startswith("auto chose 4,000 updates")
    assert run.notes[-1].endswith("Your own settings and steps replace these.")


def test_its_choice_ignores_names_and_units():
    data = offrl.load("demo/pendulum")
    other = offrl.Dataset.from_arrays(
        1000 * data.observations + 5,
        3 * data.actions + 10,
        100 * data.rewards,
        timeouts=data.timeouts,
        next_observations=1000 * data.next_observations + 5,
        name="suite/hopper-medium",
    )
    assert continuous.choose_settings(other) == continuous.choose_settings(data)


def test_shuffled_rows_get_one_step_targets():
    data, order = offrl.load("demo/pendulum"), np.random.default_rng(0).permutation(2000)
    columns = {name: getattr(data, name)[order] for name in ("observations", "next_observations", "actions", "rewards")}
    config = train("auto", offrl.Dataset.from_arrays(**columns, terminals=np.zeros(2000, bool))).blueprint.config
    assert (config.n_step, config.return_weight) == (1, 0)
    assert config.relative_shift < 0.3


@pytest.mark.parametrize("episodes", [[0], [0, 1], [0, 1, 2]])
def test_a_handful_of_rows_is_enough_to_choose(episodes):
    choice = continuous.choose_settings(offrl.Dataset.from_arrays(**seven_rows()).take(episodes))
    assert np.isfinite(list(choice.settings.values())).all()


def test_it_takes_a_rare_action_that_always_pays():
    rng = np.random.default_rng(0)
    observations, actions = rng.normal(size=(2000, 4)), (rng.random(2000) < 0.2).astype(int)
    data = offrl.Dataset.from_arrays(observations, actions, actions, np.ones(2000, bool))
    assert learned(data).act(rng.normal(size=(500, 4))).mean() > 0.99


@pytest.mark.long
@pytest.mark.parametrize("kind", ["discrete", "continuous"])
def test_it_passes_over_a_gamble_that_made_the_best_episodes(kind):
    rng, rows = np.random.default_rng(0), 20_000
    observations = np.c_[np.arange(rows) % 10, rng.normal(size=rows)]
    bets = rng.integers(2, size=rows) if kind == "discrete" else rng.random(rows)
    rewards = 0.5 * (1 - bets) + 25 * bets * (rng.random(rows) < 0.01)
    data = offrl.Dataset.from_arrays(observations, bets, rewards, observations[:, 0] == 9)
    assert bets.reshape(-1, 10)[np.argsort(data.returns)[-80:]].mean() > 0.5
    assert learned(data).act(observations).mean() < 0.1


@pytest.mark.long
def test_other_units_give_the_same_policy():
    data = patience_log()
    observations, actions = 50 * data.observations - 3, data.actions / 25 + 1
    other = offrl.Dataset.from_arrays(observations, actions, 100 * data.rewards, data.terminals, action_bounds=(1, 5))
    first = learned(data).act([0, 0])
    assert first > 90
    assert 25 * (learned(other).act([-3, -3]) - 1) == pytest.approx(first, abs=2)


@pytest.mark.long
def test_it_joins_pieces_into_a_route():
    data = offrl.load("suite/maze-stitch")
    assert offrl.evaluate(learned(dataclasses.replace(data, env=None)), data.env).mean() >= 0.9
