"""A shared cache, an object store and a cluster."""

import shutil

from data import Data
from remote import from_s3, in_cpu_time, on_dask
from timing import CKPTBUILD, measure

from rows.entrants import GPT2_PT, PEERS, TINY_PT, Row, averaging, dvc_around_torch, manifest, python


def pull(data):
    """Each restores one output from its cache in a folder."""

    def as_cloned(folder):
        for name in ("build", ".ckptbuild"):
            shutil.rmtree(folder / name)

    def after(build, entrant, before):
        return entrant._replace(once=lambda own, folder: measure(build, folder), before=before)

    command, dvc = averaging("pull", "--cache", "cache"), dvc_around_torch(data, None)
    ways = command, python("pull(cache='cache')", command.files)
    ours = [after([*CKPTBUILD, "--cache", "cache"], way, as_cloned) for way in ways]
    checkout = dvc._replace(name="DVC checkout", command=[PEERS / "dvc", "checkout"], copies=0)
    peer = after(dvc.command, checkout, lambda folder: (folder / f"out{data.suffix}").unlink())
    return Row("pull from a cache", data, ours, [peer])


def far_away(data):
    ours = manifest(source="s3://run", averages={"out": {"from": "run"}})
    peer = ours._replace(name="ckptbuild with no delay", goal=0.7, timer=from_s3(0))
    work = "remote: mean from S3 with 30 ms added"
    return Row(work, data, [ours._replace(timer=from_s3(0.03))], [peer], most_repeats=1)


def on_a_cluster(data):
    peer = averaging()._replace(name="ckptbuild in one process", goal=0.5, timer=in_cpu_time)
    return Row("remote: mean on Dask, in CPU time", data, [averaging()._replace(timer=on_dask)], [peer])


def rows():
    yield from (pull(TINY_PT), pull(GPT2_PT))
    yield far_away(Data("124M", "bfloat16", "safetensors", 40))
    yield on_a_cluster(Data("experts", "float32", "shards", 4))
