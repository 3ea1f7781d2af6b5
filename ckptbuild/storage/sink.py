"""A new file that many threads write at once, flushed as it grows."""

import os
import threading
from collections.abc import Sequence
from types import TracebackType

from ckptbuild.storage import system

_FLUSH_BYTES = 16 << 20


class Sink:
    """One run of bytes, in one file or cut every `cut` bytes into several."""

    def __init__(self, paths: Sequence[str], cut: int, *, keep_open: bool = True) -> None:
        self.paths = paths
        self.cut = cut
        self.unflushed = 0
        self.touched: set[str] = set()
        self.flusher: threading.Thread | None = None
        self.starting = threading.Lock()
        self.failure: OSError | None = None
        for path in paths:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            open(path, "xb").close()
        self.descriptor = self._open(paths[0]) if len(paths) == 1 and keep_open else None

    def __enter__(self) -> "Sink":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if self.flusher:
            self.flusher.join()
        if self.descriptor is not None:
            os.close(self.descriptor)
        # The system reports a failed flush only once, so the publisher's own flush would not hear of it.
        if self.failure and not error:
            raise self.failure

    @staticmethod
    def _open(path: str) -> int:
        return os.open(path, os.O_WRONLY | system.OPEN_FLAGS)

    def write(self, data: memoryview, offset: int) -> None:
        self.unflushed += len(data)
        while data:
            index, within = divmod(offset, self.cut)
            descriptor = self._open(self.paths[index]) if self.descriptor is None else self.descriptor
            try:
                count = system.write_at(descriptor, data[: self.cut - within], within)
            finally:
                if self.descriptor is None:
                    os.close(descriptor)
            self.touched.add(self.paths[index])
            data, offset = data[count:], offset + count
        if self.unflushed > _FLUSH_BYTES:
            self._start_flush()

    def _start_flush(self) -> None:
        """Keep the disk busy while blocks are computed, so that the last flush has little left to do."""
        with self.starting:
            if not (self.flusher and self.flusher.is_alive()):
                self.unflushed = 0
                self.flusher = threading.Thread(target=self._flush)
                self.flusher.start()

    def _flush(self) -> None:
        try:
            for _ in range(len(self.touched)):
                system.sync(self.touched.pop())
        except OSError as error:
            self.failure = error
