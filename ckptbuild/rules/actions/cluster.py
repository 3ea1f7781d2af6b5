"""Does an action's work on a Dask cluster that shares the filesystem or the bucket.

A task carries paths and offsets, never a tensor's bytes. Each attempt at one writes in a new folder of its own, so
running it twice is safe and no two hosts write one file. The coordinator moves the results into staging, and alone
publishes.
"""

import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from ckptbuild import formats, progress
from ckptbuild.errors import Error, InputChanged
from ckptbuild.rules.actions import packing, scheduler
from ckptbuild.rules.actions.packing import Version, portable
from ckptbuild.rules.actions.work import Work
from ckptbuild.storage import durable, entries, system
from ckptbuild.storage.entries import Entry, Seen
from ckptbuild.tensors import layout, pipeline
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.layout import FileLayout
from ckptbuild.tensors.sources import FileTensor, sources_of
from ckptbuild.tensors.tensor import Tensor


class _Done(NamedTuple):
    path: str
    digests: list[bytes | None]  # of the task's sources, in order
    notices: list[str]
    details: dict[str, Any]
    seen: Sequence[Seen] = ()  # through each input, where the task opened them itself


def write(
    address: str, work: Work, inputs: Sequence[Entry], checkpoints: Sequence[Checkpoint], staged: str
) -> dict[str, Any]:
    """A task for each shard, where the files of the format do not depend on each other. Otherwise one for all."""
    files = work.lay_out(checkpoints) if work.format.shards else []
    shards = [file for file in files if isinstance(file, FileLayout) and file.name.endswith(work.format.shards)]
    tasks = [partial(_write_shard, *packed, staged) for shard in shards if (packed := packing.pack(shard))]
    if not tasks or len(tasks) < len(shards):
        return _delegate(address, work, inputs, checkpoints, staged)
    for shard, done in zip(shards, scheduler.run(address, tasks), strict=True):
        _accept(done, packing.sources(shard), os.path.join(staged, shard.name))
    return layout.write([file for file in files if not any(file is shard for shard in shards)], staged)


def _delegate(
    address: str, work: Work, inputs: Sequence[Entry], checkpoints: Sequence[Checkpoint], staged: str
) -> dict[str, Any]:
    places = [(entry.path, entry.label) for entry in inputs]
    (done,) = scheduler.run(address, [partial(_write_all, work, places, staged)])
    for entry, seen in zip(inputs, done.seen, strict=True):
        if any(portable(stamp) != portable(entry.seen.get(path, stamp)) for path, stamp in seen.items()):
            raise InputChanged(entry.label)
    _accept(done, _sources(checkpoints), staged)
    return done.details


def _accept(done: _Done, sources: Sequence[FileTensor], path: str) -> None:
    for source, digest in zip(sources, done.digests, strict=True):
        source.digest = digest or source.digest
    for text in done.notices:
        progress.notice(text)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.rename(done.path, path)


def _sources(checkpoints: Sequence[Checkpoint]) -> list[FileTensor]:
    tensors = (t for one in checkpoints for t in (*(item.tensor for item in one.items.values()), *one.files.values()))
    return list(dict.fromkeys(sources_of(tensors)))


# The rest runs on a worker.


@contextmanager
def _attempt(staged: str) -> Iterator[tuple[str, list[str]]]:
    """Yield a path to write at, and the list that takes the notices."""
    folder = f"{staged}.{os.urandom(8).hex()}"
    try:
        os.mkdir(folder)
    except FileNotFoundError:
        raise Error("a worker cannot see the output's folder", "mount the project at the same path on each") from None
    entries.refresh()
    try:
        with (job := progress.Progress()).active():
            yield os.path.join(folder, os.path.basename(staged)), job.notices
        for file in Entry(folder).files().values():
            system.sync(file.path)  # the coordinator's flush does not reach this host's cache
    except Exception:
        durable.remove(folder)
        raise


def _write_shard(packed: bytes, versions: Sequence[Version], staged: str) -> _Done:
    try:
        with _attempt(staged) as (path, notices):
            file, sources = pickle.loads(packed)
            layout.write([file], path)
            pipeline.read_through(sources)
    finally:
        for version in versions:
            packing.present(*version)
    return _Done(os.path.join(path, file.name), [source.digest for source in sources], notices, {})


def _write_all(work: Work, places: Sequence[tuple[str, str]], staged: str) -> _Done:
    inputs = [Entry(*place) for place in places]
    try:
        with _attempt(staged) as (path, notices):
            checkpoints = [formats.read(entry) for entry in inputs]
            details = layout.write(files := work.lay_out(checkpoints), path)
            parts = (part for file in files for part in getattr(file, "parts", ()))
            pipeline.read_through(part for part in parts if isinstance(part, Tensor))
    finally:
        entries.verify(inputs)
    digests = [source.digest for source in _sources(checkpoints)]
    return _Done(path, digests, notices, details, [entry.seen for entry in inputs])
