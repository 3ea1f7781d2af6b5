"""Tensors that are runs of stored ones, end to end: a parameter in the flat buffers of several ranks."""

import threading
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.dtypes import DType
from ckptbuild.tensors.sources import FileTensor
from ckptbuild.tensors.tensor import BLOCK, Shape, Tensor
from ckptbuild.tensors.views import View


class _Storage:
    """A stored tensor that is read in runs. Their checksums are joined, so that checking it takes no second pass."""

    def __init__(self, tensor: FileTensor) -> None:
        self.tensor = tensor
        self.lock = threading.Lock()
        self.passed: dict[int, tuple[int, int]] = {}  # the start and checksum of each stretch read, by its end
        self.checked = False

    def note(self, start: int, stop: int, data: memoryview) -> None:
        if crc := self.tensor.crc:
            checksum = crc.compute(data)
            with self.lock:
                first, before = self.passed.pop(start, (start, 0))
                self.passed[stop] = first, crc.join(before, checksum, len(data))

    def check(self) -> None:
        """Reads only what has not passed: the padding, and the tensors that an output leaves out."""
        tensor, position, total = self.tensor, 0, 0
        if self.checked or not (crc := tensor.crc):
            return
        with self.lock:
            stretches = sorted((start, stop, checksum) for stop, (start, checksum) in self.passed.items())
        scratch = Scratch()
        for start, stop, checksum in (*stretches, (tensor.count, tensor.count, 0)):
            if start >= position:
                for first in range(position, start, BLOCK):
                    data = tensor.fetch(first, min(first + BLOCK, start), scratch)
                    total, scratch.used = crc.join(total, crc.compute(data), len(data)), 0
                total, position = crc.join(total, checksum, (stop - start) * tensor.dtype.size), stop
        tensor.verify(total)
        self.checked = True


class Run(NamedTuple):
    storage: _Storage
    start: int
    length: int


class Storages:
    """Those of one checkpoint, so that each is checked once, however many tensors lie in it."""

    def __init__(self) -> None:
        self.known: dict[Tensor, _Storage] = {}

    def runs(self, tensors: Iterable[Tensor]) -> list[Run]:
        """All of each tensor, which must lie in order in a file."""
        found = []
        for tensor in tensors:
            base, start = (tensor.base, tensor.offset) if type(tensor) is View and tensor.contiguous else (tensor, 0)
            if not isinstance(base, FileTensor):
                raise ValueError("a flat buffer is not stored in order")
            found.append(Run(self.known.setdefault(base, _Storage(base)), start, tensor.count))
        return found


class Row:
    """Runs, end to end."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self.runs = [run for run in runs if run.length]
        self.starts = [0, *accumulate(run.length for run in self.runs)]
        self.length = self.starts[-1]

    def cut(self, start: int, stop: int) -> list[Run]:
        """The runs that hold these elements."""
        if not 0 <= start <= stop <= self.length:
            raise ValueError("a tensor reaches outside its flat buffer")
        found, index = [], bisect_right(self.starts, start) - 1
        while start < stop:
            run, end = self.runs[index], min(stop, self.starts[index + 1])
            found.append(Run(run.storage, run.start + start - self.starts[index], end - start))
            start, index = end, index + 1
        return found


class Joined(FileTensor):
    """The first elements of some runs; any more are padding. Its digest is of its values, however they were cut."""

    __slots__ = ("row",)

    def __init__(self, dtype: DType, shape: Shape, runs: list[Run]) -> None:
        super().__init__(dtype, shape, runs[0].storage.tensor.file)
        if any(run.storage.tensor.dtype != dtype for run in runs):
            raise ValueError("the parts of a tensor differ in type")
        self.row = Row(Row(runs).cut(0, self.count))

    @property
    def seekable(self) -> bool:
        return all(run.storage.tensor.seekable for run in self.row.runs)

    def expect(self) -> None:
        for storage, start, length in self.row.runs:
            storage.tensor.expect_run(start, start + length)

    def fetch(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        parts = []
        for storage, first, length in self.row.cut(start, stop):
            parts.append(storage.tensor.fetch(first, first + length, scratch))
            if self.digest is None and start % BLOCK == 0 and stop == min(start + BLOCK, self.count):
                storage.note(first, first + length, parts[-1])
        if len(parts) == 1:
            return parts[0]
        whole, offset = scratch.take((stop - start) * self.dtype.size), 0
        for part in parts:
            whole[offset : offset + len(part)] = part
            offset += len(part)
        return whole

    def settings(self) -> object:
        for run in self.row.runs:
            run.storage.check()
        return super().settings()
