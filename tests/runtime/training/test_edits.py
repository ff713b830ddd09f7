"""What trains is the code that was passed, and a workdir holds the run of one program."""

import shutil
import subprocess
import sys
import types
from pathlib import Path

import flax
import jax
import numpy as np
import pytest

import offrl
from offrl import OffrlError
from offrl.algos.config import traced
from offrl.algos.exact import spibb
from offrl.runtime.loop import rounds
from offrl.runtime.training.learner import Schedule
from offrl.runtime.training.train import plan
from offrl.runtime.training.trainer import Trainer
from tests.helpers import Patience, patience_log, train
from tests.runtime import toy

DATA = patience_log()
NOTEBOOK = """
import jax, jax.numpy as jnp, numpy as np, optax, flax.linen as nn
from offrl.algos.interface import Prepared
from tests.runtime.toy import Config, State, init

def loss(params): return jnp.square(params - 0.5).sum()
def shown(params): return params

@jax.jit
def update(state, batch, key, config):
    return State(state.step + 1, state.params - 0.25 * jax.grad(loss)(state.params)), {}

@jax.jit
def choose(params): return shown(params)[None]
def act(params, carry, inputs, key, config): return choose(params) + 0 * inputs.observations[:, :1], carry
"""


def notebook(more=""):
    exec(NOTEBOOK + more, vars(module := types.ModuleType("notebook")))
    return module


def action(policy):
    """In the learner's units."""
    return pytest.approx(float(policy.act([0, 0])[0]) / 50 - 1, abs=1e-3)


