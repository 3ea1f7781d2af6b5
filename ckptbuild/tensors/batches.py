"""Computes sums on a GPU. Each call to it has a fixed cost, so it is given many blocks at once.

A batch is prepared, read, computed and used by different threads, so that four batches are under way.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

from ckptbuild import progress
from ckptbuild.storage.threads import Scratch, ahead, spread
from ckptbuild.tensors import kernels
from ckptbuild.tensors.kernels.value import Call, Numbers, Variant
from ckptbuild.tensors.sources import Stored
from ckptbuild.tensors.sums import Sum, sum_in
from ckptbuild.tensors.tensor import BLOCK, Tensor

ELEMENTS = 1 << 24  # in a batch. On the device, each step of a kernel takes up to 8 bytes for each.
BYTES = 1 << 28  # of all its inputs

type Task = list[tuple[int, int, int]]  # blocks, each as the index of its tensor, its start and its stop
type Results = dict[object, memoryview]
type Computed = tuple[Iterable[Task], Results]


class _Block(NamedTuple):
    sum: Sum
    start: int
    stop: int


def sum_on_gpu(tensor: Tensor) -> Sum | None:
    found = sum_in(tensor)
    return found if found and kernels.gpu(found.formula.device) and _width(found) * BLOCK <= BYTES else None


def _width(tensor: Sum) -> int:
    return sum(term.dtype.size for term in tensor.inputs)


@contextmanager
def computed(sums: Sequence[Sum | None], tasks: Iterable[Task]) -> Iterator[Iterable[Computed]]:
    """The tasks in batches, each with its sums' blocks. Those with special values are left for the CPU."""
    if not any(sums):
        yield [(tasks, {})]
        return
    with ExitStack() as steps:
        prepared = steps.enter_context(closing(ahead(_prepared, _batches(sums, tasks))))
        read = steps.enter_context(closing(ahead(_read, prepared)))
        yield steps.enter_context(closing(ahead(_computed, read)))


def _batches(sums: Sequence[Sum | None], tasks: Iterable[Task]) -> Iterator[tuple[list[Task], list[_Block]]]:
    """None exceeds the limits, since PyTorch rounds pinned memory up to a power of two."""
    batch: list[Task] = []
    blocks: list[_Block] = []
    filled = 0.0
    for task in tasks:
        own = [_Block(tensor, start, stop) for index, start, stop in task if (tensor := sums[index])]
        share = sum((stop - start) * max(1 / ELEMENTS, _width(tensor) / BYTES) for tensor, start, stop in own)
        if batch and filled + share > 1:
            yield batch, blocks
            batch, blocks, filled = [], [], 0.0
        batch.append(task)
        blocks += own
        filled += share
    yield batch, blocks


def _prepared(batch: tuple[list[Task], list[_Block]]) -> tuple[list[Task], list[_Group]]:
    tasks, blocks = batch
    calls: dict[_Block, Call] = {}
    # This may take passes over whole tensors, which all threads share.
    spread(blocks, lambda block, scratch: calls.update({block: block.sum.call(block.start, scratch)}), len(blocks))
    groups: dict[Variant, dict[_Block, Numbers]] = {}
    for block in blocks:
        variant, scalars = calls[block]
        groups.setdefault(variant, {})[block] = scalars
    return tasks, [_Group(variant, scalars) for variant, scalars in groups.items()]


def _read(batch: tuple[list[Task], list[_Group]]) -> tuple[list[Task], list[_Group]]:
    for group in batch[1]:
        group.read()
    return batch


def _computed(batch: tuple[list[Task], list[_Group]]) -> Computed:
    return batch[0], {block: data for group in batch[1] for block, data in group.compute().items()}


class _Place(Scratch):
    """Has stored elements read straight into the memory that the device copies."""

    def __init__(self, memory: memoryview) -> None:
        self.memory, self.held = memory, {}

    def take(self, size: int, offset: int = 0) -> memoryview:
        return self.memory


class _Group:
    """The blocks of a batch that have the same kernel. They lie end to end, in an array for each input."""

    def __init__(self, variant: Variant, scalars: dict[_Block, Numbers]) -> None:
        self.variant, self.blocks, self.scalars = variant, list(scalars), list(scalars.values())
        first = self.blocks[0].sum
        backend = kernels.gpu(first.formula.device)
        assert backend is not None
        halves = first.inputs[0].dtype.size // variant[1][0].size
        self.backend, self.size = backend, first.dtype.size // halves  # of a real number in the output
        self.counts = [(b.stop - b.start) * b.sum.inputs[0].dtype.size // variant[1][0].size for b in self.blocks]
        self.edges = list(accumulate(self.counts, initial=0))
        self.inputs: list[Any] = []

    def _part(self, array: Any, index: int) -> Any:
        size = len(array) // self.edges[-1]
        return array[self.edges[index] * size : self.edges[index + 1] * size]

    def read(self) -> None:
        self.inputs = [self.backend.buffer(self.edges[-1] * dtype.size) for dtype in self.variant[1]]
        spread(range(len(self.blocks)), self._read_block, len(self.blocks))

    def _read_block(self, index: int, scratch: Scratch) -> None:
        progress.current().advance(0)  # which raises after an interrupt
        tensor, start, stop = self.blocks[index]
        for term, array in zip(tensor.inputs, self.inputs, strict=True):
            if type(term) is Stored:
                term.read(start, stop, _Place(self._part(array, index).data))
            else:
                self._part(array, index)[:] = term.read(start, stop, scratch)
                scratch.used = 0

    def compute(self) -> Results:
        inputs, self.inputs, out = self.inputs, [], self.backend.buffer(self.edges[-1] * self.size)
        special = self.backend.run(self.variant, inputs, self.counts, self.scalars, out)
        return {block: self._part(out, index).data for index, block in enumerate(self.blocks) if index not in special}
