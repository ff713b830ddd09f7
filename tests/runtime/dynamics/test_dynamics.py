"""Fitting, saving and reusing a model."""

import dataclasses
import json

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import offrl
from offrl import OffrlError
from offrl.algos.model_based import gaussian
from offrl.cli import main
from offrl.data.codec import Codec
from offrl.data.table import Table
from offrl.envs import terminations
from offrl.envs.terminations import Bounds
from offrl.nets import Network
from offrl.runtime.dynamics import fitting
from offrl.runtime.loop.population import Population
from tests.algos.model_based.models import TINY, drift_log, drift_model
from tests.helpers import assert_same, seven_rows, train

PLACES, ACTIONS = np.array([[480.0], [530], [575]]), np.array([[2.5], [4.0], [4.8]])
QUICK = {"rollouts": 16, "horizon": 2}


def past_500(observations):
    return observations[:, 0] > 500


@pytest.fixture
def saved(tmp_path):
    drift_model().save(tmp_path / "model")
    return tmp_path / "model"


def test_the_likelihood():
    class Fixed(Network):
        def __call__(self, inputs):
            return jnp.array([[1.0, 0]]), jnp.log(jnp.array([[4.0, 1]]))

    member = Fixed(None, {"floor": jnp.array([-3.0]), "ceiling": jnp.array([1.0])})
    loss = gaussian.loss(member, None, jnp.array([[5.0, 99]]), jnp.array([[True, False]]))
    np.testing.assert_allclose(loss, (16 / 4 + np.log(4)) / 2 + 0.04, rtol=1e-6)


def test_a_member_draws_only_from_its_own_bootstrap_sample():
    rows = gaussian.Rows.where(np.arange(3000) % 3 == 0)
    data = (jnp.arange(3000),), jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], rows)

    def drawn(seed, key):
        config = gaussian.Config(model_batch_size=20_000, seed=seed)
        return set(gaussian.sample(data, {}, jax.random.key(key), config)[0].tolist())

    assert drawn(0, 0) == drawn(0, 1) <= set(range(0, 3000, 3))
    # A sample with replacement has 1 - 1/e of the rows, and two have the square of that in common.
    assert (len(drawn(0, 0)), len(drawn(0, 0) & drawn(1, 0))) == pytest.approx((632, 400), abs=40)


def test_an_interrupted_fit_resumes_exactly(tmp_path, monkeypatch, ctrl_c):
    config, advance, starts = QUICK | TINY | {"model_steps": 400}, Population.advance, []

    def counted(self, updates):
        starts.append(self.step)
        if len(starts) == 1:
            ctrl_c()
        return advance(self, updates)

    whole = train("mopo", drift_log(), config=config)
    monkeypatch.setattr(Population, "advance", counted)
    with pytest.raises(KeyboardInterrupt):
        train("mopo", drift_log(), config=config, workdir=tmp_path)
    assert_same(train("mopo", drift_log(), config=config, workdir=tmp_path).states, whole.states)
    assert starts[:3] == [0, 200, 0]  # the members go on from their first epoch, and then the classifier begins
    assert [path.name for path in (tmp_path / "prepared").iterdir()] == ["0"]
    starts.clear()
    with pytest.raises(KeyboardInterrupt):  # in its only round
        offrl.fit_dynamics(drift_log(), TINY | {"model_steps": 200}, progress=False)


def test_it_predicts_in_the_logs_units_and_learns_where_episodes_end():
    dynamics = drift_model()
    predicted, report = dynamics.step(PLACES, ACTIONS), dynamics.report
    np.testing.assert_allclose(predicted.next_observations[:, 0], [475, 540, 593], atol=1)
    np.testing.assert_allclose(predicted.rewards, [3400, 3650, 3875], atol=15)
    assert predicted.terminals.tolist() == [False, False, True]
    assert set(dynamics.model.elites.tolist()) == set(np.argsort(dynamics.model.errors)[:2].tolist())
    assert 0.08 < report.steps / len(drift_log()) < 0.11
    assert report.errors[0] < report.errors[4] < report.drifts[4] / 20
    assert report.endings_caught > 0.8 * report.endings > 0
    assert f"{report.endings_caught} of {report.endings} endings" in str(report)
    assert len(report.plot().axes) == 2


