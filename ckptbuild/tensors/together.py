"""Writes the outputs of several targets in one pass, so that each input block is read and hashed once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from ckptbuild import progress
from ckptbuild.errors import Error
from ckptbuild.storage import gathering
from ckptbuild.storage.threads import Scratch, spread
from ckptbuild.tensors import batches, layout, sums
from ckptbuild.tensors.layout import FileLayout, Layout, Row, ShardedLayout
from ckptbuild.tensors.sources import FileTensor, sources_of
from ckptbuild.tensors.tensor import BLOCK, Tensor

_HELD_BYTES = 32 << 20  # of shared blocks, on each thread. Any further ones are read again for each output.
_OPEN_FILES = 64


class _Output:
    def __init__(self, files: Layout, path: str) -> None:
        self.files, self.path, self.job = files, path, progress.current()
        self.uses_gpu = _uses_gpu(files)  # asked before the shared pass, since the device may be missing
        self.findings: dict[str, Any] | None = None
        self.error: BaseException | None = None


class _Placed(NamedTuple):
    output: _Output
    tensor: Tensor
    row: Row
    place: int  # among the row's tensors


class _Group(NamedTuple):
    """Tensors of one size that are made from the same stored ones."""

    placed: list[_Placed]
    shared: list[FileTensor]


def write(files: Layout, path: str) -> dict[str, Any]:
    """As `layout.write`, but along with the other jobs of a gathering. One that fails does not stop the others."""
    output = _Output(files, path)
    gathering.join(output, _write_all)
    if output.findings is None:
        raise output.error or Error("the pass that it shared with other targets failed", "build again")
    return output.findings


def _write_all(outputs: Sequence[_Output]) -> None:
    alone = [output for output in outputs if len(outputs) == 1 or output.uses_gpu]
    for output in alone:
        with _Guard(output):
            output.findings = layout.write(output.files, output.path, direct=not output.job.read_soon)
    _write_together([output for output in outputs if output not in alone])


def _uses_gpu(files: Layout) -> bool:
    rows = (file.parts for file in files if isinstance(file, FileLayout | ShardedLayout))
    return any(isinstance(part, Tensor) and batches.sum_on_gpu(part) for parts in rows for part in parts)


def _write_together(outputs: Sequence[_Output]) -> None:
    keep_open = sum(len(output.files) for output in outputs) <= _OPEN_FILES
    stacks = {output: ExitStack() for output in outputs}
    rows: dict[_Output, dict[int, Row]] = {}
    placed: list[_Placed] = []
    for output in outputs:
        with _Guard(output):
            options = {"keep_open": keep_open, "direct": not output.job.read_soon}
            rows[output] = layout.open_rows(output.files, output.path, stacks[output], **options)
            for row in rows[output].values():
                placed += (_Placed(output, tensor, row, place) for place, tensor in enumerate(row.tensors))
    groups = _grouped(placed)
    for one in placed:
        one.output.job.total += one.tensor.nbytes
    for source in dict.fromkeys(sources_of(one.tensor for group in groups for one in group.placed)):
        source.expect()
    try:
        spread(_blocks(groups), _write_block, 1 + sum(group.placed[0].tensor.count for group in groups) // BLOCK)
    finally:
        for output in outputs:
            with _Guard(output):
                with stacks[output]:
                    findings = None if output.error else layout.finish(output.files, output.path, rows[output])
                output.findings = findings


class _Guard:
    """Does some work for one output, and keeps its failure to itself."""

    def __init__(self, output: _Output) -> None:
        self.output, self.active = output, output.job.active()

    def __enter__(self) -> None:
        self.active.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        self.active.__exit__(None, None, None)
        self.output.error = self.output.error or error
        return isinstance(error, Exception)


def _grouped(placed: Sequence[_Placed]) -> list[_Group]:
    owners: dict[FileTensor, list[_Placed]] = {}
    groups: dict[int, list[_Placed]] = {}
    for one in placed:
        own = [source for source in sources_of([one.tensor]) if source.count == one.tensor.count]
        group, *others = [*{id(owners[source]): owners[source] for source in own if source in owners}.values()] or [[]]
        for other in others:
            group += groups.pop(id(other))
            owners |= {source: group for source in sources_of(p.tensor for p in other) if owners.get(source) is other}
        groups.setdefault(id(group), group).append(one)
        owners |= dict.fromkeys(own, group)
    result = []
    for group in groups.values():
        uses = Counter(source for source in sources_of(one.tensor for one in group) if owners.get(source) is group)
        result.append(_Group(group, [source for source, count in uses.most_common() if count > 1]))
    return result


def _blocks(groups: Sequence[_Group]) -> Iterator[tuple[_Group, int]]:
    return ((group, start) for group in groups for start in range(0, group.placed[0].tensor.count, BLOCK))


def _write_block(task: tuple[_Group, int], scratch: Scratch) -> None:
    (placed, shared), start = task
    if not (live := [one for one in placed if not one.output.error]):
        return
    stop = min(start + BLOCK, placed[0].tensor.count)
    for source in shared:
        if scratch.used < _HELD_BYTES:
            with suppress(Exception):  # each output that needs the block will meet the same error
                scratch.held[source, start, stop] = source.read(start, stop, scratch)
    if placed[0].tensor.count >= BLOCK:  # a smaller one does not repay compiling
        with suppress(Exception):
            sums.compute_ahead(filter(None, (sums.sum_in(one.tensor) for one in live)), start, stop, scratch)
    mark = scratch.used
    for output, tensor, row, place in live:
        with _Guard(output):
            row.write(place, start, data := tensor.read(start, stop, scratch))
            output.job.advance(len(data))
        scratch.used = mark
