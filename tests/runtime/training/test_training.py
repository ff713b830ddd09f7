import logging
import sys
import types

import jax
import numpy as np
import pytest

import offrl
from offrl import OffrlError, OffrlWarning
from offrl.algos import registry
from offrl.runtime.devices import compiling, layout
from offrl.runtime.loop import population, progress
from offrl.runtime.training.result import Score
from tests.helpers import Patience, assert_same, patience_log, seven_rows, train
from tests.runtime import toy

DATA = patience_log()


def test_nothing_is_written_without_a_workdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train(toy, DATA, env=Patience)
    assert [axes.get_title() for axes in run.plot().axes] == ["return", "loss", "q_mean"]
    assert not list(tmp_path.iterdir())


def test_evaluation_and_block_size_never_change_what_is_learned():
    runs = [train("bc", DATA, 40, env=Patience, eval_every=every) for every in (3, 40)]
    assert [run.history["return"].notna().sum() for run in runs] == [5, 1]
    assert_same(runs[0].states, runs[1].states)
    assert_same(train("bc", DATA, 40, round_updates=25).states, runs[0].states, 1e-6)


def test_one_compilation_and_a_transfer_per_block(caplog, monkeypatch):
    transfers, fetch = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda tree: transfers.append(1) or fetch(tree))
    read = population.Population.stopped_at
    monkeypatch.setattr(population.Population, "stopped_at", lambda *given: transfers.append(1) or read(*given))
    rng = np.random.default_rng(0)
    data = offrl.Dataset.from_arrays(rng.normal(size=(10_000, 17)), rng.normal(size=(10_000, 6)))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        train("bc", data, 1000, {"batch_size": 256}, round_updates=None, sweep={"learning_rate": [1e-3, 1e-4]})
    assert sum(record.getMessage().startswith("Compiling jit(run)") for record in caplog.records) == 1
    assert len(transfers) == 10 + 10  # the metrics of each block, and the diagnostics of each tenth


def test_a_sweep_member_matches_its_setting_trained_alone():
    run = train("bc", DATA, seeds=2, seed=5, sweep={"learning_rate": [1e-3, 1e-2]}, env=Patience)
    assert [(member.seed, member.settings["learning_rate"]) for member in run.members] == [
        (5, 1e-3),
        (6, 1e-3),
        (5, 1e-2),
        (6, 1e-2),
    ]
    assert_same(run.states[3], train("bc", DATA, config={"learning_rate": 1e-2}, seed=6).states[0], 1e-5)
    assert run.policies[3].config.learning_rate == 1e-2
    assert [score.returns for score in run.scores] == [tuple(run.returns[:2]), tuple(run.returns[2:])]


def test_the_accelerator_layout_learns_the_same_and_keeps_its_cond(monkeypatch):
    sequential = train("td3_bc", DATA, 8, seeds=3)
    of, programs, compile_ = layout.Layout.of, [], layout.Layout.compile
    monkeypatch.setattr(layout.Layout, "of", lambda members, *_: layout.Layout(of(members).mesh, members, 2, True))
    monkeypatch.setitem(compiling.FOR_ROUNDS, "cpu", {"xla_no_such_option": "1", **compiling.FOR_ROUNDS["gpu"]})

    def recording(self, *arguments):
        compiled = compile_(self, *arguments)
        return lambda *inputs: programs.append(str(compiled.trace(*inputs).jaxpr)) or compiled(*inputs)

    monkeypatch.setattr(layout.Layout, "compile", recording)
    assert_same(train("td3_bc", DATA, 8, seeds=3).states, sequential.states, 1e-5)
    assert " cond[" in programs[0]


def test_members_spread_over_the_devices():
    placed = layout.Layout.of(3).place([np.float32(member) for member in range(3)])
    assert [shard.data.tolist() for shard in placed.addressable_shards] == [[0, 1], [2, 0]]


def test_a_non_finite_loss_stops_one_member_at_its_last_good_state():
    with pytest.warns(OffrlWarning, match=r"Member 0 \(seed 0, breaks_at 20.0\) stopped.* step 16"):
        run = train(toy, DATA, 40, sweep={"breaks_at": [20, 99]})
    assert [member.stopped_at for member in run.members] == [16, None]
    assert_same(run.states, [train(toy, DATA, 16).states[0], train(toy, DATA, 40).states[0]], 1e-7)


def test_a_q_above_what_rewards_allow_is_named():
    data = offrl.Dataset.from_arrays(range(10), np.linspace(0, 1, 10), [0] + [1] * 9)
    with pytest.warns(OffrlWarning, match="allow at most 100"):
        run = train(toy, data, config={"inflation": 1e4})
    assert "overestimating" in run.notes[-1]


