"""Builds on a real Dask cluster of several processes, on loopback."""

import json
import os
import resource
import shutil
import socket
import subprocess
import sys

import distributed
import numpy as np
import pytest
from conftest import Project
from safetensors.numpy import save_file

MANIFEST = """
sources: {run: run}
averages:
  mean: {from: run}
  ema: {from: run, method: ema, output: build/ema.pt}
exports:
  web: {from: mean, format: tfjs, quantize: uint8}
  shards: {from: ema, format: safetensors, shard_size: 5000}
"""


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def project(project):
    random = np.random.default_rng(0)
    for step in (1, 2, 3):
        shards = {f"layer{n}.weight": f"model-{n + 1:05}-of-00004.safetensors" for n in range(4)}
        for name, shard in shards.items():
            save_file({name: random.random(1000, np.float32)}, project.path(f"run/step-{step}/{shard}"))
        project.write(f"run/step-{step}/model.safetensors.index.json", json.dumps({"weight_map": shards}))
        project.write(f"run/step-{step}/config.json", "{}")
    project.manifest(MANIFEST)
    return project


def results(project):
    paths = [project / "ckptbuild.lock", *(path for path in (project / "build").rglob("*") if path.is_file())]
    return {str(path.relative_to(project.root)): path.read_bytes() for path in paths}


@pytest.fixture
def local(project, tmp_path):
    copy = Project(shutil.copytree(project.root, tmp_path / "local"))
    copy.build()
    return results(copy)


@pytest.fixture
def before_writing(client):
    """Has each worker call a function whenever it is about to write."""

    def install(hook):
        from ckptbuild.tensors import layout

        write = vars(layout).setdefault("original", layout.write)
        layout.write = lambda files, path: (
            hook([file for file in files if hasattr(file, "parts")]),
            write(files, path),
        )[1]

    client.wait_for_workers(2)
    yield lambda hook: client.run(install, hook)
    client.wait_for_workers(2)
    client.run(install, lambda files: None)


def test_a_cluster_gives_the_local_bytes_and_shares_out_the_shards(project, client, local, before_writing, tmp_path):
    log = tmp_path / "log"

    def note(files):
        with open(log, "a") as file:
            file.write("".join(f"{getattr(one, 'name', '')} {os.getpid()}\n" for one in files))

    before_writing(note)
    project.build("mean", "--scheduler", client.scheduler.address)
    writers = [line.split() for line in log.read_text().splitlines()]
    assert sorted(name for name, _ in writers) == sorted(path.name for path in project.root.glob("build/mean/model-*"))
    assert len({pid for _, pid in writers}) == 2
    project.build("--scheduler", client.scheduler.address)
    assert results(project) == local
    assert set(project.states().values()) == {"fresh"}


def test_a_worker_killed_in_mid_build_costs_only_time(project, client, local, before_writing, tmp_path):
    once = tmp_path / "killed"

    def die_after_the_first_bytes(files):
        from ckptbuild.storage import system

        def write_and_die(descriptor, data, offset):
            os.pwrite(descriptor, data[:8], offset)
            os.kill(os.getpid(), 9)

        if not once.exists():
            once.touch()
            system.write_at = write_and_die

    before_writing(die_after_the_first_bytes)
    project.build("--scheduler", client.scheduler.address)
    assert once.exists()
    assert results(project) == local


def test_an_input_that_changes_under_a_worker_is_not_recorded(project, client, before_writing):
    shard = project / "run/step-1/model-00001-of-00004.safetensors"
    before_writing(lambda files: os.utime(shard))
    assert "changed or vanished" in project.failure("mean", "--scheduler", client.scheduler.address)
    assert not (project / "build/mean").exists()


def test_a_bad_input_gets_the_local_message(project, client):
    save_file({"layer2.weight": np.full(1000, np.nan, "f4")}, project / "run/step-2/model-00003-of-00004.safetensors")
    assert project.failure("mean", "--scheduler", client.scheduler.address) == project.failure("mean")


def test_a_worker_with_another_version_is_refused(project, client, monkeypatch):
    monkeypatch.setattr("ckptbuild.version.__version__", "9.9")
    assert "and the build has 9.9; install the same" in project.failure("mean", "--scheduler", client.scheduler.address)


def test_a_scheduler_that_is_not_there_is_named(project, monkeypatch):
    monkeypatch.setattr("ckptbuild.rules.actions.scheduler.CONNECT_SECONDS", 0.5)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        assert project.failure("mean", "--scheduler", address).startswith(f"{address}: no Dask scheduler answers")


def test_a_task_opens_only_its_own_shards(project, client, tmp_path):
    def log_opens(log):
        from ckptbuild.storage.local import LocalStore

        original = LocalStore.open

        def noting(self, path, stamp, label):
            if log.exists():
                with open(log, "a") as file:
                    print(label, file=file)
            return original(self, path, stamp, label)

        LocalStore.open = noting

    (log := tmp_path / "opened").touch()
    client.wait_for_workers(2)
    client.run(log_opens, log)
    project.build("mean", "--scheduler", client.scheduler.address)
    shards = [str(path.relative_to(project.root)) for path in project.root.glob("run/*/*.safetensors")]
    assert sorted(log.read_text().split()) == sorted(shards)
    log.unlink()


def test_a_nan_that_all_inputs_share_is_refused_as_it_is_locally(project, client):
    for shard in project.root.glob("run/*/model-00003-*"):
        save_file({"layer2.weight": np.full(1000, np.nan, "f4")}, shard)
    assert project.failure("mean", "--scheduler", client.scheduler.address) == project.failure("mean")


def test_many_targets_fit_a_small_limit_on_open_files(project, client):
    project.manifest(f"""
        sources: {{run: run}}
        averages:
          ema: {{from: run, method: ema, decay: '${{d}}', matrix: {{d: {[n / 100 for n in range(1, 81)]}}}}}
    """)
    build = project.spawn(
        "--scheduler",
        client.scheduler.address,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
    )
    out, err = build.communicate()
    assert out.endswith("80 built\n"), err


SCHEDULER = """
import asyncio, sys
sys.modules["ckptbuild"] = None
from distributed import Scheduler

async def serve():
    async with Scheduler(host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0") as scheduler:
        print(scheduler.address, flush=True)
        await scheduler.finished()

asyncio.run(serve())
"""


def test_the_scheduler_needs_no_ckptbuild(project, local):
    with subprocess.Popen([sys.executable, "-c", SCHEDULER], stdout=subprocess.PIPE, text=True) as scheduler:
        address = scheduler.stdout.readline().strip()
        options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--no-nanny"]
        with subprocess.Popen([sys.executable, "-m", "dask", "worker", address, *options]) as worker:
            try:
                project.build("--scheduler", address)
                assert results(project) == local
                shard = project / "run/step-2/model-00003-of-00004.safetensors"
                save_file({"layer2.weight": np.full(1000, np.nan, "f4")}, shard)
                assert project.failure("mean", "--scheduler", address) == project.failure("mean")
            finally:
                worker.terminate()
                scheduler.terminate()
