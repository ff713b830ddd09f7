import html
import json
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import submitit

import offrl
from offrl import OffrlError, cluster
from offrl.cli import main
from offrl.runtime.report import statistics
from offrl.sweeping import Cell


@pytest.fixture
def log(tmp_path):
    offrl.collect("random", "CartPole-v1", 5, output=tmp_path / "log-v0")
    return str(tmp_path / "log-v0")


def test_a_grid_skips_finished_cells_and_feeds_the_report(log, tmp_path, capsys):
    def sweep(*more):
        grid = ["--algos=bc,cql", f"--datasets={log}", "--sweep=hidden_sizes=(8,)", "--env=CartPole-v1", "--episodes=2"]
        main(["sweep", *grid, "--steps=4", "--seeds=2", f"--workdir={tmp_path / 'grid'}", "--json", *more])
        return json.loads(capsys.readouterr().out)

    first, second = sweep("--sweep=penalty_weight=1"), sweep("--sweep=penalty_weight=1,2")
    assert [cell["status"] for cell in second] == ["skipped", "skipped", "trained"]
    assert [cell["returns"] for cell in second[:2]] == [cell["returns"] for cell in first]
    page = html.unescape((tmp_path / "grid" / "report.html").read_text())
    assert all(
        part in page for part in ("cql penalty_weight=2.0", "Interquartile means", "Learning curves", "The data")
    )
    with pytest.raises(OffrlError, match="differs in"):
        offrl.sweep("bc", log, tmp_path / "grid", {"hidden_sizes": [(8,)]}, steps=5)
    with pytest.raises(OffrlError, match="Unknown setting 'widht'"):
        offrl.sweep("bc", log, tmp_path / "grid", {"widht": [1]})


def test_interquartile_means_and_profiles_by_hand():
    by_task = [np.array([0.0, 10, 20, 30]), np.array([40.0, 50, 60, 1000])]
    value, low, high = statistics.interquartile_mean(by_task)
    assert low < value == 35 < high
    assert statistics.profile(by_task, np.array([0, 30, 60])).tolist() == [1, 5 / 8, 1 / 4]


@pytest.mark.slow
def test_a_preempted_cell_is_queued_again_and_resumes(log, tmp_path):
    class Preempting(submitit.LocalExecutor):
        def submit_array(self, cells):
            (job,) = super().submit_array(cells)
            while not any(tmp_path.glob("grid/*/*/checkpoints/*00")):
                assert not job.done(), job.stderr()
                time.sleep(0.05)
            psutil.Process(int(job.job_id)).children()[0].send_signal(signal.SIGUSR2)
            self.job = job
            return [job]

    executor = Preempting(tmp_path / "jobs")
    executor.update_parameters(timeout_min=10)
    options = {"steps": 20_000, "checkpoint_every": 500, "executor": executor}
    (cell,) = offrl.sweep("bc", log, tmp_path / "grid", {"hidden_sizes": [(8,)]}, **options)
    assert (cell["status"], offrl.load_run(cell["workdir"]).step) == ("trained", 20_000)
    assert "Resuming" in executor.job.stderr()


def test_a_sweep_that_streams_its_log_runs_again_with_its_environments_arguments(tmp_path, capsys):
    command = ["sweep", "--algos=bc", "--datasets=demo/pendulum", f"--workdir={tmp_path}", "--steps=8", "--json"]
    command += ["--episodes=1", "--memory_budget_mb=0.2", "--env=Pendulum-v1", '--env_kwargs={"max_episode_steps": 1}']
    for status in ("trained", "skipped"):
        main(command)
        (row,) = json.loads(capsys.readouterr().out)
        assert row["status"] == status
        assert -17 < row["returns"][0] < 0  # the cost of one step
    assert json.loads(next(tmp_path.rglob("config.json")).read_text())["shards"] > 1


@pytest.mark.slow
def test_a_failed_job_is_one_line_with_its_log(log, tmp_path):
    class Moving(submitit.LocalExecutor):
        def submit_array(self, cells):
            Path(log).rename(tmp_path / "moved")
            return super().submit_array(cells)

    (cell,) = offrl.sweep("bc", log, tmp_path / "grid", steps=4, executor=Moving(tmp_path / "jobs"))
    cause, _, path = cell["error"].partition(" (log: ")
    assert cause == f"OffrlError: {log}: there is no such file or folder; check the path, or give a Minari id."
    assert "Traceback" in Path(path.removesuffix(")")).read_text()


def test_a_cell_is_queued_again_for_as_long_as_it_gets_further(tmp_path):
    cell = Cell(tmp_path, "bc", "demo/cartpole", {}, {}, {})
    (tmp_path / "checkpoints").mkdir()
    for step in range(200):
        (tmp_path / "checkpoints" / str(step // 5)).touch()
        cell = cell.checkpoint().function
    for _ in range(5):
        cell = cell.checkpoint().function
    with pytest.raises(OffrlError, match="queued 10 times without reaching a checkpoint"):
        cell.checkpoint()


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Stand-ins for Slurm's programs, on a cluster without accounting. Its queue is a file."""
    scripts = {"srun": "", "sacct": "exit 1", "squeue": f"cat {tmp_path}/queue"}
    scripts["sbatch"] = f"cp $1 {tmp_path}/submitted; echo Submitted batch job 7"
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "queue").touch()
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(cluster, "QUEUE_SECONDS", 0)


def test_each_killed_job_is_one_line_and_a_live_one_is_not_submitted_twice(slurm, log, tmp_path, capsys):
    command = ["sweep", "--algos=bc,cql", f"--datasets={log}", f"--workdir={tmp_path / 'grid'}", "--steps=4"]
    command += ["--slurm=setup=module load cuda", "--slurm=additional_parameters=nice=5", "--slurm=use_srun=False"]
    with pytest.raises(SystemExit):
        main(command)
    lines = capsys.readouterr().err.splitlines()
    assert "Waiting for job 7." in lines
    for number, (algo, line) in enumerate(zip(["bc", "cql"], lines[-2:], strict=True)):
        assert line.endswith(
            f"/{algo}: it was killed, or could not start (log: {tmp_path}/grid/slurm/7_{number}_0_log.err)"
        )
    script = (tmp_path / "submitted").read_text()
    assert [part in script for part in ("\nmodule load cuda\n", "--nice=5", "srun ")] == [True, True, False]
    (tmp_path / "queue").write_text("7_1\n")
    with pytest.raises(SystemExit):
        main(command)
    assert "scancel 7." in capsys.readouterr().err


def test_an_error_of_several_lines_becomes_one():
    with pytest.raises(cluster.Failure, match=r"^TypeError: two lines$"), cluster.failing_plainly():
        raise TypeError("two\n  lines")