def test_the_report_shows_a_world_that_has_changed():
    changed = dataclasses.replace(drift_log(), actions=7 - drift_log().actions)
    assert drift_model().report_on(changed).errors[0] > 20 * drift_model().report.errors[0]


@pytest.mark.parametrize("scaling", [{}, {"observation_scaling": "none", "reward_scale": 3.0, "reward_shift": -7.0}])
def test_a_model_stays_right_under_other_scalers_and_bounds(scaling):
    data = drift_log().take(np.arange(5))
    data = dataclasses.replace(data, action_space=dataclasses.replace(data.action_space, low=(-4.0,)))
    codec = Codec.fit(data, **scaling)[0]
    batch = jax.jit(Table.read)(Table.from_dataset(data, codec), np.arange(len(data)))
    means = jax.jit(drift_model().for_codec(codec).forecast)(batch.observations, batch.actions).means
    for predicted, logged in ((means[:, 0], batch.rewards), (means[:, 1], batch.next_observations[:, 0])):
        assert np.abs(predicted - logged).max() < 0.1 * np.std(logged)


def test_a_saved_model_is_the_same(saved):
    loaded = offrl.load_dynamics(saved)
    assert (loaded.hash, loaded.report, loaded.config) == (
        drift_model().hash,
        drift_model().report,
        drift_model().config,
    )
    assert_same(loaded.step(PLACES, ACTIONS), drift_model().step(PLACES, ACTIONS))


def test_a_rule_replaces_the_learned_termination(saved):
    for rule, expected in ((past_500, [False, True, True]), (Bounds({0: (500, np.inf)}), [True, False, False])):
        ruled = offrl.load_dynamics(saved, rule)
        assert ruled.step(PLACES, ACTIONS).terminals.tolist() == expected
        assert ruled.hash != drift_model().hash
    offrl.load_dynamics(saved, past_500).save(saved)
    with pytest.raises(OffrlError, match="give it again"):
        offrl.load_dynamics(saved)


@pytest.mark.parametrize(("env", "rule"), [("Hopper-v5", terminations.HOPPER), ("Walker2d-v5", terminations.WALKER)])
def test_declared_rules_are_the_simulators(env, rule):
    pytest.importorskip("mujoco")
    data = offrl.collect("random", env, 8)
    low, high = rule.limits(data.observations.shape[1])
    alive = (low < data.next_observations) & (data.next_observations < high)
    np.testing.assert_array_equal(~alive.all(-1), data.terminals)


def test_discrete_actions_masks_and_chance_endings_are_learned():
    # "up" adds 1 and may not be taken from 2 on. "quit" ends half of the episodes, whose last state is not logged.
    rng, rows = np.random.default_rng(0), []
    for _ in range(500):
        place, ended = 0, False
        while not ended:
            up = place < 2 and rng.random() < 0.7
            rows.append(([float(place)], "up" if up else "quit", float(up), ended := not up and rng.random() < 0.5))
            place += up
    places, actions, rewards, terminals = map(np.array, zip(*rows, strict=True))
    masks = np.column_stack([np.ones(len(rows), bool), places[:, 0] < 2])
    data = offrl.Dataset.from_arrays(places, actions, rewards, terminals, action_masks=masks)
    dynamics = offrl.fit_dynamics(data, TINY, progress=False)
    predicted = dynamics.step(np.ones((1000, 1)), ["up", "quit"] * 500)
    np.testing.assert_allclose(predicted.next_observations.reshape(-1, 2).mean(0), [2, 1], atol=0.05)
    np.testing.assert_allclose(predicted.terminals.reshape(-1, 2).mean(0), [0, 0.5], atol=0.12)
    model = dynamics.for_codec(Codec.fit(data, observation_scaling="none")[0])
    step = jax.jit(model.step)(jnp.array([[0.0], [1.0]]), jnp.array([1, 1]), jax.random.key(0))
    assert step.next_action_masks.tolist() == [[True, True], [True, False]]


