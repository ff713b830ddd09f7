import json
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest

import offrl
from offrl.cli import main
from tests.helpers import assert_same, seven_rows
from tests.runtime import toy

SMALL = ["--config.hidden_sizes=(32,32)", "--config.batch_size", "32"]


@pytest.fixture
def log(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(seven_rows())
    return tmp_path / "log.h5"


@pytest.fixture
def ask(capsys):
    def run(*arguments):
        main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return run


def test_collect_inspect_train_evaluate(ask, tmp_path, capsys):
    ask("collect", "--policy=random", "--env=CartPole-v1", "--episodes=12", f"--output={tmp_path / 'log'}")
    summary = ask("inspect", "--dataset", tmp_path / "log")
    assert (summary["episodes"], summary["steps"] / 12, summary["propensities"]) == (12, summary["mean_return"], True)

    training = ["train", "--algo=bc", f"--dataset={tmp_path / 'log'}", f"--workdir={tmp_path / 'run'}", "--steps=8"]
    training += ["--env=CartPole-v1", "--sweep=learning_rate=1e-3,1e-4", "--reference_scores=0,500", *SMALL]
    result = ask(*training)
    assert result["config"]["hidden_sizes"] == [32, 32]
    evaluated = ask("evaluate", f"--policy={tmp_path / 'run/policies/1'}", "--env=CartPole-v1")
    assert evaluated["mean_return"] == result["returns"][1]
    main(training)
    assert (
        f"learning_rate=0.0001: {result['returns'][1]:.1f} (one seed, so no interval; norm" in capsys.readouterr().out
    )


def test_a_users_file_trains_without_registration(ask, log, tmp_path):
    result = ask(
        "train", "--algo", toy.__file__, "--dataset", log, "--workdir", tmp_path, "--steps=8", "--config.rate=1"
    )
    assert (result["algorithm"], result["config"]["rate"], result["returns"]) == ("toy", 1, None)


def test_algos(ask, capsys):
    assert {"bc", "cql", "iql", "td3_bc"} <= {entry["name"] for entry in ask("algos")}
    main(["algos", "iql"])
    assert "--preset=antmaze" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "did you mean 'train'"),
        ("algos iqq", "did you mean 'iql'"),
        ("inspect", "--dataset is missing"),
        ("inspect --dataset={log} --datset=x", "did you mean '--dataset'"),
        ("inspect --dataset={log} --action_bounds=0,1", "row 0, column 0"),
        ("evaluate --policy={run} --env=CartPole-v1", "not a saved policy"),
        ("train --algo=iql --dataset={log} --workdir={run} --steps=many", "--steps"),
        ("train --algo=iql --dataset={log} --workdir={run} --config.expectil=1", "did you mean 'expectile'"),
        ("train --algo=iql --dataset={log} --workdir={run} --config.expectile=high", "expectile"),
        ("train --algo=iql --dataset={log} --workdir={run} --config.hidden_sizes=wide", "hidden_sizes"),
        ("train --algo=iql --dataset={log} --workdir={run} --sweep=beta", "NAME=V1,V2"),
        ("train --algo=iql --dataset={log} --workdir={run} --env=CartPole-v1", "does not fit"),
        ("train --algo=iql --dataset={log} --workdir={log}/run", "is a file"),
    ],
)
def test_a_mistake_is_one_line(arguments, message, log, tmp_path, capsys):
    with pytest.raises(SystemExit) as exited:
        main(arguments.format(log=log, run=tmp_path / "run").split())
    printed = capsys.readouterr()
    assert exited.value.code
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err


def test_help_and_inspect_do_not_import_jax(log):
    script = f"""if True:
        import sys, offrl.cli
        for arguments in (["--help"], ["algos"], ["train", "--help"], ["inspect", "--dataset", {str(log)!r}]):
            offrl.cli.main(arguments)
        sys.exit("jax" in sys.modules)"""
    assert (
        "--workdir" in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    )


def test_a_killed_run_resumes_bit_for_bit_in_a_new_process(log, tmp_path):
    def command(workdir):
        flags = ["--algo=bc", f"--dataset={log}", f"--workdir={workdir}", "--steps=20000", "--seeds=2", *SMALL]
        return [sys.executable, "-m", "offrl", "train", *flags]

    with subprocess.Popen(command(tmp_path / "killed"), stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "killed/checkpoints/2000").exists():
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "killed/result.json").exists()
    assert "Resuming" in subprocess.run(command(tmp_path / "killed"), check=True, capture_output=True, text=True).stderr

    subprocess.run(command(tmp_path / "whole"), check=True, capture_output=True)
    whole, resumed = offrl.load_run(tmp_path / "whole"), offrl.load_run(tmp_path / "killed")
    assert_same(resumed.states, whole.states)
    assert resumed.rows == whole.rows
    observations = np.arange(5.0)[:, None]
    assert_same(
        offrl.load_policy(tmp_path / "killed/policies/1").act(observations), whole.policies[1].act(observations)
    )


def test_the_benchmark_reports_speed_startup_and_memory(tmp_path):
    flags = ["--config.algos=bc", "--config.rows=2000", "--config.steps=200", "--config.repeats=1"]
    subprocess.run(
        [sys.executable, "-m", "offrl.experiments.benchmarks.benchmark", *flags, f"--workdir={tmp_path}"], check=True
    )
    table = np.genfromtxt(tmp_path / "table.csv", delimiter=",", names=True)
    assert min(table[name] for name in ("updates_per_second", "startup_seconds", "peak_memory_mb", "act_ms")) > 0
    assert table["share_of_ceiling"] > 0
