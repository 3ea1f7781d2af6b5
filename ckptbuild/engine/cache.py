"""A cache of outputs by content, in a folder or at a URL, that any number of builds may share.

`v1/results/<key>` is a target's record and the digests of its files; `v1/files/<digest>` is a file, and
`v1/scores/<key>` is what an evaluation printed. Each appears whole, files before the result that names them, and is
checked when read. So a loss or a race is only ever a miss.
"""

import itertools
import json
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ckptbuild import progress
from ckptbuild.engine import versions
from ckptbuild.engine.lock import Record, check
from ckptbuild.engine.publish import Sealed, seal, staging
from ckptbuild.engine.target import Input
from ckptbuild.engine.workspace import Workspace
from ckptbuild.errors import BadFile, Error
from ckptbuild.storage import digests, durable, system, trees
from ckptbuild.storage.entries import Entry, is_url, store_of, upload_json
from ckptbuild.storage.memo import Memo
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

    def _note(self, kind: str, field: str, key: str) -> Any:
        stored = self._at(kind, key).json()
        if digests.of_value([key, stored[field]]) != stored["check"]:
            raise ValueError("it fails its check")
        return stored[field]

    def _keep_note(self, kind: str, field: str, key: str, value: object) -> None:
        with _racing(entry := self._at(kind, key)):
            upload_json(entry, {field: value, "check": digests.of_value([key, value])})

    def _result(self, key: str) -> dict[str, Any]:
        result: dict[str, Any] = self._note("results", "result", key)
        if not all(_DIGEST.fullmatch(digest) for digest in result["files"].values()):
            raise ValueError("it names a file outside the cache")
        check(result["record"])
        return result

    def knows(self, inputs: Sequence[Input], memo: Memo) -> bool:
        """Whether the digests of the inputs at URLs are known here, or from a build of the same objects."""
        remote = versions.remote(inputs)
        if not all(item.known(memo) for item in remote):
            with suppress(*_DAMAGE):
                versions.adopt(remote, self._result(versions.key(remote))["versions"], memo)
        return all(item.known(memo) for item in remote)

    def restore(self, key: str, staged: str) -> tuple[Record, Sealed] | None:
        """Write the output that is stored under a key, if there is a sound one."""
        if not self._at("results", key).exists():
            return None
        try:
            result = self._result(key)
            self._unpack(result, staged)
            sealed = seal(staged)
            if damaged := [digest for name, digest in result["files"].items() if sealed.files.get(name) != digest]:
                for digest in damaged:
                    self.store.remove(self._at("files", digest).path)
                raise ValueError("a file fails its digest")
            for name, mode in reversed(result.get("modes", {}).items()):
                if name not in sealed.links:
                    os.chmod(_inside(staged, name), mode & 0o777)
        except _DAMAGE as error:
            progress.notice(f"not restored from the cache ({error})", passing=True)
            durable.remove(staged)
            return None
        if not is_url(self.location):
            with suppress(OSError):
                os.utime(self._at("results", key).path)  # pruning goes by last use
        return result["record"], sealed

    def restore_output(self, digest: str, staged: str) -> Sealed | None:
        """Write the output that has a digest. A cache of release 0.1 has it only under the key of its inputs."""
        for key in itertools.chain([_key_of(digest)], self._keys()):
            with suppress(ValueError, LookupError, TypeError, AttributeError, BadFile):
                if self._result(key)["record"]["digest"] == digest and (hit := self.restore(key, staged)):
                    if hit[1].digest == digest:
                        return hit[1]
                    durable.remove(staged)
        return None

    def _keys(self) -> Iterator[str]:
        yield from filter(_DIGEST.fullmatch, self._at("results").names())

    def _unpack(self, result: dict[str, Any], staged: str) -> None:
        for name in result.get("folders", [] if "" in result["files"] else [""]):
            os.makedirs(_inside(staged, name), exist_ok=True)
        for name, digest in result["files"].items():
            _copy(self._at("files", digest), path := _inside(staged, name))
            if name in result["executable"]:
                os.chmod(path, os.stat(path).st_mode | 0o111)
        for name, text in result.get("links", {}).items():
            os.symlink(text, _inside(staged, name))

    def keep_output(self, workspace: Workspace, record: Record) -> None:
        """Store a fresh output for `pull`, unless it is there. It may have been built without this cache."""
        path = workspace.entry(record["output"]).path
        with _optional():
            if not self._at("results", _key_of(record["digest"])).exists():
                with staging(workspace, path) as staged:
                    if (sealed := seal(path)).digest == record["digest"]:
                        self.keep(None, record, sealed, staged)

    def keep(self, key: str | None, record: Record, sealed: Sealed, staged: str, inputs: Sequence[Input] = ()) -> bool:
        """Store an output, and say whether that worked. The folder of `staged` shows the umask."""
        paths = {name: trees.path_of(sealed.path, name) for name in sealed.files}
        modes, umask = trees.modes(sealed.path), system.umask(os.path.dirname(staged))
        folders = [name for name, mode in modes.items() if stat.S_ISDIR(mode)]
        # Only a mode that was set on purpose is kept. The others follow the umask of whoever restores them.
        usual = dict.fromkeys(paths, 0o666 & ~umask) | dict.fromkeys(folders, 0o777 & ~umask)
        chosen = {name: modes[name] & 0o777 for name, mode in usual.items() if modes[name] & 0o777 != mode}
        record = json.loads(json.dumps(record, sort_keys=True))  # the same entry, whether from a build or from the lock
        result = {"record": record, "files": sealed.files, "executable": [n for n in paths if modes[n] & 0o100]}
        result |= {"folders": folders, "links": sealed.links, "modes": dict(sorted(chosen.items()))}
        private = any(not mode & 0o044 for mode in chosen.values())
        with _optional():
            for name, digest in sealed.files.items():
                stored = self._at("files", digest)
                if stored.stamp is None or stored.stamp.size != os.path.getsize(paths[name]):
                    with _racing(stored):
                        self.store.upload(paths[name], stored.path, private=private)
            results = dict.fromkeys(filter(None, [_key_of(sealed.digest), key]), result)
            if key and (remote := versions.remote(inputs)):  # as a result, so that it is pruned with the files
                results[versions.key(remote)] = result | {"versions": versions.describe(remote)}
            for name, content in results.items():
                self._keep_note("results", "result", name, content)
            if not is_url(self.location):
                for kind, names in (("results", set(results)), ("files", set(sealed.files.values()))):
                    with suppress(OSError):  # they may be another user's
                        durable.remove_rivals(self._at(kind).path, names)
            return True
        return False

    def scores(self, key: str) -> dict[str, float | None] | None:
        with suppress(*_DAMAGE):
            return dict(self._note("scores", "scores", key))
        return None

    def keep_scores(self, key: str, scores: dict[str, float | None]) -> None:
        with _optional():
            self._keep_note("scores", "scores", key, scores)

    def prune(self, most: int) -> Pruned:
        """Remove the least recently used results until the rest fit in `most` bytes. Scores are small, and go last."""
        results, files, scores = (self._at(kind).files() for kind in ("results", "files", "scores"))
        stamps = {
            entry.path: entry.stamp for kind in (results, files, scores) for entry in kind.values() if entry.stamp
        }
        kept: set[str] = set()
        size = 0
        for path in sorted(
            (scores[key].path for key in filter(_DIGEST.fullmatch, scores)), key=lambda p: -stamps[p].mtime
        ):
            if size + stamps[path].size <= most:
                kept.add(path)
                size += stamps[path].size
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


