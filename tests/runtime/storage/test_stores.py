"""Workdirs and datasets in an object store on loopback, and leases between writers that share no lock."""

import contextlib
import os
import socket
import threading
import time
import uuid

import fsspec
import pandas as pd
import pytest
from etils.epath.backend import fsspec_backend
from gcp_storage_emulator.server import create_server
from moto.server import ThreadedMotoServer

import offrl
from offrl import OffrlError
from offrl.data import stores
from offrl.runtime.storage import holding, leases
from tests.helpers import Patience, assert_same, failing, patience_log, train

DATA = patience_log()


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "AWS_ENDPOINT_URL", server.get_host_and_port()[1]
    server.stop()


@pytest.fixture(scope="module")
def gs():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with create_server("127.0.0.1", port, in_memory=True):
        yield "STORAGE_EMULATOR_HOST", port


@pytest.fixture(scope="module", params=["s3", "gs"])
def store(request):
    variable, port = request.getfixturevalue(scheme := request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(variable, f"http://127.0.0.1:{port}")
        fsspec.get_filesystem_class(scheme).clear_instance_cache()
        fsspec_backend._get_filesystem.cache_clear()
        fsspec.filesystem(scheme).mkdir("bucket")
        yield stores.as_path(f"{scheme}://bucket")


@pytest.fixture
def url(store):
    return store / uuid.uuid4().hex


@pytest.fixture(params=["store", "disk"])
def place(request, url, tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "RENEWAL_SECONDS", 0.1)
    return url if request.param == "store" else tmp_path


def hold(place):
    return holding.local_folder(place) if stores.is_url(place) else holding.locked(place)


def test_a_run_resumes_from_the_store_and_opens_by_its_url(url):
    options = {"eval_every": 8, "checkpoint_every": 8, "keep": "all"}
    with pytest.warns(offrl.OffrlWarning, match="Interrupted at step 16"):
        train("bc", DATA, 32, env=failing(Patience, 2), workdir=str(url), **options)
    assert offrl.load_run(url).step == 16
    run = train("bc", DATA, 32, env=Patience, workdir=str(url), **options)
    assert_same(run.states, train("bc", DATA, 32).states)
    assert_same(offrl.load_run(url).policy_at(8).params, run.policy_at(8).params)
    assert_same(offrl.load_policy(f"{url}/policies/0").params, run.policies[0].params)
    assert offrl.results(str(url))[["workdir", "step"]].iloc[0].tolist() == [str(url), 32]
    assert {name.split("/")[1] for name in stores.names_in(url) if name.startswith("checkpoints")} == {"24", "32"}
    assert not [name for name in stores.names_in(url) if name.startswith(".")]
    with pytest.raises(OffrlError, match=f"^{url} holds a run that differs in"):
        train("bc", DATA, 40, workdir=url)


def test_a_sweep_skips_its_finished_cells_and_leaves_its_report_there(url):
    def statuses():
        rows = offrl.sweep("bc", "demo/cartpole", str(url), {"hidden_sizes": [(8,)]}, steps=4, episodes=1)
        return [(row["status"], row["workdir"].startswith(str(url)), len(row["returns"])) for row in rows]

    assert (statuses(), statuses()) == ([("trained", True, 1)], [("skipped", True, 1)])
    assert "Training runs" in (url / "report.html").read_text()


def test_a_file_and_a_folder_load_as_they_do_from_a_disk(url, tmp_path):
    rows, roles = pd.DataFrame({"x": range(6), "a": [0, 1] * 3, "r": 1.0}), {"observations": "x", "action": "a"}
    (url / "log.csv").write_text(rows.to_csv(index=False))
    (url / "log.csv.old").write_text("not this")
    table = offrl.load(f"{url}/log.csv", roles | {"reward": "r"})
    assert (table.hash, table.name) == (offrl.load(rows, roles | {"reward": "r"}).hash, f"{url}/log.csv")
    offrl.collect("random", "CartPole-v1", 2, output=tmp_path / "log")
    for name in stores.names_in(tmp_path):
        (url / name).write_bytes((tmp_path / name).read_bytes())
    assert offrl.load(f"{url}/log/").hash == offrl.load(tmp_path / "log").hash


def test_a_mistake_in_a_url_is_one_line(url):
    with pytest.raises(OffrlError, match=f"nothing at {url}/log.csv"):
        offrl.load(f"{url}/log.csv")
    elsewhere = str(url).replace("bucket", "other")
    with pytest.raises(OffrlError, match=f"^Cannot use {elsewhere} .*check the bucket.*$"):
        train("bc", DATA, workdir=elsewhere)
    (url / "metrics.csv").write_text("mine")
    with pytest.raises(OffrlError, match=f"^{url}/metrics.csv already exists"):
        train("bc", DATA, workdir=url)
    assert stores.names_in(url) == ["metrics.csv"]


@pytest.mark.parametrize("allowed", range(5))
def test_an_upload_that_is_cut_leaves_the_old_files_or_the_new(url, allowed, monkeypatch):
    for name in ("old/a", "old/b", "other"):
        (url / name).write_text(name)
    copy, steps = stores.Copy(url, lambda name: name.parts[0] == "old"), iter(range(allowed))
    (copy.folder / "old").rename(copy.folder / "new")

    def until_cut(function, names):
        for name in sorted(names):
            next(steps)
            function(name)

    with monkeypatch.context() as patch, contextlib.suppress(OffrlError):
        patch.setattr(stores, "_in_parallel", until_cut)
        copy.upload()
    kept = "old" if allowed < 2 else "new"
    again = stores.Copy(url)
    assert sorted(stores.names_in(again.folder)) == [f"{kept}/a", f"{kept}/b", "other"]
    again.upload()
    assert sorted(set(stores.names_in(url)) - {stores.UNFINISHED}) == [f"{kept}/a", f"{kept}/b", "other"]


def test_a_writer_on_another_host_is_respected(place, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(leases.socket, "gethostname", lambda: "another")
        other = leases.Lease(place)
    with other.held():
        with pytest.raises(OffrlError, match="Another run is writing"), hold(place):
            pass
        other.check()
    with hold(place):
        pass
    assert not [name for name in stores.names_in(place) if name.startswith(leases.PREFIX)]


def test_a_lease_that_is_no_longer_renewed_expires(place, monkeypatch):
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 0.5)
    (stale := place / f"{leases.PREFIX}another-{os.getpid()}-0").write_text("7")
    began = time.monotonic()
    with hold(place):
        assert time.monotonic() - began > 0.5
        assert stale.name not in stores.names_in(place)


def test_of_writers_that_start_together_at_most_one_gets_in(place):
    inside, together = [], threading.Barrier(3)

    def write():
        together.wait()
        with contextlib.suppress(OffrlError), hold(place):
            inside.append(True)
            together.wait()
            return
        together.wait()

    threads = [threading.Thread(target=write) for _ in range(3)]
    for method in (threading.Thread.start, threading.Thread.join):
        list(map(method, threads))
    assert len(inside) <= 1


def test_a_writer_that_was_replaced_stops_before_it_saves(place):
    def replace(_):
        for name in stores.names_in(place):
            if name.startswith(leases.PREFIX):
                (place / name).unlink()

    with pytest.raises(OffrlError, match="has taken over"):
        train("bc", DATA, workdir=place, callback=replace)
    assert not [name for name in stores.names_in(place) if name.startswith("checkpoints")]
