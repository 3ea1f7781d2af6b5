"""What a format's writer returns: where each byte of the output goes. `write` then fills it in, in parallel."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from ckptbuild.storage.sink import Sink
from ckptbuild.storage.trees import path_of
from ckptbuild.tensors.pipeline import each_block
from ckptbuild.tensors.tensor import Tensor


class Deferred(NamedTuple):
    """Bytes that are known only after the tensors before them have been written, such as checksums."""

    size: int  # matters only if another part follows, or the file is a member of an archive
    make: Callable[[], bytes]


Part = bytes | Tensor | Deferred


class FileLayout(NamedTuple):
    """A file as a row of parts. The name is relative to the output folder, or '' where the output is this file."""

    name: str
    parts: Sequence[Part]


class ShardedLayout(NamedTuple):
    """A row of parts that runs on through several files of `size` bytes."""

    names: Sequence[str]
    parts: Sequence[Part]
    size: int


class CustomFile(NamedTuple):
    """A file that cannot be laid out ahead, such as a compressed one. `make` writes it at the path given."""

    name: str
    make: Callable[[str], None]


class Finding(NamedTuple):
    """No file, but something for the output's record. It is asked for once the files before it have been written."""

    name: str
    value: Callable[[], object]


LayoutItem = FileLayout | ShardedLayout | CustomFile | Finding
Layout = Sequence[LayoutItem]


def moved(files: Layout, place: str) -> Layout:
    """The same files at a path inside the output. Findings are about a whole output, so they are left out."""

    def path(name: str) -> str:
        return "/".join(filter(None, (place, name)))

    return [
        file._replace(names=[path(name) for name in file.names])
        if isinstance(file, ShardedLayout)
        else file._replace(name=path(file.name))
        for file in files
        if not isinstance(file, Finding)
    ]


def size_of(part: Part) -> int:
    return len(part) if isinstance(part, bytes) else part.size if isinstance(part, Deferred) else part.nbytes


def write(layout: Layout, output: str) -> dict[str, Any]:
    """Write the files in order, at a path where nothing is yet. Returns the findings."""
    findings: dict[str, Any] = {}
    for file in layout:
        with ExitStack() as stack:
            sinks = open_sinks([file], output, stack)
            for sink in sinks.values():
                _fill(sink, list(tensors_in(file)))
            findings |= finish([file], output, sinks)
    return findings


def open_sinks(layout: Layout, output: str, stack: ExitStack, *, keep_open: bool = True) -> dict[int, Sink]:
    """One for each row of parts, by its place in the layout."""
    sinks = {}
    for index, file in enumerate(layout):
        if isinstance(file, FileLayout | ShardedLayout):
            names, size = (file.names, file.size) if isinstance(file, ShardedLayout) else ([file.name], sys.maxsize)
            sinks[index] = stack.enter_context(
                Sink([path_of(output, name) for name in names], size, keep_open=keep_open)
            )
    return sinks


def _placed(file: LayoutItem) -> Iterator[tuple[int, Part]]:
    parts = file.parts if isinstance(file, FileLayout | ShardedLayout) else ()
    return zip(accumulate(map(size_of, parts), initial=0), parts, strict=False)


def tensors_in(file: LayoutItem) -> Iterator[tuple[int, Tensor]]:
    """Each with its offset."""
    return ((offset, part) for offset, part in _placed(file) if isinstance(part, Tensor))


def _fill(sink: Sink, placed: Sequence[tuple[int, Tensor]]) -> None:
    offsets, tensors = [offset for offset, _ in placed], [tensor for _, tensor in placed]
    each_block(tensors, lambda index, start, data: sink.write(data, offsets[index] + start * tensors[index].dtype.size))


def finish(layout: Layout, output: str, sinks: Mapping[int, Sink]) -> dict[str, Any]:
    """Write all that is no tensor, once the tensors have been written. Returns the findings."""
    findings = {}
    for index, file in enumerate(layout):
        if isinstance(file, Finding):
            findings[file.name] = file.value()
        elif isinstance(file, CustomFile):
            os.makedirs(os.path.dirname(path := path_of(output, file.name)), exist_ok=True)
            file.make(path)
        for is_tensor, group in groupby(_placed(file), lambda pair: isinstance(pair[1], Tensor)):
            if not is_tensor:
                offsets, parts = zip(*group, strict=True)
                if data := b"".join(part.make() if isinstance(part, Deferred) else part for part in parts):
                    sinks[index].write(memoryview(data), offsets[0])
    return {name: value for name, value in findings.items() if value}