@contextmanager
def _optional() -> Iterator[None]:
    """A cache that cannot be written does not fail a build."""
    try:
        yield
    except (Error, OSError) as error:
        progress.notice(f"not stored in the cache ({error})", passing=True)


@contextmanager
def _racing(entry: Entry) -> Iterator[None]:
    """A build that has stored the same removes its rivals' unfinished copies."""
    try:
        yield
    except FileNotFoundError:
        if not entry.afresh().exists():
            raise


def _key_of(digest: str) -> str:
    """Where `pull` finds an output, knowing only its digest."""
    return digests.of_value(["output", digest])


def _inside(staged: str, name: str) -> str:
    """A name from the cache may lead out neither by itself nor through a link."""
    path = (Entry(staged) / name).path if name else staged
    if os.path.realpath(path) != os.path.normpath(
        os.path.join(os.path.realpath(os.path.dirname(staged)), os.path.basename(staged), name)
    ):
        raise ValueError("it names a file outside the output")
    return path


def _copy(source: Entry, path: str) -> None:
    file, job = source.open(), progress.current()
    job.total += file.size
    file.expect(0, file.size)
    offsets = range(0, file.size, digests.LEAF)
    with Sink([path], file.size) as sink:

        def copy(offset: int, scratch: Scratch) -> None:
            data = scratch.take(min(digests.LEAF, file.size - offset))
            file.read_into(data, offset)
            sink.write(data, offset)
            job.advance(len(data))

        spread(offsets, copy, len(offsets))
