"""A cache of outputs by content, in a folder or at a URL, that any number of builds may share.

`v1/results/<key>` is a target's record and the digests of its files; `v1/files/<digest>` is a file. Each appears whole,
files before the result that names them, and is checked when read. So a loss or a race is only ever a miss.
"""

import json
import os
import re
import time
from contextlib import suppress
from typing import Any, NamedTuple

from ckptbuild import progress
from ckptbuild.engine.lock import Record, check
from ckptbuild.engine.publish import Sealed, seal
from ckptbuild.errors import Error
from ckptbuild.storage import digests, durable
from ckptbuild.storage.entries import Entry, is_url, store_of
from ckptbuild.storage.sink import Sink
from ckptbuild.storage.threads import Scratch, spread

VERSION = "v1"
_DIGEST = re.compile(r"[0-9a-f]{32}")
_ABANDONED_NS = 24 * 3600 * 10**9
_DAMAGE = (Error, ValueError, LookupError, TypeError, AttributeError, OSError)


class Pruned(NamedTuple):
    removed: int
    freed: int
    size: int


class Cache:
    def __init__(self, location: str) -> None:
        self.location = location
        self.store = store_of(location)

    def _at(self, *names: str) -> Entry:
        return Entry(self.location) / "/".join((VERSION, *names))

    def _result(self, key: str) -> dict[str, Any]:
        stored = self._at("results", key).json()
        result: dict[str, Any] = stored["result"]
        if digests.of_value([key, result]) != stored["check"]:
            raise ValueError("it fails its check")
        if not all(_DIGEST.fullmatch(digest) for digest in result["files"].values()):
            raise ValueError("it names a file outside the cache")
        check(result["record"])
        return result

    def restore(self, key: str, staged: str) -> tuple[Record, Sealed] | None:
        """Write the output that is stored under a key, if there is a sound one."""
        if not self._at("results", key).exists():
            return None
        try:
            result = self._result(key)
            if "" not in result["files"]:
                os.makedirs(staged)
            for name, digest in result["files"].items():
                path = (Entry(staged) / name).path if name else staged
                _copy(self._at("files", digest), path)
                if name in result["executable"]:
                    os.chmod(path, os.stat(path).st_mode | 0o111)
            sealed = seal(staged)
            if damaged := [digest for name, digest in result["files"].items() if sealed.files.get(name) != digest]:
                for digest in damaged:
                    self.store.remove(self._at("files", digest).path)
                raise ValueError("a file fails its digest")
        except _DAMAGE as error:
            progress.notice(f"not restored from the cache ({error})")
            durable.remove(staged)
            return None
        if not is_url(self.location):
            with suppress(OSError):
                os.utime(self._at("results", key).path)  # pruning goes by last use
        return result["record"], sealed

    def keep(self, key: str, record: Record, sealed: Sealed) -> None:
        """Store an output. A cache that cannot be written does not fail a build."""
        paths = {name: os.path.join(sealed.path, name) if name else sealed.path for name in sealed.files}
        executable = [name for name, path in paths.items() if os.stat(path).st_mode & 0o100]
        result = {"record": record, "files": sealed.files, "executable": executable}
        try:
            for name, digest in sealed.files.items():
                stored = self._at("files", digest)
                if stored.stamp is None or stored.stamp.size != os.path.getsize(paths[name]):
                    self._upload(paths[name], stored)
            with open(note := f"{sealed.path}.result", "w", encoding="utf-8") as file:
                json.dump({"result": result, "check": digests.of_value([key, result])}, file)
            self._upload(note, self._at("results", key))
            if not is_url(self.location):
                for kind, names in (("results", {key}), ("files", set(sealed.files.values()))):
                    with suppress(OSError):  # they may be another user's
                        durable.remove_rivals(self._at(kind).path, names)
        except (Error, OSError) as error:
            progress.notice(f"not stored in the cache ({error})")

    def _upload(self, source: str, destination: Entry) -> None:
        try:
            self.store.upload(source, destination.path)
        except FileNotFoundError:  # a build that has stored the same removes its rivals' copies
            if not destination.afresh().exists():
                raise

    def prune(self, most: int) -> Pruned:
        """Remove the least recently used results until the rest fit in `most` bytes."""
        results, files = (self._at(kind).files() for kind in ("results", "files"))
        stamps = {entry.path: entry.stamp for entry in (*results.values(), *files.values()) if entry.stamp}
        kept: set[str] = set()
        size = 0
        for key in sorted(filter(_DIGEST.fullmatch, results), key=lambda key: -stamps[results[key].path].mtime):
            with suppress(*_DAMAGE):
                paths = {results[key].path, *(files[digest].path for digest in self._result(key)["files"].values())}
                if (grown := size + sum(stamps[path].size for path in paths - kept)) > most:
                    break
                kept, size = kept | paths, grown
        removed = freed = 0
        for path, stamp in stamps.items():
            name = os.path.basename(path)
            abandoned = name.startswith(durable.STAGING) and time.time_ns() - stamp.mtime > _ABANDONED_NS
            if abandoned or (_DIGEST.fullmatch(name) and path not in kept):
                self.store.remove(path)
                removed, freed = removed + 1, freed + stamp.size
        return Pruned(removed, freed, size)


def _copy(source: Entry, path: str) -> None:
    file, job = source.open(), progress.current()
    job.total += file.size
    file.expect(0, file.size)
    offsets = range(0, file.size, digests.LEAF)
    with Sink([path], max(file.size, 1)) as sink:

        def copy(offset: int, scratch: Scratch) -> None:
            data = scratch.take(min(digests.LEAF, file.size - offset))
            file.read_into(data, offset)
            sink.write(data, offset)
            job.advance(len(data))

        spread(offsets, copy, len(offsets))
