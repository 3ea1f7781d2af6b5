"""NeMo: a tar archive, plain or gzipped, of `model_config.yaml`, the tokenizer's files, and the weights.

Those are `model_weights.ckpt`, one such file in a folder for each model-parallel rank, or a
torch.distributed.checkpoint in `model_weights/`.
"""

import copy
import os
import posixpath
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from ckptbuild import limits, progress
from ckptbuild.errors import BadFile, Unfinished
from ckptbuild.formats import archive
from ckptbuild.formats.archive import rest as rest
from ckptbuild.formats.inner import Inner
from ckptbuild.options import Options
from ckptbuild.storage.base import File, Window
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.spool import spooled
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.layout import CustomFile, FileLayout, Layout, Part, size_of, write
from ckptbuild.tensors.sources import Stored

if TYPE_CHECKING:
    from tarfile import TarFile, TarInfo

_GZIP = b"\x1f\x8b\x08"
_WEIGHTS = re.compile(r"((?:[^/]+/)?model_weights(?:\.ckpt|\.safetensors)?)(/.*)?")
_RECORD = 512
_PIECE = 1 << 20
_SEARCHED_MEMBERS, _SEARCHED_BYTES = 100, 64 << 20  # of an archive that is not called .nemo


class _Container(NamedTuple):
    headers: list[TarInfo]
    gzipped: bool


def recognise(entry: Entry, head: bytes) -> bool:
    gzipped = head.startswith(_GZIP)
    if not gzipped and head[257:262] != b"ustar":
        return False
    if entry.name.endswith(".nemo"):
        return True
    with suppress(BadFile, ValueError), _opened(entry.open()) as tar:
        for _, info in zip(range(_SEARCHED_MEMBERS), _headers(tar), strict=False):
            if _path(info) == "model_config.yaml":
                return True
            if gzipped and info.offset_data + info.size > _SEARCHED_BYTES:
                break
    return False


class _Bounded:
    """`tarfile` reads as much as an archive says that a header has, in several reads."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.seek, self.tell, self.seekable = stream, stream.seek, stream.tell, stream.seekable
        self.taken = 0  # for the present member's header

    def read(self, size: int) -> Any:
        self.taken += size
        limits.check(self.taken, limits.TAR_HEADER_BYTES, "bytes in a tar header")
        return self.stream.read(size)


@contextmanager
def _opened(file: File) -> Iterator[TarFile]:
    import gzip
    import tarfile

    stream: Any = gzip.GzipFile(fileobj=file.stream()) if file.read(0, 3) == _GZIP else file.stream()
    try:
        bounded: Any = _Bounded(stream)
        with tarfile.open(fileobj=bounded, mode="r:") as tar:
            yield tar
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, OverflowError, RecursionError) as error:
        raise Unfinished(file.label, f"truncated or damaged ({error})", "copy it again, or leave it out") from error


def _headers(tar: TarFile) -> Iterator[TarInfo]:
    for info in tar:
        cast(_Bounded, tar.fileobj).taken = 0
        yield info


def _path(info: TarInfo) -> str:
    return posixpath.normpath(info.name)


def read(entry: Entry) -> Checkpoint:
    members, container = _members(entry.open())
    places = dict.fromkeys(found[1] for found in map(_WEIGHTS.fullmatch, members) if found)
    inner = [
        Inner(place, own, posixpath.splitext(place)[0])
        for place, own in archive.inside(entry, members, list(places)).items()
    ]
    values = inner[0].checkpoint.values if inner else {}
    packing = [container.gzipped, [_header(info, 0).hex() for info in container.headers]]
    return archive.assemble(entry, "nemo", archive.Native(members, inner, container), values, packing)


def _members(file: File) -> tuple[dict[str, archive.Member], _Container]:
    """Gzip cannot seek, so there each member is unpacked to a temporary file."""
    members: dict[str, archive.Member] = {}
    container, listed = _Container([], file.read(0, 3) == _GZIP), 0
    with _opened(file) as tar:
        stream = cast(_Bounded, tar.fileobj).stream
        for info in _headers(tar):
            info.pax_headers = {}  # which each member would otherwise keep, however large
            container.headers.append(info)
            limits.check(len(container.headers), limits.MEMBERS, "members")
            limits.check(listed := listed + len(_header(info, 0)), limits.HEADER_BYTES, "bytes of headers")
            if info.size < 0 or info.issparse() or (info.size and not info.isreg()) or _path(info) in members:
                raise ValueError(f"its member '{info.name}' is sparse, repeated, or no plain file")
            limits.check_expansion(info.offset_data + info.size, file.size)
            if info.isreg():
                if container.gzipped:
                    stream.seek(info.offset_data)
                    content = spooled(file.label, info.size, _pieces(stream, info.size))
                else:
                    content = Window(file, info.offset_data, info.size)
                members[_path(info)] = archive.Member(Stored.whole(content), partial(Window, content, 0, info.size))
        # `tarfile` takes a header that is cut or damaged for the end. Zeros follow the true one, then gzip's checksum.
        zeros = 0
        if not container.gzipped:
            stream.seek(tar.offset)
        for piece in _pieces(stream, max(file.size, _PIECE) * 2):
            if any(piece):
                raise EOFError("it has a broken header, or bytes after its last member")
            zeros += len(piece)
        if zeros < _RECORD:
            raise EOFError("it has no end")
    return members, container


def _pieces(stream: Any, size: int) -> Iterator[bytes]:
    while size and (piece := stream.read(min(size, _PIECE))):
        progress.current().advance(0)
        size -= len(piece)
        yield piece


def _header(info: TarInfo, size: int) -> bytes:
    import tarfile

    info = copy.copy(info)
    info.size = size
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8")


def layout(checkpoint: Checkpoint, options: Options) -> Layout:
    contents = archive.contents(checkpoint, options)
    container: _Container = checkpoint.native.container
    parts: list[Part] = []
    for info in container.headers:
        content = contents[_path(info)] if info.isreg() else []
        size = sum(map(size_of, content))
        parts += [_header(info, size), *content, bytes(-size % _RECORD)]
    parts.append(bytes(2 * _RECORD))
    return [CustomFile("", partial(_write_gzipped, parts)) if container.gzipped else FileLayout("", parts)]


def _write_gzipped(parts: Sequence[Part], path: str) -> None:
    """Older releases of NeMo open nothing else. Weights barely shrink, and stored blocks are the same with any zlib."""
    write([FileLayout("", parts)], plain := f"{path}.tar")
    checksum = 0
    with open(plain, "rb") as source, open(path, "xb") as target:
        target.write(_GZIP + bytes(6) + b"\xff")
        while block := source.read(0xFFFF):
            progress.current().advance(0)
            checksum = zlib.crc32(block, checksum)
            target.writelines((struct.pack("<BHH", 0, len(block), len(block) ^ 0xFFFF), block))
        target.write(struct.pack("<BHHII", 1, 0, 0xFFFF, checksum, source.tell() & 0xFFFFFFFF))
    os.remove(plain)
