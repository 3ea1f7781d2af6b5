"""Turns reads of small blocks into large requests that run ahead of them, within one budget for all files.

A file's announced ranges are its plan. Its window is the chunks taken from the front of the plan, fetched in the
background, and let go once read. A window opens as its file is read, up to an equal share of the budget. What no window
holds is fetched there and then, so a wrong plan costs only time.
"""

import mmap
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from weakref import WeakKeyDictionary

from ckptbuild.storage.base import Stamp, StoredFile
from ckptbuild.storage.remote.ranges import SLACK, Ranges
from ckptbuild.storage.threads import in_order, narrow

type Fetch = Callable[[memoryview, int], None]  # fills a buffer from an offset
type _Version = tuple[str, Stamp]

BUDGET = 60 << 20
_FEW_BUDGET = 40 << 20  # all that a few files need
_SHARE = 3 << 19  # holds a float32 block, wherever it starts in a chunk
_CROWD = 12  # files. With more, a second thread would run past the end of their windows.
_REQUESTS = 48
_THREADS = 2  # that compute. The network sets the pace, and the memory of any more goes to the budget.
_LARGEST, _SMALLEST = 4 << 20, 512 << 10  # chunks
_CHUNKS = 64  # in one window
_LAG = 16 << 20  # how far the reading threads may be apart in one file
_PAGE, _PAGES = 64 << 10, 48  # headers and indexes are read in many small steps, and more than once

_fetchers = ThreadPoolExecutor(_REQUESTS)


def drain(pieces: Iterable[bytes], buffer: memoryview) -> None:
    """Fill a buffer from a reply as it arrives, so that no second copy of it is held."""
    for piece in pieces:
        buffer[: len(piece)] = piece
        buffer = buffer[len(piece) :]
    if buffer:
        raise EOFError


class _Download:
    def __init__(self, fetch: Fetch, start: int, stop: int, due: int) -> None:
        self.start, self.stop, self.size = start, stop, stop - start
        self.due = due  # it is passed over if still unread when this much of the file has been
        self.unread = Ranges([(start, stop)])
        self.data = _fetchers.submit(copy_context().run, _download, fetch, start, self.size)


def _download(fetch: Fetch, offset: int, size: int) -> memoryview:
    # Mapped, since the allocator would keep freed buffers for each thread.
    buffer = memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
    fetch(buffer, offset)
    return buffer


