"""What a format's writer returns: where each byte of the output goes. `write` then fills it in, in parallel."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ckptbuild.storage.sink import Sink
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
    findings = {}
    for file in layout:
        names, size = (file.names, file.size) if isinstance(file, ShardedLayout) else ([file.name], sys.maxsize)
        paths = [os.path.join(output, name) if name else output for name in names]
        if isinstance(file, Finding):
            findings[file.name] = file.value()
        elif isinstance(file, CustomFile):
            os.makedirs(os.path.dirname(paths[0]), exist_ok=True)
            file.make(paths[0])
        else:
            with Sink(paths, size) as sink:
                _fill(sink, file.parts)
    return {name: value for name, value in findings.items() if value}


def _fill(sink: Sink, parts: Sequence[Part]) -> None:
    tensors: list[Tensor] = []
    offsets: list[int] = []
    between: list[tuple[int, list[bytes | Deferred]]] = [(0, [])]
    offset = 0
    for part in parts:
        offset += size_of(part)
        if isinstance(part, Tensor):
            tensors.append(part)
            offsets.append(offset - part.nbytes)
            between.append((offset, []))
        else:
            between[-1][1].append(part)
    each_block(tensors, lambda index, start, data: sink.write(data, offsets[index] + start * tensors[index].dtype.size))
    for offset, run in between:
        if data := b"".join(part.make() if isinstance(part, Deferred) else part for part in run):
            sink.write(memoryview(data), offset)
