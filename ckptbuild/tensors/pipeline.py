"""Streams the blocks of many tensors across the cores."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

from ckptbuild import progress
from ckptbuild.storage.threads import Scratch, spread
from ckptbuild.tensors import batches
from ckptbuild.tensors.batches import Results, Task
from ckptbuild.tensors.sources import sources_of
from ckptbuild.tensors.tensor import BLOCK, Tensor

type Visit = Callable[[int, int, memoryview], None]

_SMALL = 1 << 14  # below this many elements a block costs more in Python than in arithmetic
_interpreting = threading.Lock()


def each_block(tensors: Sequence[Tensor], visit: Visit) -> None:
    """Call `visit(index of the tensor, first element, bytes)` for every block, from several threads."""
    job = progress.current()
    job.total += sum(tensor.nbytes for tensor in tensors)
    for source in sources_of(tensors):
        source.expect()

    def work(task: Task, scratch: Scratch, computed: Results) -> None:
        # Threads that all run small blocks only fight over the interpreter lock, so those take turns.
        small = sum(stop - start for _, start, stop in task) < _SMALL * len(task)
        scratch.held = computed
        with _interpreting if small else nullcontext():
            for index, start, stop in task:
                data = tensors[index].read(start, stop, scratch)
                visit(index, start, data)
                job.advance(len(data))
                scratch.used = 0

    count, sums = 1 + sum(tensor.count for tensor in tensors) // BLOCK, list(map(batches.sum_on_gpu, tensors))
    with batches.computed(sums, _tasks(tensors)) as ready:
        for tasks, computed in ready:
            spread(tasks, partial(work, computed=computed), count)


def _tasks(tensors: Sequence[Tensor]) -> Iterator[Task]:
    task: Task = []
    held = 0
    for index, tensor in enumerate(tensors):
        for start in range(0, tensor.count, BLOCK):
            stop = min(start + BLOCK, tensor.count)
            task.append((index, start, stop))
            held += stop - start
            if held >= BLOCK:
                yield task
                task, held = [], 0
    if task:
        yield task


def read_through(tensors: Iterable[Tensor]) -> None:
    """Read the sources that have not been, so that each has its digest and has passed its checksum."""
    unread = dict.fromkeys(source for source in sources_of(tensors) if source.digest is None)
    if unread:
        each_block(list(unread), lambda index, start, data: None)