def test_a_redefined_loss_trains_and_a_redefined_helper_acts(tmp_path):
    cells = notebook()
    first = train(cells, DATA, workdir=tmp_path)
    assert action(first.policies[0]) == 0.5
    exec("def loss(params): return jnp.square(params + 0.5).sum()", vars(cells))
    assert action(train(cells, DATA).policies[0]) == -0.5
    assert action(offrl.finetune(first, DATA, 16, progress=False).policies[0]) == -0.5
    with pytest.raises(OffrlError, match="the algorithm's code"):
        train(cells, DATA, workdir=tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(OffrlError, match="the algorithm's code"):
        train(cells, DATA, workdir=tmp_path)
    exec("def shown(params): return params / 2", vars(cells))
    assert action(offrl.load_policy(tmp_path / "policies" / "0", cells)) == 0.25


def test_unchanged_code_shares_its_compiled_round():
    train(cells := notebook(), DATA)
    before = rounds.compile_round.cache_info().misses
    train(cells, DATA, seed=1)
    assert rounds.compile_round.cache_info().misses == before


@pytest.mark.parametrize(
    ("definition", "before", "after"),
    [
        ("T = np.arange(5000.0); T[2500] = 7\ndef loss(p): return (p * T).sum()", "= 7", "= 8"),
        ("O = optax.sgd(1e-3)\ndef loss(p): return O.update(p, O.init(p))[0].sum()", "1e-3", "1e-5"),
        ("import os\nos.OFFRL_GAIN = 2\ndef loss(p): return os.OFFRL_GAIN * p.sum()", "= 2", "= 3"),
        ("class Own:\n  @property\n  def gain(self): return 2\ndef loss(p): return Own().gain * p.sum()", "n 2", "n 3"),
        ("K = jax.random.key(0)\ndef loss(p): return (p * jax.random.normal(K)).sum()", "(0)", "(1)"),
        ("def shown(p): return nn.relu(p)", "relu", "tanh"),
        ("def prepare(log, key, config): return Prepared({'more': log.rewards * 2}, {})", "* 2", "* 3"),
        ("def prepare(log, key, config): return Prepared({'more': np.array(log.rewards) * 2}, {})", "* 2", "* 3"),
    ],
)
def test_a_workdir_follows_all_that_the_code_reads(definition, before, after, tmp_path):
    for _ in range(2):
        train(notebook(definition), DATA, 8, workdir=tmp_path)
    with pytest.raises(OffrlError, match="the algorithm's code"):
        train(notebook(definition.replace(before, after)), DATA, 8, workdir=tmp_path)


def test_names_and_comments_are_no_edits_but_a_loss_is_also_in_a_sweep(tmp_path):
    source, file = Path(toy.__file__).read_text(), tmp_path / "mine.py"

    def sweep(text):
        file.write_text(text)
        return offrl.sweep(file, "demo/pendulum", tmp_path / "runs", steps=8, episodes=1, progress=False)[0]["status"]

    assert [sweep(source), sweep(f"# A comment.\n{source.replace('error(', 'residual(')}")] == ["trained", "skipped"]
    with pytest.raises(OffrlError, match="the algorithm's code"):
        sweep(source.replace("rewards.mean() - params", "rewards.max() - params"))


def test_a_patched_shared_loss_trains_and_is_another_run(tmp_path, monkeypatch):
    assert train("iql", DATA, 8, workdir=tmp_path).rows[0]["value_loss"] != 7
    monkeypatch.setattr("offrl.algos.losses.expectile_loss", lambda errors, expectile: 7 + 0 * errors)
    assert train("iql", DATA, 8).rows[0]["value_loss"] == 7
    with pytest.raises(OffrlError, match="the algorithm's code"):
        train("iql", DATA, 8, workdir=tmp_path)


def test_an_edited_solver_is_another_run(tmp_path):
    def solver(gain):
        def solve(*arguments):
            return jax.tree.map(lambda x: x * gain if np.asarray(x).dtype.kind == "f" else x, spibb.solve(*arguments))

        return types.SimpleNamespace(**vars(spibb) | {"solve": solve, "__name__": "mine"})

    for _ in range(2):
        offrl.train(solver(1), patience_log(True), workdir=tmp_path)
    with pytest.raises(OffrlError, match="the algorithm's code"):
        offrl.train(solver(2), patience_log(True), workdir=tmp_path)


def test_a_fixed_bug_needs_no_new_workdir(tmp_path):
    with pytest.raises(NameError):
        train(notebook("def loss(params): return typo"), DATA, workdir=tmp_path)
    assert action(train(notebook(), DATA, workdir=tmp_path).policies[0]) == 0.5


def digests(*names):
    options = {"steps": 8, "seeds": 1, "seed": 0, "preset": None, "env": Patience, "config": {"hidden_sizes": [8]}}
    return [Trainer(plan(name, DATA, None, **options), Schedule()).identity() for name in names]


@pytest.mark.slow
def test_a_program_is_the_same_in_a_new_process_with_other_devices():
    names = ("iql", "cql", "dt", "diffusion_ql", "gail", "sac")
    script = f"from tests.runtime.training.test_edits import digests\nprint(*digests(*{names[::-1]}))"
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    assert printed.stdout.split()[::-1] == digests(*names)


@pytest.mark.parametrize(
    ("algo", "options", "name"),
    [
        ("bc", {"config": {"components": 3}}, "components"),
        ("bc", {"config": {"memory_size": 8}}, "memory_size"),
        ("iql", {"discrete": True, "config": {"encoder": "nature"}}, "encoder"),
        ("dqn", {"discrete": True, "preset": "atari"}, "encoder"),
        ("bc", {"seeds": [1, 2], "seed": 3}, "seed"),
        ("bc", {"reference_scores": (0, 1)}, "reference_scores"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_an_error(algo, options, name, tmp_path):
    data = patience_log(options.pop("discrete", False))
    with pytest.raises(OffrlError, match=name):
        train(algo, data, 8, workdir=tmp_path, **options)
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize("frames", [np.zeros((4, 4, 40, 40, 3), np.uint8), np.zeros((4, 40, 40), np.float32)])
def test_an_encoder_is_not_dropped_on_frames_that_are_no_image(frames):
    data = offrl.Dataset.from_arrays(frames, [0, 1, 0, 1], np.ones(4), np.ones(4))
    with pytest.raises(OffrlError, match="takes images"):
        train("bc", data, 8, {"encoder": "nature"})


def test_a_swept_number_that_nothing_reads_is_an_error():
    @flax.struct.dataclass
    class Config(toy.Config):
        spare: float = traced(1.0, "unread")

    with pytest.raises(OffrlError, match="spare"):
        train(types.SimpleNamespace(**vars(toy) | {"Config": Config}), DATA, 8, sweep={"spare": [1, 2]})


def test_a_policy_takes_only_settings_that_acting_reads():
    policy = train("td3_bc", DATA, 8).policies[0]
    assert policy.with_settings(exploration_noise=0.3).config.exploration_noise == 0.3
    with pytest.raises(OffrlError, match="no effect on how td3_bc acts"):
        policy.with_settings(critic_learning_rate=0.1)


def test_a_redefined_callback_trains():
    cells = notebook(
        "def target(): return np.float32(0.5)\n"
        "def loss(p): return jnp.square(p - jax.pure_callback(target, jnp.float32(0))).sum()"
    )
    assert action(train(cells, DATA).policies[0]) == 0.5
    exec("def target(): return np.float32(-0.5)", vars(cells))
    assert action(train(cells, DATA).policies[0]) == -0.5


def test_edits_are_told_again_after_an_upgrade(tmp_path, monkeypatch):
    first = train(notebook(), DATA, workdir=tmp_path)
    monkeypatch.setattr("offrl.runtime.storage.releases.current", lambda: "offrl 99")
    with pytest.warns(offrl.OffrlWarning, match="taken to be unchanged"):
        assert train(notebook(), DATA, workdir=tmp_path).result == offrl.load_run(tmp_path, notebook()).result
    assert action(first.policies[0]) == 0.5
    with pytest.raises(OffrlError, match="the algorithm's code"):
        train(notebook("def loss(params): return params.sum()"), DATA, workdir=tmp_path)
