"""Computes sums on a GPU. Each call to it has a fixed cost, so it is given many blocks at once."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from ckptbuild.storage.threads import Scratch, spread
from ckptbuild.tensors import kernels
from ckptbuild.tensors.kernels.value import Call, Numbers, Variant
from ckptbuild.tensors.sums import Sum, sum_in
from ckptbuild.tensors.tensor import BLOCK, Tensor

ELEMENTS = 1 << 24  # in a batch. On the device, each step of a kernel takes up to 8 bytes for each.
BYTES = 1 << 29  # of all its inputs

Task = list[tuple[int, int, int]]  # blocks, each as the index of its tensor, its start and its stop
Results = dict[object, memoryview]


class _Block(NamedTuple):
    sum: Sum
    start: int
    stop: int


def sum_on_gpu(tensor: Tensor) -> Sum | None:
    found = sum_in(tensor)
    return found if found and kernels.gpu(found.formula.device) and _width(found) * BLOCK <= BYTES else None


def _width(tensor: Sum) -> int:
    return sum(term.dtype.size for term in tensor.inputs)


def computed(sums: Sequence[Sum | None], tasks: Iterable[Task]) -> Iterator[tuple[Iterable[Task], Results]]:
    """The tasks in batches, each with its sums' blocks. Those with special values are left for the CPU."""
    batch: list[Task] = []
    blocks: dict[_Block, None] = {}
    elements = size = 0
    for task in tasks:
        batch.append(task)
        for index, start, stop in task:
            if tensor := sums[index]:
                blocks[_Block(tensor, start, stop)] = None
                elements, size = elements + stop - start, size + (stop - start) * _width(tensor)
        if elements >= ELEMENTS or size >= BYTES:
            yield batch, _compute(list(blocks))
            batch, blocks, elements, size = [], {}, 0, 0
    yield batch, _compute(list(blocks))


def _compute(blocks: list[_Block]) -> Results:
    calls: dict[_Block, Call] = {}
    # This may take passes over whole tensors, which all threads share.
    spread(blocks, lambda block, scratch: calls.update({block: block.sum.call(block.start, scratch)}), len(blocks))
    groups: dict[Variant, list[_Block]] = {}
    for block in blocks:
        groups.setdefault(calls[block][0], []).append(block)
    results: Results = {}
    for variant, group in groups.items():
        results |= _run(variant, group, [calls[block][1] for block in group])
    return results


def _run(variant: Variant, blocks: list[_Block], scalars: list[Numbers]) -> Results:
    import numpy as np

    first, dtypes = blocks[0].sum, variant[1]
    backend = kernels.gpu(first.formula.device)
    assert backend is not None
    counts = [(stop - start) * tensor.inputs[0].dtype.size // dtypes[0].size for tensor, start, stop in blocks]
    edges = list(accumulate(counts, initial=0))
    size = first.dtype.size * dtypes[0].size // first.inputs[0].dtype.size  # of a real number in the output
    *inputs, out = (backend.buffer(edges[-1] * own) for own in (*(dtype.size for dtype in dtypes), size))

    def part(array: Any, index: int) -> Any:
        own = len(array) // edges[-1]
        return array[edges[index] * own : edges[index + 1] * own]

    def read(index: int, scratch: Scratch) -> None:
        tensor, start, stop = blocks[index]
        for term, array in zip(tensor.inputs, inputs, strict=True):
            part(array, index)[:] = np.frombuffer(term.read(start, stop, scratch), np.uint8)
            scratch.used = 0

    spread(range(len(blocks)), read, len(blocks))
    special = backend.run(variant, inputs, counts, scalars, out)
    return {block: part(out, index).data for index, block in enumerate(blocks) if index not in special}
