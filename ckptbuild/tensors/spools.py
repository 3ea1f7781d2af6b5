"""Keeps a remote tensor in a temporary file while a merge passes over it several times, so that it is fetched once."""

import threading
from collections.abc import Callable, Sequence

from ckptbuild.storage.spool import Room, reserved
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.sources import sources_of
from ckptbuild.tensors.tensor import Tensor


def around(inputs: Sequence[Tensor], make: Callable[[Sequence[Tensor]], Tensor]) -> Tensor:
    """The tensor that `make` gives, from inputs that are cheap to read again."""
    own = [_Spooled(one) if any(source.file.remote for source in sources_of([one])) else one for one in inputs]
    spools = [one for one in own if isinstance(one, _Spooled)]
    return _Releasing(make(own), spools) if spools else make(own)


class _Spooled(Tensor):
    __slots__ = ("lock", "missing", "released", "room", "starts")

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.dtype, tensor.shape, (tensor,))
        self.room: Room | None = None
        self.starts: set[int] = set()  # of the spans that the first pass has written
        self.missing, self.released, self.lock = self.count, False, threading.Lock()

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        size = self.dtype.size
        with self.lock:
            if self.room and not self.missing:
                self.room.read_into(data := scratch.take((stop - start) * size), start * size)
                return data
        data = self.inputs[0].read(start, stop, scratch)
        with self.lock:
            if not self.released and start not in self.starts:
                self.room = self.room or reserved(self.nbytes)
                self.room.write(data, start * size)
                self.starts.add(start)
                self.missing -= stop - start
        return data

    def release(self) -> None:
        with self.lock:
            self.room, self.released = None, True


class _Releasing(Tensor):
    """Lets the files go once it has been read through."""

    __slots__ = ("spools", "unread")

    def __init__(self, tensor: Tensor, spools: Sequence[_Spooled]) -> None:
        super().__init__(tensor.dtype, tensor.shape, (tensor,))
        self.spools, self.unread = spools, self.count

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        data = self.inputs[0].read(start, stop, scratch)
        with self.spools[0].lock:
            self.unread -= stop - start
        for spool in self.spools if self.unread <= 0 else ():
            spool.release()
        return data
