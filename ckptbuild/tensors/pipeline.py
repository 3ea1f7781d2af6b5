"""Streams the blocks of many tensors across the cores."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext

from ckptbuild import progress
from ckptbuild.storage.threads import Scratch, spread
from ckptbuild.tensors.sources import sources_of
from ckptbuild.tensors.tensor import BLOCK, Tensor

Visit = Callable[[int, int, memoryview], None]
_Batch = list[tuple[int, int, int]]

_SMALL = 1 << 14  # below this many elements a block costs more in Python than in arithmetic
_interpreting = threading.Lock()


def each_block(tensors: Sequence[Tensor], visit: Visit) -> None:
    """Call `visit(index of the tensor, first element, bytes)` for every block, from several threads."""
    job = progress.current()
    job.total += sum(tensor.nbytes for tensor in tensors)
    for source in sources_of(tensors):
        source.expect()

    def work(batch: _Batch, scratch: Scratch) -> None:
        # Threads that all run small blocks only fight over the interpreter lock, so those take turns.
        small = sum(stop - start for _, start, stop in batch) < _SMALL * len(batch)
        with _interpreting if small else nullcontext():
            for index, start, stop in batch:
                data = tensors[index].read(start, stop, scratch)
                visit(index, start, data)
                job.advance(len(data))
                scratch.used = 0

    spread(_batches(tensors), work, 1 + sum(tensor.count for tensor in tensors) // BLOCK)


def _batches(tensors: Sequence[Tensor]) -> Iterator[_Batch]:
    batch: _Batch = []
    held = 0
    for index, tensor in enumerate(tensors):
        for start in range(0, tensor.count, BLOCK):
            stop = min(start + BLOCK, tensor.count)
            batch.append((index, start, stop))
            held += stop - start
            if held >= BLOCK:
                yield batch
                batch, held = [], 0
    if batch:
        yield batch


def read_through(tensors: Iterable[Tensor]) -> None:
    """Read the sources that have not been, so that each has its digest and has passed its checksum."""
    unread = dict.fromkeys(source for source in sources_of(tensors) if source.digest is None)
    if unread:
        each_block(list(unread), lambda index, start, data: None)
