"""Whether checkpoints grew from the same initial weights, judged by a fixed sample of their matrices.

Networks from other initial weights order their units differently, so their weights do not correlate and their mean is
no working model. The factors of adapters are held to more, since the product of means is not the mean of products.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import batched, pairwise
from typing import Any, NamedTuple

from ckptbuild import progress
from ckptbuild.errors import BadFile, Error
from ckptbuild.storage import digests
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors import average, kernels
from ckptbuild.tensors.checkpoint import Checkpoint, Role
from ckptbuild.tensors.dtypes import FLOAT64, DType, real
from ckptbuild.tensors.kernels.value import Summed, Value
from ckptbuild.tensors.tensor import BLOCK, Tensor

RELATED = 0.1  # the least median correlation of models with one origin
SAMPLE = 1 << 14  # values read from each matrix, and the fewest in all that can show that models are unrelated
_ONE_RUN = 0.5  # the least for the factors of neighbouring checkpoints
_MATRICES = 16  # sampled at a time, until so many that differ have been found
_MOST = 256  # matrices sampled, where nearly all are frozen
_UNPACKED = 1 << 25  # elements of an input that are read whole, where its format cannot seek

_FACTOR = re.compile(r"(?<![a-z])(lora|hada|lokr)(?![a-z])", re.IGNORECASE)
type _Matrices = Mapping[str, Sequence[Tensor]]  # each one's counterpart in every input


class _Likeness(NamedTuple):
    correlations: list[tuple[float, int]]  # of the matrices that differ, each with its number of values
    frozen: int  # matrices that are equal

    @property
    def values(self) -> int:
        return sum(count for _, count in self.correlations)

    @property
    def median(self) -> float:
        """Over values, so that a small matrix's chance correlation counts for little."""
        below, half = 0, self.values / 2
        for correlation, count in sorted(self.correlations):
            if (below := below + count) > half:
                return correlation
        return 1.0


def check(checkpoints: Sequence[Checkpoint], policy: average.Policy, *, allow: bool) -> None:
    """Refuse checkpoints, of different runs, whose mean would be no working model."""
    newest, labels = checkpoints[-1], [checkpoint.label for checkpoint in checkpoints]
    terms = average.terms(checkpoints, policy)
    items = {name: newest.items[key] for name, key in policy.combined(newest).items()}
    weights = {name: terms[name] for name, item in items.items() if item.role is Role.WEIGHT and item.summable}
    matrices = {name: tensors for name, tensors in weights.items() if _is_matrix(tensors[-1])}
    factors = {name: tensors for name, tensors in weights.items() if _FACTOR.search(name) and tensors[-1].shape[1:]}
    factors = factors or (matrices if _are_factors([tensors[-1] for tensors in weights.values()]) else {})
    if not allow:
        _check_factors(factors, labels)
        _check_matrices({name: tensors for name, tensors in matrices.items() if name not in factors}, labels)
    if factors:
        progress.notice(
            "these adapters are averaged factor by factor, as within one run, which only approximates their mean update"
        )


def check_base(terms: _Matrices, labels: Sequence[str]) -> None:
    """Refuse inputs that were not tuned from their base, which comes first."""
    matrices = {name: [*tensors[1:], tensors[0]] for name, tensors in terms.items() if _is_matrix(tensors[0])}
    _check_matrices(matrices, [*labels[1:], labels[0]])


def are_equal(first: Checkpoint, second: Checkpoint) -> bool | None:
    """Whether a sample of the matrices that they share is equal, but for rounding. None if they share none."""
    (likeness,) = _compare(_shared_matrices(first, second), [(0, 1)])
    return not likeness.correlations if likeness.correlations or likeness.frozen else None


def are_unrelated(first: Checkpoint, second: Checkpoint) -> bool:
    """Whether the matrices that they share show different origins."""
    try:
        _check_matrices(_shared_matrices(first, second), [first.label, second.label])
    except Error as error:
        return not isinstance(error, BadFile)
    return False


def _shared_matrices(first: Checkpoint, second: Checkpoint) -> _Matrices:
    ours, theirs = ({i.name: i.tensor for i in c.weights().values() if _is_matrix(i.tensor)} for c in (first, second))
    return {
        name: [own, theirs[name]] for name, own in ours.items() if name in theirs and own.shape == theirs[name].shape
    }


