"""A new file that many threads write at once, in any order. It is hashed and sent to the disk as it grows.

Pieces are gathered into the leaves of the file's digest. A whole leaf is hashed while it is in cache, and is aligned
as a direct write needs. If too many leaves are unfinished, the file is written piece by piece, and has no digest.
"""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from types import TracebackType

from xxhash import xxh3_128_digest

from ckptbuild import progress
from ckptbuild.storage import digests, system
from ckptbuild.storage.digests import LEAF
from ckptbuild.storage.direct import DirectWriter
from ckptbuild.storage.entries import Entry

_FLUSH_BYTES = 16 << 20
_BUFFERS = 56  # for the leaves of all sinks. Only those that are used cost memory.

_memory = system.memory(_BUFFERS * LEAF)
_free = [_memory[start : start + LEAF] for start in reversed(range(0, len(_memory), LEAF))]


class _Leaf:
    def __init__(self, buffer: memoryview | None, size: int) -> None:
        self.buffer, self.size, self.missing = buffer, size, size


class Sink:
    """A run of `size` bytes, in one file or cut every `cut` bytes into several. Each byte is written once.

    `direct` bypasses the page cache where that is possible, which suits a file that is not about to be read.
    """

    def __init__(
        self, paths: Sequence[str], size: int, cut: int = 0, *, keep_open: bool = True, direct: bool = False
    ) -> None:
        self.paths, self.size, self.cut = paths, size, cut or size
        self.job, self.lock = progress.current(), threading.Lock()
        self.leaves: dict[tuple[int, int], _Leaf] = {}  # unfinished, by file and offset
        self.hashes: list[dict[int, bytes]] | None = [{} for _ in paths]
        self.missing, self.unflushed = size, 0
        self.touched: set[str] = set()
        self.flusher: threading.Thread | None = None
        self.failure: Exception | None = None
        for path in paths:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            open(path, "xb").close()
        self.descriptor = self._open(0) if len(paths) == 1 and keep_open else None
        worthwhile = direct and self.descriptor is not None and size > _FLUSH_BYTES
        descriptor = system.open_direct(paths[0], size) if worthwhile else None
        self.direct = None if descriptor is None else DirectWriter(descriptor, self._after_direct)

    def __enter__(self) -> Sink:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if self.direct:
            self.direct.close()
        if self.flusher:
            self.flusher.join()
        if self.descriptor is not None:
            os.close(self.descriptor)
        _free.extend(leaf.buffer for leaf in self.leaves.values() if leaf.buffer)
        # The system reports a failed flush only once, so the publisher's own flush would not hear of it.
        if self.failure and not error:
            raise self.failure
        if not self.missing:
            for path, hashes in zip(self.paths, self.hashes or (), strict=False):
                self.job.digests[path, Entry(path).stamp] = digests.of_leaves(map(hashes.__getitem__, sorted(hashes)))

    def _size_of(self, index: int) -> int:
        return min(self.cut, self.size - index * self.cut)

    def _open(self, index: int) -> int:
        return os.open(self.paths[index], os.O_WRONLY | system.OPEN_FLAGS)

    def write(self, data: memoryview, offset: int) -> None:
        assert offset + len(data) <= self.size
        while data:
            index, within = divmod(offset, self.cut)
            start = within % LEAF
            place = index, within - start
            leaf = self.leaves.get(place) or self._begin(*place)
            piece = data[: leaf.size - start]
            if leaf.buffer:
                leaf.buffer[start : start + len(piece)] = piece
            else:
                self._write_cached(piece, index, within)
            with self.lock:
                leaf.missing -= len(piece)
                whole = not leaf.missing
            if whole:
                self._end(*place)
            data, offset = data[len(piece) :], offset + len(piece)

    def _begin(self, index: int, offset: int) -> _Leaf:
        with self.lock:
            if (index, offset) not in self.leaves:
                try:
                    buffer = _free.pop() if self.hashes else None
                except IndexError:
                    buffer = self.hashes = None
                self.leaves[index, offset] = _Leaf(buffer, min(LEAF, self._size_of(index) - offset))
            return self.leaves[index, offset]

    def _end(self, index: int, offset: int) -> None:
        with self.lock:
            leaf = self.leaves.pop((index, offset))
            self.missing -= leaf.size
        if not leaf.buffer:
            return
        if hashes := self.hashes:
            hashes[index][offset] = xxh3_128_digest(leaf.buffer[: leaf.size])
        if self.direct and self.direct.worthwhile and hashes and leaf.size == LEAF:
            return self.direct.write(leaf.buffer, offset, urgent=len(_free) < _BUFFERS // 2)
        try:
            self._write_cached(leaf.buffer[: leaf.size], index, offset)
        finally:
            _free.append(leaf.buffer)

    def _after_direct(self, buffer: memoryview, offset: int, written: bool) -> None:
        try:
            if not written:
                self._write_cached(buffer, 0, offset)
        except Exception as error:  # which would otherwise end the thread, and leave a hole in a file with a digest
            self.failure = error
        _free.append(buffer)

    def _write_cached(self, data: memoryview, index: int, offset: int) -> None:
        self.unflushed += len(data)
        descriptor = self._open(index) if self.descriptor is None else self.descriptor
        try:
            while data:
                count = system.write_at(descriptor, data, offset)
                data, offset = data[count:], offset + count
        finally:
            if self.descriptor is None:
                os.close(descriptor)
        self.touched.add(self.paths[index])
        if self.unflushed > _FLUSH_BYTES:
            self._start_flush()

    def _start_flush(self) -> None:
        """Keep the disk busy while blocks are computed, so that the last flush has little left to do."""
        with self.lock, suppress(RuntimeError):  # the process can have no more threads
            if not (self.flusher and self.flusher.is_alive()):
                self.unflushed = 0
                flusher = threading.Thread(target=self._flush)
                flusher.start()
                self.flusher = flusher

    def _flush(self) -> None:
        try:
            for _ in range(len(self.touched)):
                system.sync(self.touched.pop())
        except OSError as error:
            self.failure = error
