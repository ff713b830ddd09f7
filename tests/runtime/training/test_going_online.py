"""Fine-tuning in an environment explores, tells its own steps from the log's, and never returns a worse policy."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import offrl
from offrl.algos.continuous import auto
from offrl.data.sampling import Sampling
from offrl.runtime.training import fallback
from tests.helpers import Patience, assert_same, failing, patience_log, train

QUIET = {"progress": False, "round_updates": 8, "episodes": 2, "env": Patience}


class Drifting:
    """Its one action starts in the middle, and moves by `speed` in each update."""

    @struct.dataclass
    class Config:
        speed: float = 0.0
        batch_size: int = struct.field(pytree_node=False, default=8)

    class State(struct.PyTreeNode):
        params: jnp.ndarray

    def init(key, spec, config):
        return Drifting.State(jnp.zeros(()))

    def sampling(config):
        return Sampling(round_updates=8)

    def update(state, batch, key, config):
        share = jnp.zeros(()) if batch.fresh is None else batch.fresh.mean()
        return Drifting.State(state.params + config.speed), {"fresh": share}

    def act(params, carry, inputs, key, config):
        return jnp.full((len(inputs.observations), 1), params), carry


@pytest.fixture(scope="module")
def parent():
    """At actions of -0.4 and 0.4. An action a returns 0.75 a."""
    return offrl.train(Drifting, patience_log(), 8, sweep={"speed": [-0.05, 0.05]}, **QUIET)


def returns(policies):
    return [offrl.evaluate(policy, Patience, 1).mean() for policy in policies]


def test_a_member_that_fell_gets_its_first_policy_back(parent, tmp_path):
    with pytest.warns(offrl.OffrlWarning, match=r"Member 0 .* fell from a return of -0\.3 to -0\.6"):
        tuned = offrl.finetune(parent, steps=8, workdir=tmp_path, **QUIET)
    again = offrl.finetune(parent, steps=8, workdir=tmp_path, **QUIET)
    saved = [offrl.load_policy(tmp_path / "policies" / name, Drifting) for name in "01"]
    assert returns(saved) == pytest.approx([-0.3, 0.6])
    for run in (tuned, again, offrl.load_run(tmp_path, Drifting)):
        assert run.returns == returns(run.policies) == pytest.approx([-0.3, 0.6])
        assert (run.result["checkpoint"], run.result["chosen_steps"]) == (fallback.CHECKPOINT, [0, 8])
        assert_same(run.states[0], parent.states[0])
        assert run.history["return"].tolist() == returns([run.policy_at(8, 0), run.policy_at(8, 1)])
        assert run.history["return"].tolist() == pytest.approx([-0.6, 0.6])


def test_ctrl_c_during_the_comparison_returns_the_run(parent):
    # Each of two members takes 8 steps, and then plays two episodes of two steps.
    with pytest.warns(offrl.OffrlWarning, match="Interrupted at step 8"):
        tuned = offrl.finetune(parent, steps=8, **QUIET | {"env": failing(Patience, 2 * (8 + 4))})
    assert (tuned.returns, tuned.result["checkpoint"]) == (pytest.approx([-0.6, 0.6]), "last")


def test_a_kill_after_the_fallback_loses_nothing(parent, tmp_path):
    with pytest.warns(offrl.OffrlWarning, match="fell from"):
        result = offrl.finetune(parent, steps=8, workdir=tmp_path, **QUIET).result
    (tmp_path / "result.json").unlink()
    resumed = offrl.finetune(parent, steps=8, workdir=tmp_path, **QUIET)
    assert all(resumed.result[key] == result[key] for key in ("returns", "chosen_steps", "notes"))
    assert returns([resumed.policy_at(8)]) == pytest.approx([-0.6])
    with pytest.raises(offrl.OffrlError, match="holds a run that differs"):
        offrl.finetune(parent, steps=8, workdir=tmp_path, fallback=False, **QUIET)


@pytest.mark.parametrize(
    "options", [{"fallback": False}, {"data": patience_log(expert=True)}], ids=["asked", "offline"]
)
def test_the_last_checkpoint_can_stand(parent, options):
    tuned = offrl.finetune(parent, steps=8, **options, **QUIET)
    assert (tuned.returns, tuned.result["checkpoint"]) == (pytest.approx([-0.6, 0.6]), "last")


@pytest.mark.parametrize(
    ("changes", "fallen"),
    [([-1, -1], True), ([0, 0], False), ([-9], False), ([-4, 1, -3, 2], False), ([-4, -1, -3, 2], True)],
)
def test_a_fall_is_more_than_a_standard_error(changes, fallen):
    # The last two have means of -1 and -1.5, and standard errors of 1.47 and 1.32.
    first = 100.0 * np.arange(len(changes))
    assert fallback.has_fallen(first, first + changes) is fallen


def test_a_batch_marks_the_fresh_steps(parent):
    tuned = offrl.finetune(parent, steps=8, new_share=0.25, fallback=False, **QUIET)
    assert (tuned.history["fresh"].tolist(), parent.history["fresh"].tolist()) == ([0.25] * 2, [0] * 2)


def test_a_greedy_policy_tries_other_actions():
    run = train("dqn", patience_log(discrete=True))
    tuned = offrl.finetune(run, steps=8, fallback=False, **QUIET | {"env": lambda: Patience(discrete=True)})
    assert tuned.replays[0].propensities.max() == pytest.approx(1 - 0.05 / 2)


def test_auto_keeps_less_to_a_log_that_its_own_steps_outnumber(tmp_path):
    config = auto.Config(relative_shift=0.1, critic_weight_decay=2.0)
    assert auto.online_settings(config, 0) == {"relative_shift": 0.1, "critic_weight_decay": 2}
    assert auto.online_settings(config, 0.75) == {"relative_shift": 0.55, "critic_weight_decay": 1}

    run = train("auto", patience_log(episodes=4), config={"relative_shift": 0.1})

    def shift(**options):
        return offrl.finetune(run, steps=8, **QUIET | options).blueprint.config.relative_shift

    assert [shift(workdir=tmp_path), shift(data=run.data), shift(config={"relative_shift": 0.2})] == [0.3, 0.1, 0.2]
    saved = json.loads((tmp_path / "config.json").read_text())
    saved["config"]["relative_shift"] = 0.1
    (tmp_path / "config.json").write_text(json.dumps(saved | {"release": "offrl 0.8.0"}))
    assert shift(workdir=tmp_path) == 0.1
