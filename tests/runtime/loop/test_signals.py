"""SIGTERM, and submitit's warning before a requeue, save the run and then have their usual effect."""

import signal

import gymnasium
import pytest

import offrl
from tests.helpers import Patience, assert_same, patience_log, train

DATA = patience_log()
RARELY = {"checkpoint_every": 1000, "eval_every": 1000}


@pytest.fixture
def handle():
    """Sets a signal's handler for one test."""
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR2)}
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


def sending(number, at):
    return lambda shown: signal.raise_signal(number) if shown.step == at else None


def test_sigterm_saves_and_exits_however_often_it_comes(tmp_path, handle):
    handle(signal.SIGTERM, signal.SIG_DFL)
    for step in (8, 24):
        with pytest.raises(SystemExit, match="143"):
            train("bc", DATA, 48, workdir=tmp_path, callback=sending(signal.SIGTERM, step), **RARELY)
        assert offrl.load_run(tmp_path).step == step + 8
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert_same(train("bc", DATA, 48, workdir=tmp_path, **RARELY).states, train("bc", DATA, 48).states)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
def test_a_programs_own_handler_comes_after_the_checkpoint(number, tmp_path, handle):
    saved = []
    handle(number, lambda *_: saved.append(offrl.load_run(tmp_path).step))
    run = train("bc", DATA, 32, workdir=tmp_path, callback=sending(number, 8), **RARELY)
    assert (saved, run.step, run.interrupted) == ([16], 32, False)


def test_it_does_not_wait_for_an_evaluation(tmp_path, handle):
    class Endless(gymnasium.Wrapper):
        def step(self, action):
            signal.raise_signal(signal.SIGTERM)
            raise AssertionError("the evaluation went on")

    handle(signal.SIGTERM, signal.SIG_DFL)
    options = {"workdir": tmp_path, "checkpoint_every": 1000, "eval_every": 16}
    with pytest.raises(SystemExit):
        train("bc", DATA, 32, env=lambda: Endless(Patience()), **options)
    assert offrl.load_run(tmp_path).step == 16
    resumed = train("bc", DATA, 32, env=lambda: Endless(Patience()).env, **options)
    assert resumed.history.dropna(subset="return")["step"].tolist() == [16, 32]
