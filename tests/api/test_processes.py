"""Two CPU processes on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import h5py
import pytest

import offrl
from tests.helpers import SMALL, assert_same, seven_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def command(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(seven_rows())
    small = ["--config.hidden_sizes=(32,32)", "--config.batch_size=32", "--config.precision=float32"]
    return [sys.executable, "-m", "offrl", "train", "--algo=iql", f"--dataset={tmp_path / 'log.h5'}", *small]


@pytest.mark.parametrize("spread", [["--seeds=3"], ["--split_batch"]])
def test_a_few_updates_match_one_process(command, tmp_path, spread):
    arguments = [*spread, "--steps=5", "--processes=2", f"--workdir={tmp_path / 'run'}", "--json"]
    result = json.loads(subprocess.run([*command, *arguments], stdout=subprocess.PIPE, check=True, timeout=300).stdout)
    data, config = offrl.load(tmp_path / "log.h5"), SMALL | {"precision": "float32"}
    alone = offrl.train("iql", data, 5, seeds=len(result["members"]), config=config, progress=False)
    assert_same(offrl.load_run(tmp_path / "run").states, alone.states, 1e-5)
    assert result["hardware"]["processes"] == 2
    assert len(list((tmp_path / "run" / "tensorboard").iterdir())) == 1
    assert len((tmp_path / "run" / "metrics.csv").read_text().splitlines()) == 1 + len(alone.members)


def test_killing_one_and_starting_again_resumes(command, tmp_path):
    def start(name):
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared = ["--processes=2", f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--seeds=2", "--steps=6000"]
        shared += ["--checkpoint_every=500", f"--workdir={tmp_path / name}"]
        cached = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "true", "XDG_CACHE_HOME": str(tmp_path)}
        return [subprocess.Popen([*command, *shared, f"--process_id={each}"], env=cached) for each in (0, 1)]

    first, second = start("killed")
    try:
        while not any((tmp_path / "killed").glob("checkpoints/*00")):
            assert first.poll() is None
            time.sleep(0.02)
        second.kill()
        assert first.wait(120) != 0
    finally:
        for process in (first, second):
            process.kill()
            process.wait()
    assert offrl.load_run(tmp_path / "killed").interrupted
    for name in ("killed", "whole"):
        assert [process.wait(300) for process in start(name)] == [0, 0]
    assert_same(*(offrl.load_run(tmp_path / name).states for name in ("killed", "whole")))


@contextlib.contextmanager
def endless(commands, workdir, environments):
    arguments = ["--seeds=2", "--steps=100000000", "--log_every=100", f"--workdir={workdir}"]
    tasks = [
        subprocess.Popen([*command, *arguments], env=os.environ | more)
        for command, more in zip(commands, environments, strict=True)
    ]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                task.wait(60)
            task.kill()


def wait_for(pattern, workdir, task):
    while not any(workdir.glob(pattern)):
        assert task.poll() is None
        time.sleep(0.1)


def assert_saved_at_the_last_row(workdir):
    last_row = (workdir / "metrics.csv").read_text().splitlines()[-1]
    assert offrl.load_run(workdir).step == int(last_row.partition(",")[0])


def test_slurms_tasks_find_each_other_and_all_save_on_the_clock_or_the_signal_of_one(command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}
    slurm |= {"JAX_COORDINATOR_PORT": str(port), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    hasty = "from offrl.runtime.loop import loop; loop.CHECKPOINT_SECONDS = 2; import offrl.__main__"
    commands = [*command, "--distributed"], [sys.executable, "-c", hasty, *command[3:], "--distributed"]
    with endless(commands, tmp_path / "run", [slurm | {"SLURM_PROCID": number} for number in "01"]) as tasks:
        wait_for("checkpoints/*0", tmp_path / "run", tasks[0])
        tasks[1].terminate()
        assert [task.wait(120) for task in tasks] == [143, 143]
    assert_saved_at_the_last_row(tmp_path / "run")


def test_the_command_passes_sigterm_on_to_the_processes_that_it_started(command, tmp_path):
    with endless([[*command, "--processes=2"]], tmp_path / "run", [{}]) as (parent,):
        wait_for("metrics.csv", tmp_path / "run", parent)
        while len((tmp_path / "run" / "metrics.csv").read_text()) < 2000:
            time.sleep(0.1)
        parent.terminate()
        assert parent.wait(120) == 143
    assert_saved_at_the_last_row(tmp_path / "run")


def test_an_error_in_one_process_ends_them_all(command, tmp_path):
    with endless([[*command, "--processes=2", "--checkpoint_every=500"]], tmp_path / "run", [{}]) as (parent,):
        wait_for("checkpoints/*0", tmp_path / "run", parent)
        next((tmp_path / "run").glob(".lease-*")).unlink()
        assert parent.wait(60) != 0