def misplaced(copies: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> tuple[str, str] | None:
    """A copy of a matrix that is clearly more like another of the same shape, and that other."""
    import numpy as np

    from ckptbuild.tensors.arrays import values

    def directions(tensors: Iterable[Tensor]) -> Any:
        rows = np.stack([values(*_sample(tensor)).astype("float64") for tensor in tensors])
        return np.nan_to_num(rows / np.linalg.norm(rows, axis=1, keepdims=True))

    for shape in dict.fromkeys(tensor.shape for tensor in copies.values() if _is_matrix(tensor)):
        peers = [name for name, tensor in weights.items() if tensor.shape == shape and _is_matrix(tensor)]
        if len(peers) > 1 and (own := [name for name in peers if name in copies]):
            with np.errstate(all="ignore"):
                cosines = directions(copies[name] for name in own) @ directions(weights[name] for name in peers).T
            for name, row in zip(own, cosines, strict=True):
                if row.max() > row[peers.index(name)] + 2 * RELATED:
                    return name, peers[row.argmax()]
    return None


def _is_matrix(tensor: Tensor) -> bool:
    """Unlike a bias or a norm's scale, in however many dimensions."""
    return tensor.dtype.kind == "float" and tensor.count > 0 and sum(size > 1 for size in tensor.shape) > 1


def _are_factors(weights: Sequence[Tensor]) -> bool:
    """Whether all but scalars are thin matrices, with a wide one for each tall one of the same rank."""
    sides = [(tensor.shape[0], math.prod(tensor.shape[1:])) for tensor in weights if tensor.count > 1]
    wide = sorted(rows for rows, columns in sides if 2 * rows <= columns)
    tall = sorted(columns for rows, columns in sides if 2 * columns <= rows)
    return wide == tall and 2 * len(wide) == len(sides) > 0


def _check_matrices(matrices: _Matrices, labels: Sequence[str]) -> None:
    if sum(tensors[-1].count for tensors in matrices.values()) < SAMPLE:
        return
    pairs = [(index, len(labels) - 1) for index in range(len(labels) - 1)]
    for label, likeness in zip(labels, _compare(matrices, pairs), strict=False):
        # One new layer on a frozen model is linear, so its mean is the mean of its outputs.
        probe = likeness.frozen and len(likeness.correlations) == 1
        if likeness.values >= SAMPLE and likeness.median < RELATED and not probe:
            raise Error(
                label,
                f"it is unrelated to {labels[-1]} (their weights correlate at {likeness.median:z.2f}), so their "
                "average would be no working model",
                "take checkpoints of one run or base model, or set 'unrelated: allow'",
            )


def _check_factors(factors: _Matrices, labels: Sequence[str]) -> None:
    """Runs with one seed share the factor that starts at random, so each side is judged alone."""
    pairs = list(pairwise(range(len(labels))))
    for wide in (True, False):
        side = {
            name: ts for name, ts in factors.items() if (ts[-1].shape[0] < ts[-1].shape[1]) == wide and ts[-1].count
        }
        for (first, second), likeness in zip(pairs, _compare(side, pairs), strict=True):
            if likeness.median < _ONE_RUN:
                raise Error(
                    f"{labels[first]} and {labels[second]} hold LoRA factors of different runs, whose mean is not the "
                    "mean update",
                    "name their PEFT folders to have them joined, merge each into its base model first, or set "
                    "'unrelated: allow'",
                )


def _compare(matrices: _Matrices, pairs: Sequence[tuple[int, int]]) -> list[_Likeness]:
    """The likeness of each pair of inputs."""

    def cost(name: str) -> int:
        return 0 if all(tensor.seekable for tensor in matrices[name]) else matrices[name][-1].count

    untied = {tensors[-1]: name for name, tensors in sorted(matrices.items())}.values()
    order: list[str] = []
    spent = 0
    for name in sorted(untied, key=lambda name: (cost(name) // (4 * BLOCK), digests.of_value(name)))[:_MOST]:
        if spent < _UNPACKED or len(order) < 3:
            order.append(name)
            spent += cost(name)

    def correlations(name: str) -> list[float | None]:
        sample = cache(_sample)
        return [_correlation(*(sample(matrices[name][index]) for index in pair)) for pair in pairs]

    found: list[list[tuple[float, int]]] = [[] for _ in pairs]
    frozen = [0 for _ in pairs]
    with ThreadPoolExecutor(1 if spent else _MATRICES) as pool:  # small reads from a bucket wait side by side
        for batch in batched(order, _MATRICES, strict=False):
            if all(len(own) >= _MATRICES for own in found):
                break
            for name, results in zip(batch, pool.map(correlations, batch), strict=True):
                progress.current().advance(0)
                for index, result in enumerate(results):
                    if result is None:
                        frozen[index] += 1
                    elif math.isfinite(result):
                        found[index].append((result, min(SAMPLE, matrices[name][-1].count)))
    return [_Likeness(*both) for both in zip(found, frozen, strict=True)]


class _Sample(NamedTuple):
    data: memoryview
    dtype: DType


def _sample(tensor: Tensor) -> _Sample:
    """Values from the middle, since the first and last rows of a table are often padding."""
    start = max(0, (tensor.count - SAMPLE) // 2)
    start = min(start, start - start % BLOCK + BLOCK - SAMPLE)  # within one block
    stop, scratch = min(tensor.count, start + SAMPLE), Scratch()
    if tensor.seekable:
        data = bytearray(tensor.read(start, stop, scratch))
    else:  # what is unpacked is held until its last block has been read
        size, first = tensor.dtype.size, start % BLOCK
        cuts = (bytearray(block[first * size : (first + stop - start) * size]) for block in tensor.blocks(scratch))
        (data,) = [cut for index, cut in enumerate(cuts) if index == start // BLOCK]
    return _Sample(memoryview(data), real(tensor.dtype))


def _moments(elements: list[Value], scalars: list[Value]) -> list[Value | Summed]:
    """Sums about the means given, and whether the two differ anywhere by more than a rounding."""
    (x, y), (x_mean, y_mean, rounding) = (element.to(FLOAT64) for element in elements), scalars
    allowed = rounding * (y.where(y > 0.0, y * -1.0) + 1e-5)
    differ = (x - y > allowed) | (y - x > allowed)
    x, y = x - x_mean, y - y_mean
    return [differ, *map(Summed, (x, y, x * x, y * y, x * y))]


def _correlation(first: _Sample, second: _Sample) -> float | None:
    """None if they are equal, as frozen weights and position tables are. NaN if one is constant or not finite."""
    variant = _moments, (first.dtype, second.dtype), ()
    blocks, rounding = [first.data, second.data], 0 if first.dtype == second.dtype else 2**-7
    count = len(first.data) // first.dtype.size
    differ, x, y, *_ = kernels.run(variant, blocks, (0, 0, rounding), ())
    *_, xx, yy, xy = kernels.run(variant, blocks, (x / count, y / count, rounding), ())
    if not 0 < xx * yy < math.inf:
        return math.nan
    return xy / math.sqrt(xx * yy) if differ else None
