"""The D4RL launcher, on stand-in files that a server on loopback holds."""

import dataclasses
import functools
import hashlib
import http.server
import json
import statistics
import threading

import h5py
import jax
import numpy as np
import pytest

import offrl
from offrl.algos import registry
from offrl.envs import terminations
from offrl.experiments.benchmarks import d4rl, d4rl_timing
from offrl.experiments.benchmarks.d4rl_cells import Cell
from offrl.experiments.benchmarks.d4rl_files import FILES, File
from offrl.experiments.benchmarks.d4rl_records import RECORDS
from offrl.experiments.benchmarks.d4rl_tasks import GROUPS, TASKS
from offrl.runtime.storage import releases

TINY = {"seeds": 1, "steps": 20, "episodes": 1, "width": 8}


def configured(**settings):
    config = d4rl.get_config()
    config.update({"server": "", "estimate": False, "tasks": "hopper-medium", "algos": "iql"} | settings)
    return config


def cell_of(task, method, **settings):
    return Cell.of(task, method, configured(**settings))


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Pendulum's steps in place of hopper-medium. Gives the launcher's settings, and the served file."""
    (path := tmp_path / "server" / "v2" / "hopper_medium-v2.hdf5").parent.mkdir(parents=True)
    data = offrl.collect("random", "Pendulum-v1", episodes=2)
    with h5py.File(path, "w") as file:
        names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
        file.update({name: getattr(data, name) for name in names})
    source = File(f"v2/{path.name}", path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest())
    task = dataclasses.replace(TASKS["hopper-medium"], source=source, env="Pendulum-v1", termination=terminations.NEVER)
    monkeypatch.setitem(TASKS, "hopper-medium", task)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "server")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield TINY | {"server": f"http://127.0.0.1:{server.server_port}", "data_dir": str(tmp_path / "data")}, path
        server.shutdown()


def test_it_says_how_long_then_fetches_trains_and_resumes(served, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(d4rl_timing, "TIMED_SECONDS", 0.01)
    config, workdir = configured(**served[0], estimate=True), tmp_path / "work"
    (row,) = d4rl.run(config, workdir)
    said = capsys.readouterr().err
    assert said.index("To download") < said.index("Runs to do: 1 of 1, in about") < said.index("GET /v2/hopper")
    assert (row["preset"], row["published"], row["source"]) == ("locomotion", 67.53, "corl-team/CORL@eeeeef2")
    assert row["normalised"] == pytest.approx(100 * (row["return"] + 20.272305) / (3234.3 + 20.272305))
    assert row["flags"].startswith("other steps: 20, not 1,000,000; other seeds: 1, not 4; other episodes: 1, not 10")
    config_used = offrl.load_run(workdir / "runs" / "hopper-medium" / "iql").blueprint.config
    assert (config_used.target_rate, config_used.fixed_std, config_used.precision) == (0.001, True, "float32")
    written = json.loads((workdir / "records.json").read_text())["hopper-medium/iql"]
    assert (written["record"]["steps"], written["run"]["steps"]) == (1_000_000, 20)
    assert (workdir / "d4rl.png").is_file()

    assert d4rl.run(config, workdir) == [row]
    said = capsys.readouterr().err
    assert "Runs to do: 0 of 1" in said
    assert "GET" not in said


def test_a_download_is_kept_only_if_its_checksum_holds(served, tmp_path):
    settings, path = served
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(offrl.OffrlError, match="it is not the published file"):
        d4rl.run(configured(**settings), None)
    path.unlink()
    with pytest.raises(offrl.OffrlError, match=r"Cannot download .*404"):
        d4rl.run(configured(**settings), None)
    assert list((tmp_path / "data").iterdir()) == []
    with pytest.raises(offrl.OffrlError, match=r"There is no .*hopper_medium-v2\.hdf5"):
        d4rl.run(configured(**settings | {"server": ""}), None)


def test_the_users_own_file_is_kept_and_flagged(served, tmp_path):
    settings, path = served
    (own := tmp_path / path.name).write_bytes(b"mine")
    TASKS["hopper-medium"].source.fetch(tmp_path, settings["server"])
    (row,) = d4rl.run(configured(data_dir=str(tmp_path), dry_run=True), None)
    assert own.read_bytes() == b"mine"
    assert row["flags"].startswith("other data: its checksum is not D4RL's")


@pytest.mark.parametrize(("method", "transitions"), [("iql", 398), ("dt", 400), ("mopo", 398), ("maple", 398)])
def test_the_step_at_a_time_limit_is_dropped_where_the_record_says(served, method, transitions):
    assert len(cell_of("hopper-medium", method).load(served[1].parent).transitions) == transitions


def test_only_dt_ends_antmaze_episodes_at_the_goal(tmp_path):
    with h5py.File(FILES["antmaze-umaze", "v2"].under(tmp_path), "w") as file:
        goals = np.array([0, 0, 1, 1, 0, 0], bool)
        file.update({"observations": np.eye(6), "actions": np.eye(6) / 2, "rewards": 1.0 * goals, "terminals": goals})
        file["timeouts"] = np.arange(6) == 5
    cells = cell_of("antmaze-umaze", "iql"), cell_of("antmaze-umaze", "dt")
    assert [list(cell.load(tmp_path).episode_lengths) for cell in cells] == [[6], [3, 1, 2]]


@pytest.mark.long
def test_a_dynamics_model_is_fitted_once(served, tmp_path, monkeypatch):
    small = {"model_steps": 2, "model_members": 2, "model_hidden_sizes": [8], "rollouts": 8, "round_updates": 10}
    config = configured(**served[0], algos="mopo", settings=json.dumps(small))
    rows = d4rl.run(config, tmp_path / "work")
    monkeypatch.setattr(offrl, "fit_dynamics", None)
    assert d4rl.run(config, tmp_path / "work") == rows
    assert "other rollouts: 8, not 50000" in rows[0]["flags"]


@pytest.mark.parametrize(
    ("method", "locomotion", "antmaze"),
    [
        ("bc", 50.40, 17.21),
        ("td3_bc", 76.45, 19.33),
        ("awac", 79.39, 18.58),
        ("cql", 78.28, 50.71),
        ("iql", 81.63, 57.17),
        ("rebrac", 89.74, 78.42),
        ("sac_n", 83.52, 0),
        ("edac", 92.92, 0),
        ("dt", 73.84, 18.12),
    ],
)
def test_the_scores_have_the_means_that_corl_prints(method, locomotion, antmaze):
    for group, printed in {"locomotion": locomotion, "antmaze": antmaze}.items():
        assert statistics.mean(RECORDS[method, name].score for name in GROUPS[group]) == pytest.approx(
            printed, abs=0.01
        )


def test_a_cell_under_its_record_flags_only_what_cannot_be_set():
    for (method, dataset), record in RECORDS.items():
        cell = cell_of(dataset if record.version == "v2" else f"{dataset}-v0", method, seeds=record.seeds or 1)
        departures = [flag for flag in cell.flags(False) if flag.startswith("other")]
        assert len(departures) == 1 + (record.checkpoint == "best"), (method, dataset)
        assert departures[-1].startswith("other simulator")


@pytest.mark.parametrize(
    ("task", "method", "steps", "settings"),
    [
        ("hopper-medium-replay", "rebrac", 1_000_000, {"actor_penalty": 0.05, "critic_penalty": 0.5}),
        ("antmaze-medium-diverse", "rebrac", 1_000_000, {"critic_penalty": 0, "discount": 0.999, "reward_scale": 100}),
        ("walker2d-medium-expert", "edac", 3_000_000, {"diversity_weight": 5, "critics": 10}),
        ("hopper-medium-expert", "sac_n", 3_000_000, {"critics": 200}),
        ("walker2d-medium", "cql", 1_000_000, {"penalty_weight": 10, "actor_learning_rate": 3e-5}),
        ("hopper-medium", "dt", 100_000, {"target_return": 3600, "batch_size": 4096}),
        ("halfcheetah-medium-expert-v0", "maple_200", 2_000_000, {"model_members": 200, "horizon": 10, "penalty": 5}),
    ],
)
def test_each_dataset_has_its_own_settings(task, method, steps, settings):
    cell = cell_of(task, method)
    assert (cell.steps, {name: getattr(cell.config, name) for name in settings}) == (steps, settings)


@pytest.mark.parametrize(
    ("task", "method", "settings", "flag"),
    [
        ("hopper-medium", "maple", {}, "other data: v2, not v0"),
        ("D4RL/antmaze/umaze-v1", "iql", {}, "other data: Minari's v1, not v2"),
        ("mujoco/hopper/medium-v0", "iql", {}, "no record"),
        ("hopper-medium", "iql", {"width": 8}, "other hidden_sizes: (8, 8), not (256, 256)"),
        ("hopper-medium", "iql", {"presets": False}, "other beta: 10.0, not 3.0"),
        ("hopper-medium", "iql", {"settings": '{"precision": "auto"}'}, "other precision: auto, not float32"),
        ("hopper-medium", "iql", {"env": "Hopper-v5"}, "other simulator: Hopper-v5"),
        ("hopper-medium", "diffusion_ql", {}, "other checkpoint: last, not best"),
        ("antmaze-umaze", "cql", {}, "the source gives one critic five layers"),
        ("hopper-medium", "combo", {}, "the source steps the critics after the actor"),
    ],
)
def test_a_departure_is_named(task, method, settings, flag):
    assert flag in cell_of(task, method, **settings).flags(False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"settings": "[1]"}, "no JSON object"),
        ({"settings": '{"bta": 1}'}, "bta"),
        ({"settings": '{"expectile": 2}'}, "must lie in"),
        ({"evaluations": 0}, "evaluations"),
        ({"algos": "iql,iqq"}, "iqq"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(settings, message):
    with pytest.raises(offrl.OffrlError, match=message):
        d4rl.plan(configured(**settings))


def test_an_unfinished_run_is_timed_for_what_it_has_left(tmp_path, monkeypatch):
    monkeypatch.setattr(d4rl_timing, "_pace", lambda cell: d4rl_timing.Pace(start=10, update=0.01))
    monkeypatch.setattr(d4rl_timing, "_episode_seconds", lambda env: 0.5)
    monkeypatch.setattr(d4rl_timing, "_steps_done", lambda folder: 400_000)
    (seconds,) = d4rl_timing.seconds_left([cell_of("hopper-medium", "iql")], tmp_path, evaluations=2)
    assert (seconds, d4rl_timing.in_words(seconds)) == (10 + 6000 + 2 * 4 * 10 * 0.5, "101 minutes")


def test_a_rebrac_run_from_before_its_presets_followed_the_authors_code_resumes_as_it_was():
    saved = {"algorithm": "rebrac", "codec": {"actions": {"kind": "continuous"}}, "config": {}, "format": 1}
    algorithm = registry.resolve("rebrac", registry.CONTINUOUS)
    config = registry.make_config(algorithm, "hopper", releases.former_defaults(saved))
    assert (config.late_layer_norm, config.actor_leads) == (False, False)
    assert releases.former_defaults(saved | {"config": {"late_layer_norm": True, "actor_leads": True}}) == {}


def test_dt_is_refused_before_it_fills_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(d4rl_timing, "host_budget", lambda: 4e9)
    monkeypatch.setattr(d4rl_timing, "_pace", None)
    assert "dt" not in d4rl.get_config().algos.split(",")
    with pytest.raises(offrl.OffrlError, match="hopper-medium/dt needs about 9 GB, and there are 8"):
        d4rl.run(configured(algos="dt", seeds=1, dry_run=True, estimate=True), None)
    assert len(d4rl.run(configured(algos="dt", dry_run=True), None)) == 1
    d4rl_timing.check_fits(cell_of("hopper-medium", "dt", settings='{"batch_size": 256}'))
    d4rl_timing.check_fits(cell_of("antmaze-umaze", "dt"))


def test_a_full_device_is_one_line(monkeypatch):
    def fill(cell):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(d4rl_timing, "_pace", fill)
    with pytest.raises(offrl.OffrlError, match="hopper-medium/iql does not fit in the device's memory"):
        d4rl.run(configured(dry_run=True, estimate=True), None)


def test_a_seed_that_diverged_is_flagged(served):
    (row,) = d4rl.run(configured(**served[0], settings='{"critic_learning_rate": 1e30}'), None)
    assert row["flags"].startswith("diverged: seed 0 is scored at step ")


def test_a_solver_has_no_updates_to_time():
    assert d4rl_timing._pace(cell_of("hopper-medium", "fqi")) == (0, 0)


def test_a_task_that_is_named_twice_has_one_row():
    assert len(d4rl.plan(configured(tasks="locomotion,hopper-medium", dry_run=True))) == 9
