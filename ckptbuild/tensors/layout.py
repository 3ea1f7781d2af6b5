"""What a format's writer returns: where each byte of the output goes. `write` then fills it in, in parallel."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from ckptbuild.storage.sink import Sink
from ckptbuild.storage.trees import path_of
from ckptbuild.tensors.pipeline import each_block
from ckptbuild.tensors.tensor import Tensor


class Deferred(NamedTuple):
    """Bytes that are known only after tensors have been written, such as checksums."""

    size: int  # matters only if its file has a tensor, or is a member of an archive
    make: Callable[[], bytes]
    early: bool = False  # whether it needs only the next tensor in its file. Otherwise it waits for all of them.


type Part = bytes | Tensor | Deferred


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


type LayoutItem = FileLayout | ShardedLayout | CustomFile | Finding
type Layout = Sequence[LayoutItem]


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


def write(layout: Layout, output: str, *, direct: bool = False) -> dict[str, Any]:
    """Write the files in order, at a path where nothing is yet. Returns the findings."""
    findings: dict[str, Any] = {}
    for file in layout:
        with ExitStack() as stack:
            rows = open_rows([file], output, stack, direct=direct)
            for row in rows.values():
                each_block(row.tensors, row.write)
            findings |= finish([file], output, rows)
    return findings


class Row:
    """A row of parts that is being written. The bytes before a tensor go with it, so that the file has few gaps."""

    def __init__(self, parts: Sequence[Part], sink: Sink) -> None:
        self.sink, self.lock = sink, threading.Lock()
        self.tensors: list[Tensor] = []
        self.offsets: list[int] = []
        self.before: list[list[tuple[int, bytes | Deferred]]] = []
        self.last: list[tuple[int, bytes | Deferred]] = []
        offset, waiting = 0, self.last[:]
        for part in parts:
            if not isinstance(part, Tensor):
                (waiting if isinstance(part, bytes) or part.early else self.last).append((offset, part))
            elif part.count:
                self.tensors.append(part)
                self.offsets.append(offset)
                self.before.append(waiting)
                waiting = []
            offset += size_of(part)
        self.last += waiting
        self.missing = [tensor.nbytes for tensor in self.tensors]

    def write(self, index: int, start: int, data: memoryview) -> None:
        self.sink.write(data, self.offsets[index] + start * self.tensors[index].dtype.size)
        with self.lock:
            missing = self.missing[index] = self.missing[index] - len(data)
        if not missing:
            self.write_bytes(self.before[index])

    def write_bytes(self, placed: Sequence[tuple[int, bytes | Deferred]]) -> None:
        for offset, part in placed:
            self.sink.write(memoryview(_made(part)), offset)


def _made(part: bytes | Deferred) -> bytes:
    return part if isinstance(part, bytes) else part.make()


def _sink(file: FileLayout | ShardedLayout, output: str, size: int, **options: bool) -> Sink:
    names, cut = (file.names, file.size) if isinstance(file, ShardedLayout) else ([file.name], size)
    return Sink([path_of(output, name) for name in names], size, cut, **options)


def open_rows(layout: Layout, output: str, stack: ExitStack, **options: bool) -> dict[int, Row]:
    """One for each row of parts that has a tensor, by its place in the layout. `options` are those of a `Sink`."""
    return {
        index: Row(file.parts, stack.enter_context(_sink(file, output, sum(map(size_of, file.parts)), **options)))
        for index, file in enumerate(layout)
        if isinstance(file, FileLayout | ShardedLayout) and any(isinstance(part, Tensor) for part in file.parts)
    }


def finish(layout: Layout, output: str, rows: Mapping[int, Row]) -> dict[str, Any]:
    """Write all that is left once the tensors have been written. Returns the findings."""
    findings = {}
    for index, file in enumerate(layout):
        if row := rows.get(index):
            row.write_bytes(row.last)
            assert not row.sink.missing
        elif isinstance(file, Finding):
            findings[file.name] = file.value()
        elif isinstance(file, CustomFile):
            os.makedirs(os.path.dirname(path := path_of(output, file.name)), exist_ok=True)
            file.make(path)
        else:
            data = b"".join(_made(part) for part in file.parts if not isinstance(part, Tensor))
            with _sink(file, output, len(data)) as sink:
                sink.write(memoryview(data), 0)
    return {name: value for name, value in findings.items() if value}
