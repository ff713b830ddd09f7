"""What can be checked of a GPU or a TPU without one."""

import dataclasses
import signal
import threading

import jax
import pandas as pd
import pytest

import offrl
from offrl.runtime.devices import hosts
from offrl.runtime.devices.layout import Layout
from offrl.runtime.loop import rounds
from offrl.runtime.storage import checkpoints
from offrl.runtime.training import learner, overlap
from tests.algos.test_contract import cases
from tests.helpers import patience_log, train

DATA = patience_log()


class Lowered(Exception):
    pass


@pytest.mark.parametrize("case", cases(lambda case: not case.algorithm.solve))
def test_a_round_lowers_for_cuda_and_tpu(case, monkeypatch):
    """As an accelerator runs it: with vmapped members, and bfloat16 products."""

    def compile_round(algorithm, sampler, updates, layout, *rest, original=rounds.compile_round):
        if algorithm.act is None:  # a dynamics model's fit
            return original(algorithm, sampler, updates, layout, *rest)

        def lower(*inputs):
            run = original(algorithm, sampler, updates, dataclasses.replace(layout, vectorised=True), *rest)
            # Exporting refuses a callback to the host, and any call that only a CPU has.
            raise Lowered(jax.export.export(run, platforms=("cuda", "tpu"))(*inputs))

        return lower

    monkeypatch.setattr(rounds, "compile_round", compile_round)
    monkeypatch.setattr(Layout, "of", lambda members, *_, of=Layout.of: of(members, jax.devices()[:1]))
    monkeypatch.setitem(case.settings, "precision", "bfloat16")
    if "model_steps" in case.settings:
        monkeypatch.setitem(case.settings, "model_steps", 1)
    with pytest.raises(Lowered) as caught:
        case.train(8)
    assert caught.value.args[0].platforms == ("cuda", "tpu")
    assert "stablehlo.while" in caught.value.args[0].mlir_module()


def test_only_rounds_that_are_logged_wait_for_the_devices(monkeypatch):
    def transfers(steps):
        counts = {"to the host": 0, "to the devices": 0}

        def counted(name, function):
            return lambda *arguments: counts.update({name: counts[name] + 1}) or function(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(hosts, "whole", counted("to the host", hosts.whole))
            patch.setattr(hosts, "put", counted("to the devices", hosts.put))
            train("iql", DATA, steps, log_every=steps, eval_every=steps)
        return counts

    assert transfers(16) == transfers(800)
    assert min(transfers(16).values()) > 0


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    moved_on = threading.Event()

    def save(*arguments, original=checkpoints.save):
        assert moved_on.wait(60)
        original(*arguments)

    monkeypatch.setattr(checkpoints, "save", save)
    options = {"checkpoint_every": 32, "callback": lambda shown: shown.step == 56 and moved_on.set()}
    train("bc", DATA, 64, workdir=tmp_path, **options)
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"32", "64"}


def test_training_goes_on_during_an_evaluation_and_the_history_is_the_same(tmp_path, monkeypatch):
    def run(name, **options):
        options |= {"env": "Pendulum-v1", "eval_every": 32, "checkpoint_every": 32, "log_every": 8}
        return train("bc", offrl.load("demo/pendulum"), 96, workdir=tmp_path / name, **options)

    plain, moved_on = run("plain"), threading.Event()

    def evaluate(*arguments, original=learner.evaluate):
        assert moved_on.wait(60)
        return original(*arguments)

    monkeypatch.setattr(overlap, "has_accelerator", lambda: True)
    monkeypatch.setattr(learner, "evaluate", evaluate)
    overlapped = run("overlapped", callback=lambda shown: shown.step == 56 and moved_on.set())
    assert overlapped.history["return"].count() == 3
    pd.testing.assert_frame_equal(overlapped.history, plain.history)
    assert len({(tmp_path / name / "metrics.csv").read_text() for name in ("plain", "overlapped")}) == 1


def test_an_evaluation_that_sigterm_cuts_short_is_made_up_for(tmp_path, monkeypatch):
    def run(name, **options):
        options |= {"env": "Pendulum-v1", "eval_every": 32, "checkpoint_every": 32, "log_every": 8}
        return train("bc", offrl.load("demo/pendulum"), 96, workdir=tmp_path / name, **options)

    def leave(*_):
        left.set()
        raise SystemExit

    def terminate(shown):
        if shown.step == 40:
            signal.raise_signal(signal.SIGTERM)

    left, before = threading.Event(), signal.signal(signal.SIGTERM, leave)
    with monkeypatch.context() as patch:
        patch.setattr(overlap, "has_accelerator", lambda: True)
        patch.setattr(learner, "evaluate", lambda *_: left.wait(60))
        with pytest.raises(SystemExit):
            run("cut", callback=terminate)
    signal.signal(signal.SIGTERM, before)
    assert offrl.load_run(tmp_path / "cut").step == 40
    pd.testing.assert_frame_equal(run("cut").history, run("plain").history)
    assert len({(tmp_path / name / "metrics.csv").read_text() for name in ("plain", "cut")}) == 1
