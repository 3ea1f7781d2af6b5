"""Does an action's work on a Dask cluster that shares the filesystem or the bucket.

A task carries paths, never tensors. Each attempt at one writes in a new folder of its own, so running it twice is safe
and no two hosts write one file. The coordinator moves the results into staging, and alone publishes.
"""

import os
import pickle
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckptbuild import formats, progress, version
from ckptbuild.errors import Error, InputChanged, require
from ckptbuild.rules.actions.work import Work
from ckptbuild.storage import durable, entries, system
from ckptbuild.storage.entries import Entry, Seen
from ckptbuild.tensors import layout, pipeline
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.layout import FileLayout
from ckptbuild.tensors.sources import FileTensor, sources_of
from ckptbuild.tensors.tensor import Tensor

CONNECT_SECONDS = 15
WORKERLESS_SECONDS = 60


class _Task(NamedTuple):
    work: Work
    inputs: list[tuple[str, str]]  # paths and labels
    files: list[str] | None  # of the output folder; None for the whole output
    staged: str


class _Done(NamedTuple):
    path: str
    seen: list[Seen]
    digests: list[dict[int, bytes]]  # of each input's sources that were read, by their place in it
    notices: list[str]
    details: dict[str, Any]


def write(
    address: str, work: Work, inputs: Sequence[Entry], checkpoints: Sequence[Checkpoint], staged: str
) -> dict[str, Any]:
    places = [(entry.path, entry.label) for entry in inputs]
    tasks = [_Task(work, places, files, staged) for files in _shares(work, checkpoints)]
    sources = [_sources(checkpoint) for checkpoint in checkpoints]
    details: dict[str, Any] = {}
    for task, done in zip(tasks, _submit(address, tasks), strict=True):
        for entry, seen, own, digests in zip(inputs, done.seen, sources, done.digests, strict=True):
            if any(_portable(stamp) != _portable(entry.seen.get(path, stamp)) for path, stamp in seen.items()):
                raise InputChanged(entry.label)
            for place, digest in digests.items():
                own[place].digest = digest
        for text in done.notices:
            progress.notice(text)
        details |= done.details
        if task.files is None:
            os.rename(done.path, staged)
        for name in task.files or ():
            os.makedirs(os.path.dirname(os.path.join(staged, name)), exist_ok=True)
            os.rename(os.path.join(done.path, name), os.path.join(staged, name))
    return details


def _portable(stamp: Any) -> object:
    """What two hosts agree on: their mounts may number inodes differently."""
    return stamp and (stamp.folder or (stamp.size, stamp.mtime, None if stamp.ctime else stamp.identity))


def _sources(checkpoint: Checkpoint) -> list[FileTensor]:
    tensors = (*(item.tensor for item in checkpoint.items.values()), *checkpoint.files.values())
    return list(dict.fromkeys(sources_of(tensors)))


def _shares(work: Work, checkpoints: Sequence[Checkpoint]) -> Sequence[list[str] | None]:
    """A task for each shard, where the files of the format do not depend on each other."""
    if not work.format.separate_files:
        return [None]
    names = [file.name for file in work.lay_out(checkpoints) if isinstance(file, FileLayout)]
    shards = [[name] for name in names if "/" not in name and name.endswith((".safetensors", ".bin"))] or [[]]
    shards[0] += (name for name in names if [name] not in shards and name not in shards[0])
    return shards


def _submit(address: str, tasks: Sequence[_Task]) -> list[_Done]:
    distributed, job = require("distributed", "dask"), progress.current()
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(address, "no Dask scheduler answers there", "check --scheduler") from error
    with client:
        try:
            for worker, theirs in client.run(_release, on_error="return").items():
                if not isinstance(theirs, OSError):  # a worker that has just died will get no task
                    _check_release(f"the worker at {worker}", theirs, version.__version__)
            futures = [client.submit(_perform, version.__version__, pickle.dumps(task), pure=False) for task in tasks]
            staffed = time.monotonic()
            while not all(future.done() for future in futures):
                job.advance(0)
                for future in futures:
                    if future.status in ("error", "cancelled"):
                        future.result()
                time.sleep(0.05)
                if client.nthreads():
                    staffed = time.monotonic()
                elif time.monotonic() - staffed > WORKERLESS_SECONDS:
                    raise Error(address, f"the cluster has had no worker for {WORKERLESS_SECONDS} s", "start one")
            return list(client.gather(futures))
        except distributed.KilledWorker as error:
            raise Error(address, "each worker that took the task died", "see their logs, and their memory") from error
        except (distributed.CancelledError, distributed.comm.CommClosedError) as error:
            raise Error(address, "the connection to the scheduler was lost", "build again once it is back") from error


def _release() -> str:
    return version.__version__


def _check_release(worker: str, theirs: object, ours: str) -> None:
    if theirs != ours:
        has = f"ckptbuild {theirs}" if isinstance(theirs, str) else "no working ckptbuild"
        raise Error(f"{worker} has {has}, and the build has {ours}", "install the same version on every worker")


def _perform(release: str, payload: bytes) -> _Done:
    """Runs on a worker, which may have joined since the check. The task stays packed until the versions agree."""
    _check_release("a worker", version.__version__, release)
    task: _Task = pickle.loads(payload)
    attempt = f"{task.staged}.{os.urandom(8).hex()}"
    try:
        os.mkdir(attempt)
    except FileNotFoundError:
        raise Error("a worker cannot see the output's folder", "mount the project at the same path on each") from None
    path = os.path.join(attempt, os.path.basename(task.staged))
    entries.refresh()
    inputs, job = [Entry(*place) for place in task.inputs], progress.Progress()
    try:
        with job.active():
            checkpoints = [formats.read(entry) for entry in inputs]
            files = task.work.lay_out(checkpoints)
            files = [
                file
                for file in files
                if task.files is None or not isinstance(file, FileLayout) or file.name in task.files
            ]
            details = layout.write(files, path)
            parts = (part for file in files for part in getattr(file, "parts", ()))
            pipeline.read_through(part for part in parts if isinstance(part, Tensor))
        for file in Entry(attempt).files().values():
            system.sync(file.path)  # the coordinator's flush does not reach this host's cache
    except Exception:
        durable.remove(attempt)
        raise
    finally:
        entries.verify(inputs)
    digests = [{place: s.digest for place, s in enumerate(_sources(c)) if s.digest} for c in checkpoints]
    return _Done(path, [entry.seen for entry in inputs], digests, job.notices, details)