class _Shared:
    """What all files hold together. Its lock guards their plans and windows too."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.held = 0
        self.leaving: list[_Download] = []
        self.clock = 0  # bytes read
        self.active: OrderedDict[RemoteFile, int] = OrderedDict()  # by the clock at their last read, oldest first
        self.announcements = 0
        self.unopened: WeakKeyDictionary[RemoteFile, int] = WeakKeyDictionary()  # by their first announcement
        self.pages: OrderedDict[tuple[_Version, int], memoryview] = OrderedDict()
        self.leftovers: deque[tuple[_Version, int, bytes]] = deque(maxlen=1024)  # padding, or a tiny tensor yet to come

    def free_arrived(self) -> None:
        """A chunk that was let go keeps its place in the budget until it has arrived."""
        for chunk in [chunk for chunk in self.leaving if chunk.data.done()]:
            self.leaving.remove(chunk)
            self.held -= chunk.size

    def touch(self, file: RemoteFile, size: int) -> None:
        """Count a read, and take the windows from files that are no longer read, as after a failed job."""
        self.clock += size
        self.active[file] = self.clock
        self.active.move_to_end(file)
        if len(self.active) > _CROWD:
            in_order.set()
        while self.clock - self.active[oldest := next(iter(self.active))] > BUDGET + len(self.active) * _LAG:
            oldest.close_window()

    def leave(self, file: RemoteFile) -> None:
        self.active.pop(file, None)
        if len(self.active) <= _CROWD:
            in_order.clear()


_shared = _Shared()


class RemoteFile(StoredFile):
    remote = True

    def __init__(self, path: str, stamp: Stamp, label: str, fetch: Fetch) -> None:
        super().__init__(path, stamp, label)
        self.version = path, stamp
        self.fetch = fetch
        self.plan = Ranges()
        self.window: list[_Download] = []
        self.consumed = 0  # since the window opened
        self.begun = False
        self.announced = 0  # when it last was

    def expect(self, offset: int, size: int) -> None:
        with _shared.lock:
            narrow(_THREADS)
            if self.begun:  # a new pass, so what is left of the last will not be read
                self.close_window()
                self.plan.clear()
                self.begun = False
            if size:
                self.announced = _shared.announcements = _shared.announcements + 1
                _shared.unopened.setdefault(self, self.announced)
                self.plan.add(offset, offset + size)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if buffer:
            self.check(offset, len(buffer))
        try:
            while buffer:
                with suppress(CancelledError):  # its window was closed, so look again
                    count = self._read_some(buffer, offset)
                    buffer, offset = buffer[count:], offset + count
        except BaseException:
            with _shared.lock:  # or the program would wait, as it ends, for each queued request to fail in turn
                for file in list(_shared.active):
                    file.close_window()
            raise

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        with _shared.lock:
            self.begun = True
            chunk, stop, planned = self._locate(offset, offset + len(buffer))
        count = stop - offset
        if chunk:
            data = chunk.data.result()
            buffer[:count] = data[offset - chunk.start : stop - chunk.start]
            with _shared.lock:
                self._use(chunk, data, offset, stop)
        elif planned or count > _PAGE:
            self.fetch(buffer[:count], offset)
        else:
            data = self._small(offset)[:count]
            count = len(data)
            buffer[:count] = data
        return count

    def _locate(self, offset: int, stop: int) -> tuple[_Download | None, int, bool]:
        """The chunk that holds a byte, how far one step can read from there, and whether the plan held it instead."""
        if not (self.plan or self.window):
            return None, stop, False
        _shared.touch(self, 0)
        self._widen()
        if (first := _shared.unopened.pop(self, None)) is not None:
            self._open_peers(first)
        if holding := [chunk for chunk in self.window if chunk.start <= offset < chunk.stop]:
            chunk = next((chunk for chunk in holding if chunk.unread.find(offset) is not None), holding[0])
            return chunk, min(stop, chunk.stop), False
        stop = min([stop, *(chunk.start for chunk in self.window if chunk.start > offset)])
        place = self.plan.find(offset) if stop - offset >= SLACK or self._leftover(offset) is None else None
        if place is None:
            return None, stop, False
        if self.window and all(chunk.due < self.consumed for chunk in self.window):  # the reader has skipped ahead
            self.plan = Ranges([(offset, self.plan[place][1]), *list(self.plan)[place + 1 :]])
            for chunk in self.window[:]:
                self._release(chunk)
            self.consumed = 0
        self.plan.cut(offset, stop)
        self._count(stop - offset)
        return None, stop, True

    def _open_peers(self, first: int) -> None:
        """Files that were announced in turn with this one are read with it, and each would wait for its first chunk."""
        peers = [file for file, when in _shared.unopened.items() if first < when < self.announced]
        for file in peers[: max(0, BUDGET // _SHARE - len(_shared.active))]:
            del _shared.unopened[file]
            _shared.touch(file, 0)
            file._widen()

    def _use(self, chunk: _Download, data: memoryview, offset: int, stop: int) -> None:
        chunk.unread.cut(offset, stop)
        if chunk in self.window and all(high - low < SLACK for low, high in chunk.unread):
            for low, high in chunk.unread:
                _shared.leftovers.appendleft((self.version, low, bytes(data[low - chunk.start : high - chunk.start])))
            self._release(chunk)
        while self.window and self.window[0].due < self.consumed:
            self._release(self.window[0])
        self._count(stop - offset)

    def _count(self, size: int) -> None:
        self.consumed += size
        _shared.touch(self, size)
        self._widen()
        if not self.window and all(high - low < SLACK for low, high in self.plan):
            _shared.leave(self)

    def _widen(self) -> None:
        _shared.free_arrived()
        count = len(_shared.active)
        budget = min(BUDGET, max(_FEW_BUDGET, count * _SHARE))
        # It grows only from the second block on, by when all the files that are read together have their share.
        width = min(budget // count, _SHARE + 4 * max(0, self.consumed - _SHARE))
        most = max(_SMALLEST, min(_LARGEST, width // 3))
        room = min(width - sum(chunk.size for chunk in self.window), budget - _shared.held)
        while self.plan and len(self.window) < _CHUNKS and min(most, self.plan[0][1] - self.plan[0][0]) <= room:
            chunk = _Download(self.fetch, *self.plan.take(most), self.consumed + width + _LAG)
            self.window.append(chunk)
            _shared.held += chunk.size
            room -= chunk.size

    def _release(self, chunk: _Download) -> None:
        self.window.remove(chunk)
        chunk.data.cancel()
        _shared.leaving.append(chunk)
        _shared.free_arrived()

    def close_window(self) -> None:
        """Give up the window, and put what it had left back in the plan."""
        for chunk in self.window[::-1]:
            self.plan.extendleft(part for part in reversed(chunk.unread) if part[1] - part[0] >= SLACK)
            self._release(chunk)
        self.consumed = 0
        _shared.leave(self)

    def _leftover(self, offset: int) -> memoryview | None:
        for version, start, data in _shared.leftovers:
            if start <= offset < start + len(data) and version == self.version:
                return memoryview(data)[offset - start :]
        return None

    def _small(self, offset: int) -> memoryview:
        """Some bytes from an offset on, kept for the next small read."""
        start = offset - offset % _PAGE
        with _shared.lock:
            page = _shared.pages.get((self.version, start))
            if page is None and (leftover := self._leftover(offset)):
                return leftover
        page = page or _download(self.fetch, start, min(_PAGE, self.size - start))
        with _shared.lock:
            _shared.pages[self.version, start] = page
            _shared.pages.move_to_end((self.version, start))
            if len(_shared.pages) > _PAGES:
                _shared.pages.popitem(last=False)
        return page[offset - start :]