def test_a_given_model_is_used_identifies_the_run_and_serves_fine_tuning(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "fit", None)
    options = {"config": QUICK, "workdir": tmp_path / "run"}
    ruled = offrl.load_dynamics(saved, past_500)
    run = train("mopo", drift_log(), dynamics=ruled, **options)
    assert run.blueprint.config.model_members == 3
    with pytest.raises(OffrlError, match="differs in the dynamics model"):
        train("mopo", drift_log(), dynamics=saved, **options)
    with pytest.raises(OffrlError, match="was given a dynamics model"):
        offrl.finetune(run, drift_log(), 8)
    tuned = offrl.finetune(run, drift_log().take([0, 1]), 8, dynamics=ruled, round_updates=8, progress=False)
    assert tuned.states[0].critics.moments.count == 24


def test_the_command(tmp_path, capsys):
    data = drift_log()
    with h5py.File(tmp_path / "log.h5", "w") as file:
        names = "observations", "actions", "rewards", "terminals", "timeouts", "next_observations"
        file.update({name: getattr(data, name) for name in names})
    settings = [f"--config.{name}={value}" for name, value in TINY.items()]
    arguments = f"--dataset={tmp_path / 'log.h5'}", "--action_bounds=2,5", f"--output={tmp_path / 'model'}"
    main(["fit_dynamics", *arguments, *settings, "--json"])
    assert json.loads(capsys.readouterr().out)["report"] == dataclasses.asdict(drift_model().report)
    assert offrl.load_dynamics(tmp_path / "model").hash == drift_model().hash


def flat(observations, actions=None, **options):
    rows = len(observations)
    actions = np.linspace(2, 5, rows)[:, None] if actions is None else actions
    return offrl.Dataset.from_arrays(observations, actions, np.ones(rows), **options)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (offrl.Dataset.from_arrays(**seven_rows()), {}, "needs 10 transitions"),
        (offrl.Dataset.from_arrays(**seven_rows() | {"rewards": None}), {}, "has none"),
        (flat(np.zeros((20, 8, 8), np.uint8)), {}, "use a model-free method"),
        (flat(np.arange(20), observation_categories=20), {}, "use certainty_equivalent"),
        ("log.h5", {}, "must be a Dataset"),
        (None, {"config": {"members": 3}}, "model_members"),
        (None, {"termination": "hopper"}, "must be Bounds or a function"),
        (None, {"termination": terminations.HOPPER}, "name the coordinate 1"),
        (None, {"termination": Bounds({0: (1, 0)})}, "low < high"),
        (None, {"termination": lambda x: x > 0}, "one boolean for each"),
        (None, {"termination": lambda x: np.asarray(x)[:, 0] > 0}, "write it in jax.numpy"),
        (None, {"worlds": [0, 1]}, "a label for each of 300"),
        (None, {"worlds": np.arange(300)}, "needs an elite"),
    ],
)
def test_what_cannot_be_fitted_is_refused(data, options, message):
    with pytest.raises(OffrlError, match=message):
        offrl.fit_dynamics(drift_log() if data is None else data, progress=False, **options)


@pytest.mark.parametrize(
    ("algo", "data", "config", "message"),
    [
        ("iql", None, {}, "iql uses no dynamics model"),
        ("mopo", None, {"model_members": 20}, "fitted with model_members 3"),
        ("mopo", None, {"frame_stack": 2}, "without a frame stack"),
        ("mopo", flat(np.zeros((20, 2))), {}, r"one observation of numbers, shape \(1,\)"),
        ("mopo", flat(np.zeros((20, 1)), np.zeros(20, int)), {}, "its actions are continuous"),
        ("mpc", None, {}, "holds no code"),
    ],
)
def test_a_model_is_refused_where_it_does_not_belong(saved, algo, data, config, message):
    with pytest.raises(OffrlError, match=message):
        train(algo, data or drift_log(), config=config, dynamics=offrl.load_dynamics(saved, past_500))
