"""Optimisers and schedules that a user passes in."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct

import offrl
from offrl.algos.config import ValueConfig
from offrl.algos.continuous import iql
from offrl.algos.optim import TrainState
from offrl.algos.settings import with_settings
from tests.helpers import Patience, assert_same, failing, patience_log, train

DATA = patience_log()


@pytest.mark.parametrize(
    ("optimizer", "rate", "expected"),
    [
        ("sgd", 0.1, [10 - 0.1 * (2 + 0.5 * 10), 9.3 - 0.1 * (2 + 0.5 * 9.3)]),
        (optax.sgd, lambda step: 0.1 * step, [10, 9.3]),
        (optax.inject_hyperparams(optax.sgd), 0.1, [9.3, 9.3 - 0.1 * (2 + 0.5 * 9.3)]),
        (optax.sgd(0.5), 0.1, [9, 8]),
        ("adam", lambda step: 0.1 * step, [10, 10 - 0.1 * (1 + 0.5 * 10)]),
    ],
)
def test_two_steps_by_hand(optimizer, rate, expected):
    state = TrainState.create(jnp.float32(10), optimizer)
    for value in expected:
        state = state.step(jnp.float32(2), rate, weight_decay=0.5)
        assert state.params == pytest.approx(value, abs=1e-4)


def test_a_restated_default_keeps_its_range_and_stays_static():
    @struct.dataclass
    class Config(ValueConfig):
        batch_size: int = 7
        discount: float = 0.5

    assert [leaf for leaf in jax.tree.leaves(Config()) if leaf in (7, 0.5)] == [0.5]
    with pytest.raises(offrl.OffrlError, match=r"must lie in \[0, 1\]"):
        with_settings(Config(), {"discount": 2})


def test_a_run_with_its_own_optimiser_and_schedule_resumes_opens_and_is_fine_tuned(tmp_path):
    def config(rate=1e-2):
        return {"optimizer": optax.lion, "learning_rate": optax.linear_schedule(rate, 0, 8)}

    whole = train("bc", DATA, 16, given := config(), env=Patience, eval_every=8)
    with pytest.warns(offrl.OffrlWarning, match="Interrupted at step 8"):
        train("bc", DATA, 16, given, env=failing(Patience, 0), eval_every=8, workdir=tmp_path)
    halfway = offrl.load_run(tmp_path).states[0].actor.params
    assert_same(halfway, whole.states[0].actor.params)  # the schedule has reached 0
    with pytest.raises(offrl.OffrlError, match="the algorithm's code"):
        train("bc", DATA, 16, config(1e-3), env=Patience, workdir=tmp_path)
    assert_same(train("bc", DATA, 16, given, env=Patience, workdir=tmp_path).states, whole.states)
    np.testing.assert_array_equal(offrl.load_policy(tmp_path / "policies/0").act([0, 0]), whole.policies[0].act([0, 0]))

    options = {"old_data": DATA, "round_updates": 8, "progress": False}
    with pytest.raises(offrl.OffrlError, match="give it again in config"):
        offrl.finetune(tmp_path, DATA, 8, **options)
    tuned = offrl.finetune(tmp_path, DATA, 8, config={"optimizer": "adam", "learning_rate": 1e-9}, **options)
    assert tuned.states[0].actor.moments.count == 8
    assert_same(tuned.states[0].actor.params, halfway, 1e-6)
    # The schedule begins again, where it would otherwise stay at 0.
    again = offrl.finetune(whole, DATA, 8, **options).states[0].actor
    assert again.moments[0] == 8
    assert optax.tree.norm(optax.tree.sub(again.params, halfway)) > 0.01
    with pytest.raises(offrl.OffrlError, match="numbers or names"):
        offrl.sweep(["bc"], ["demo/pendulum"], tmp_path / "grid", {"optimizer": [optax.lion]})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"optimizer": "lionn"}, "did you mean 'lion'"),
        ({"optimizer": 3}, "cannot take a step"),
        ({"optimizer": optax.lbfgs()}, "from gradients alone"),
        ({"actor_learning_rate": lambda step: 1e-3 if step < 5 else 1e-4}, "must map a step to one rate"),
        ({"optimizer": optax.sgd(0.1), "actor_learning_rate": 0.5}, "actor_learning_rate has no effect"),
    ],
)
def test_what_cannot_work_is_refused(config, message):
    with pytest.raises(offrl.OffrlError, match=message):
        train("iql", DATA, config=config)


def test_a_copy_of_iql_changes_each_loss_in_that_one_file(tmp_path):
    source = Path(iql.__file__).read_text(encoding="utf-8")
    for name, value in {"value": 1, "actor": 2, "critic": 3}.items():
        ending = f'    return loss, {{"{name}_loss"'
        assert source.count(ending) == 1
        source = source.replace(ending, f"    loss = 0 * loss + {value}\n{ending}")
    (tmp_path / "mine.py").write_text(source, encoding="utf-8")
    row = train(tmp_path / "mine.py", DATA, 8).rows[0]
    assert (row["value_loss"], row["actor_loss"], row["critic_loss"]) == (1, 2, 3)
