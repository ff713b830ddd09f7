import json

import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import offrl
from offrl.algos.continuous import td3_bc
from offrl.cli import main
from tests.helpers import Patience, assert_same, failing, patience_log, train

OLD = patience_log()
QUIET = {"progress": False, "round_updates": 8, "episodes": 1}


def new_log(**changes):
    arrays = {"observations": np.full((4, 2), 50.0), "actions": np.full((4, 1), 75.0), "rewards": np.full(4, 40.0)}
    return offrl.Dataset.from_arrays(**arrays | changes, terminals=np.ones(4))


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    offrl.collect("random", Patience, output=folder / "log")
    return train("td3_bc", offrl.load(folder / "log"), seeds=2, workdir=folder / "run"), folder / "run"


def test_batches_mix_in_the_set_ratio_and_the_old_units():
    class Spy:
        Config, init, act, acting_params = td3_bc.Config, td3_bc.init, td3_bc.act, td3_bc.acting_params

        def update(state, batch, key, config):
            return state, {"new": (batch.observations[:, 0] > 10).mean(), "largest": jnp.max(batch.rewards)}

    run = train(Spy, OLD)
    last = offrl.finetune(run, new_log(), 8, new_share=0.25, **QUIET).history.iloc[-1]
    assert last["new"] == 0.25
    assert last["largest"] == approx(40 / np.sqrt(np.mean(OLD.rewards**2)))


def test_it_goes_on_from_the_same_optimisers_and_leaves_the_run_alone(parent):
    run, folder = parent
    tuned = offrl.finetune(folder, new_log(), 8, config={"alpha": 1.0}, **QUIET)
    assert [state.critics.moments.count for state in tuned.states] == [16 + 8] * 2
    assert tuned.policies[0].config.alpha == 1
    assert_same(tuned.blueprint.codec, run.blueprint.codec)
    assert_same(tuned.states, offrl.finetune(run, new_log(), 8, config={"alpha": 1.0}, **QUIET).states)
    assert_same(offrl.load_run(folder).states, run.states)


def test_online_it_resumes_exactly(parent, tmp_path):
    def online(**options):
        return offrl.finetune(parent[0], steps=32, **{"env": Patience, "eval_every": 16} | QUIET | options)

    with pytest.warns(offrl.OffrlWarning, match="Interrupted at step 16"):
        online(env=failing(Patience, 2 * 16), workdir=tmp_path)
    resumed = online(workdir=tmp_path)
    assert_same(resumed.states, online().states)
    assert [len(replay) for replay in offrl.load_run(tmp_path).replays] == [32, 32]
    with pytest.raises(offrl.OffrlError, match="new_share"):
        online(workdir=tmp_path, new_share=0.25)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing new to learn from"),
        ({"data": new_log(), "new_share": 0}, "new_share must lie"),
        ({"data": new_log(rewards=None)}, "needs rewards"),
        ({"data": new_log(observations=np.zeros((4, 3)))}, "does not fit the policy"),
        ({"data": new_log(actions=[0, 1, 0, 1])}, "does not fit the policy"),
        ({"data": "log.h5"}, "open it with offrl.load"),
        ({"env": "CartPole-v1"}, "does not fit"),
        ({"data": new_log(), "config": {"hidden_sizes": (8,)}}, "hidden_sizes shaped what was learned"),
        ({"data": new_log(), "config": {"reward_scale": 2.0}}, "reward_scale shaped what was learned"),
    ],
)
def test_a_mistake_is_named(parent, options, message):
    with pytest.raises(offrl.OffrlError, match=message):
        offrl.finetune(parent[0], **options, **QUIET)


def test_its_own_workdir_is_never_overwritten(parent):
    with pytest.raises(offrl.OffrlError, match="choose another workdir"):
        offrl.finetune(parent[1], new_log(), 16, workdir=parent[1], **QUIET)


def test_a_log_that_is_gone_is_asked_for(tmp_path):
    train("td3_bc", OLD, seeds=2, workdir=tmp_path)
    with pytest.raises(offrl.OffrlError, match="give one as old_data"):
        offrl.finetune(tmp_path, new_log(), **QUIET)
    assert offrl.finetune(tmp_path, new_log(), 8, new_share=1, **QUIET).step == 8


def test_the_command(parent, tmp_path, capsys):
    new_log(next_observations=np.zeros((4, 2))).save(tmp_path / "new")
    folders = [f"--run={parent[1]}", f"--dataset={tmp_path / 'new'}", f"--workdir={tmp_path / 'tuned'}"]
    main(["finetune", *folders, "--steps=8", "--config.alpha=1", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert (result["step"], result["config"]["alpha"], result["finetunes"]["new_share"]) == (8, 1, 0.5)


@pytest.mark.long
@pytest.mark.parametrize("algo", ["sac", "td3"])
def test_with_no_log_it_learns_online(algo):
    run = train(algo, None, 1500, {"target_rate": 0.05}, env=Patience, round_updates=100)
    assert run.returns[0] > 0.5
    assert len(run.replays[0]) == 1000 + 1500
