"""Fine-tuning lets the values learn the new steps before the actor follows them."""

import json

import jax
import jax.numpy as jnp
import pytest
from pytest import approx  # noqa: PT013

import offrl
from offrl.algos import registry
from offrl.algos.continuous import sac
from offrl.algos.discrete import dqn, qr_dqn
from offrl.data import Spec
from offrl.runtime.loop.warmup import Warmup
from tests.helpers import Patience, assert_same, failing, patience_log, train

DATA = patience_log()
QUIET = {"progress": False, "round_updates": 8, "episodes": 1}


@pytest.fixture(scope="module")
def parent():
    return train("td3_bc", DATA)


def zeros(name, kind="continuous"):
    algorithm = registry.resolve(name, kind)
    config = registry.make_config(algorithm, values={"hidden_sizes": (2,)})
    shapes = jax.eval_shape(lambda: algorithm.init(jax.random.key(0), Spec((1,), 1), config))
    return algorithm, jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


def moved(name, step):
    """The state, after an update that would add 1 to all of it."""
    algorithm, state = zeros(name)
    return Warmup(10).shortened(algorithm, step, state, jax.tree.map(lambda leaf: leaf + 1, state))


def size(part):
    (value,) = {float(leaf.ravel()[0]) for leaf in jax.tree.leaves(part)}
    return approx(value)


@pytest.mark.parametrize(("step", "share"), [(0, 0), (9, 0), (19, 0.5), (29, 1), (500, 1)])
def test_the_actor_and_the_temperature_wait_and_then_speed_up(step, share):
    state = moved("sac", step)
    assert size((state.actor.params, state.log_alpha.params)) == share
    assert size((state.critics, state.target_critics, state.actor.moments)) == 1
    for own, rate in {0.01: 0.05 - 0.04 * share, 0.2: 0.2}.items():
        assert Warmup(10).config_at(step, sac.Config(target_rate=jnp.float32(own))).target_rate == approx(rate)


def test_a_clone_has_no_values_to_wait_for():
    assert size(moved("bc", 1).actor.params) == 0.1


@pytest.mark.parametrize("new", [{"env": Patience}, {"data": patience_log(expert=True)}], ids=["online", "log"])
def test_a_short_run_teaches_the_critics_and_keeps_the_policy(parent, new):
    tuned = offrl.finetune(parent, steps=8, **new, **QUIET)
    assert_same(tuned.states[0].actor.params, parent.states[0].actor.params)
    with pytest.raises(AssertionError):
        assert_same(tuned.states[0].critics.params, parent.states[0].critics.params, 1e-4)
    assert any("within its warm-up of 2,000" in note for note in tuned.notes)


@pytest.mark.parametrize("warmup", [8, 0])
def test_it_resumes_exactly_and_an_earlier_run_gets_none(parent, warmup, tmp_path):
    def online(**options):
        return offrl.finetune(parent, steps=32, **{"env": Patience, "eval_every": 16} | QUIET | options)

    with pytest.warns(offrl.OffrlWarning, match="Interrupted at step 16"):
        online(env=failing(Patience, 16), workdir=tmp_path, warmup=warmup)
    if not warmup:
        saved = json.loads((tmp_path / "config.json").read_text())
        del saved["finetunes"]["warmup"]
        (tmp_path / "config.json").write_text(json.dumps(saved | {"release": "offrl 0.7.0"}))
    with pytest.raises(offrl.OffrlError, match="holds a run that differs"):
        online(workdir=tmp_path, warmup=4)
    assert_same(online(workdir=tmp_path, warmup=warmup or None).states, online(warmup=warmup).states)


@pytest.mark.parametrize(("name", "kind"), [("cql", "discrete"), ("auto", "discrete"), ("qt_opt", "continuous")])
def test_a_policy_that_is_greedy_on_its_values_is_not_slowed(name, kind):
    algorithm, state = zeros(name, kind)
    after = jax.tree.map(lambda leaf: leaf + 1, state)
    assert_same(Warmup(10).shortened(algorithm, 0, state, after), after)


@pytest.mark.parametrize(("step", "own", "period"), [(0, 200, 20), (28, 200, 20), (29, 200, 200), (0, 5, 5)])
def test_targets_are_copied_more_often_at_first(step, own, period):
    assert Warmup(10).config_at(step, dqn.Config(target_period=jnp.int32(own))).target_period == period


@pytest.mark.parametrize("config", [dqn.Config(huber=True), qr_dqn.Config()])
def test_but_not_under_a_loss_whose_gradient_is_bounded(config):
    assert Warmup(10).config_at(0, config.replace(target_period=jnp.int32(200))).target_period == 200


def test_a_mistake_is_named(parent):
    with pytest.raises(offrl.OffrlError, match="warmup must be a whole number"):
        offrl.finetune(parent, DATA, warmup=-1)