def test_ctrl_c_keeps_the_partial_run(monkeypatch, ctrl_c):
    advance = population.Population.advance

    def interrupted(self, updates):
        if self.step == 8:
            ctrl_c()
        return advance(self, updates)

    monkeypatch.setattr(population.Population, "advance", interrupted)
    with pytest.warns(OffrlWarning, match="Interrupted at step 16 of 80"):
        run = train(toy, DATA, 80)
    assert (run.interrupted, run.states[0].step, len(run.policies)) == (True, 16, 1)


def test_the_score_is_the_last_evaluation_not_the_best():
    payments = iter([5, 5, 45, 45, 20, 20])

    class Scripted(Patience):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, next(payments), *rest

    run = train(toy, DATA, 24, env=Scripted, eval_every=8, reference_scores=(20, 60))
    assert run.history["return"].tolist() == [10, 90, 40]
    assert (run.returns, run.scores[0].normalized) == ([40], 50)


def test_scores_over_seeds():
    score = Score.of([10, 20, 30, 40, 50])
    assert (score.mean, score.std, score.high - score.mean) == pytest.approx((30, 15.81, 19.63), abs=0.005)
    assert "no reference scores" in str(score)
    assert Score.of([1580], (-20, 3180)).normalized == 50


def test_explicit_settings_win_over_a_preset():
    config = registry.make_config(registry.resolve("iql", "continuous"), "antmaze", {"expectile": 0.8}, steps=50)
    assert (config.expectile, config.beta, config.total_steps) == (0.8, 10, 50)


def test_log_files_get_lines_and_wandb_gets_rows(capsys, monkeypatch):
    logged = []
    handle = types.SimpleNamespace(log=lambda values, step: logged.append((step, *values)), finish=lambda: None)
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=lambda **_: handle))
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    train(toy, DATA, progress=True, wandb="project")
    assert logged == [(step, "loss/member_0", "q_mean/member_0") for step in (8, 16)]
    printed = capsys.readouterr().err
    assert "toy: step 8/16" in printed
    assert "\r" not in printed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algo": "iqll"}, "did you mean 'iql'"),
        ({"algo": "td3_bc", "data": patience_log(discrete=True)}, "does not take discrete actions"),
        ({"algo": types.SimpleNamespace(Config=toy.Config)}, "lacks init, update, act"),
        ({"config": {"expectil": 0.9}}, "did you mean 'expectile'"),
        ({"config": {"expectile": 1.5}}, r"must lie in \(0, 1\)"),
        ({"config": {"batch_size": 2.5}}, "whole number"),
        ({"config": {"hidden_sizes": 64}}, "must be a list"),
        ({"config": {"precision": "half"}}, "Unknown precision"),
        ({"preset": "maze"}, "Unknown preset of iql"),
        ({"sweep": {"batch_size": [8, 16]}}, "cannot be swept"),
        ({"sweep": {"beta": 3}}, "list of values"),
        ({"sweep": [{"beta": 3}]}, "dict of lists"),
        (
            {"algo": "sarsa", "data": offrl.Dataset.from_arrays([0, 5, 2], [0] * 3, [1] * 3, None, None, [1, 6, 3])},
            "in order",
        ),
        ({"steps": 0}, "steps must be"),
        ({"seeds": 10**9}, "1 to 4096 members"),
        ({"env": "Pendulum-v1"}, r"does not fit: its observations have shape \(3,\)"),
        ({"env": lambda: Patience(discrete=True)}, "does not fit: its actions"),
        ({"env": "Pendulun-v1"}, "Cannot make the environment"),
        ({"env": Patience()}, "give an id or a factory"),
        ({"data": None}, "nothing to learn from"),
        ({"data": None, "env": Patience}, "give it a dataset"),
        ({"data": offrl.Dataset.from_arrays(**seven_rows() | {"rewards": None})}, "iql needs rewards"),
        ({"data": offrl.Dataset.from_arrays([0], [0], [1])}, "nothing to learn from"),
    ],
)
def test_mistakes_are_refused_before_anything_compiles_or_is_written(change, message, tmp_path, caplog):
    with jax.log_compiles(), pytest.raises(OffrlError, match=message):
        train(**{"algo": "iql", "data": DATA, "workdir": tmp_path / "run"} | change)
    assert not any("Compiling" in record.getMessage() for record in caplog.records)
    assert not list(tmp_path.iterdir())
