"""Tensors that come straight from a file. Each block is hashed and checksummed as it passes, while it is in cache."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator

from xxhash import xxh3_128_digest

from ckptbuild.errors import BadFile
from ckptbuild.storage.base import File
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.crc import Crc
from ckptbuild.tensors.dtypes import UINT8, DType
from ckptbuild.tensors.nans import NanChecked
from ckptbuild.tensors.tensor import BLOCK, Shape, Tensor


class Hashed(Tensor):
    """Knows its digest and its checksum once every block has been read, in whatever order."""

    __slots__ = ("checksum", "crc", "digest", "leaves")
    hashed = True

    def __init__(self, dtype: DType, shape: Shape, crc: Crc | None = None, inputs: tuple[Tensor, ...] = ()) -> None:
        super().__init__(dtype, shape, inputs)
        self.crc = crc
        self.checksum = 0
        self.digest: bytes | None = None if self.count else b""
        self.leaves: dict[int, tuple[bytes, int, int]] | None = {} if self.count > BLOCK else None

    @abstractmethod
    def fetch(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        """As `read`, with no hashing."""

    def finish(self, digest: bytes, checksum: int) -> None:
        self.checksum = checksum
        self.digest = digest
        self.leaves = None

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        if scratch.held and (held := scratch.held.get((self, start, stop))) is not None:
            return held
        data = self.fetch(start, stop, scratch)
        if self.digest is None and start % BLOCK == 0 and (stop == self.count or stop - start == BLOCK):
            digest = xxh3_128_digest(data) if self.hashed else b""
            checksum = self.crc.compute(data) if self.crc else 0
            if self.count <= BLOCK:
                self.finish(digest, checksum)
            elif (leaves := self.leaves) is not None:
                leaves[start] = digest, checksum, len(data)
                if len(leaves) * BLOCK >= self.count:
                    self._join([leaves[first] for first in range(0, self.count, BLOCK)])
        return data

    def _join(self, leaves: list[tuple[bytes, int, int]]) -> None:
        total = 0
        if self.crc:
            for _, checksum, length in leaves:
                total = self.crc.join(total, checksum, length)
        self.finish(xxh3_128_digest(b"".join(leaf[0] for leaf in leaves)), total)


class FileTensor(Hashed):
    """Part of an input. `stored` is the checksum that the format keeps for it; `name` is for the message."""

    __slots__ = ("file", "name", "stored")

    def __init__(
        self, dtype: DType, shape: Shape, file: File, name: str = "", crc: Crc | None = None, stored: int = 0
    ) -> None:
        super().__init__(dtype, shape, crc)
        self.file = file
        self.name = name
        self.stored = stored

    def expect(self) -> None:
        """Tell the file what is about to be read."""

    def expect_run(self, start: int, stop: int) -> None:
        """As `expect`, for some of its elements."""

    def verify(self, checksum: int) -> None:
        if self.crc and checksum != self.stored:
            raise BadFile(self.file.label, f"'{self.name}' fails its stored checksum", "restore the file from a copy")

    def finish(self, digest: bytes, checksum: int) -> None:
        self.verify(checksum)
        super().finish(digest, checksum)

    def settings(self) -> object:
        assert self.digest is not None
        return self.digest.hex()


class Stored(FileTensor):
    """Elements that lie in order in a file."""

    __slots__ = ("offset",)

    def __init__(
        self,
        dtype: DType,
        shape: Shape,
        file: File,
        offset: int,
        name: str = "",
        crc: Crc | None = None,
        stored: int = 0,
    ) -> None:
        super().__init__(dtype, shape, file, name, crc, stored)
        file.check(offset, self.count * dtype.size)
        self.offset = offset

    @classmethod
    def whole(cls, file: File) -> Stored:
        """All of a file, as bytes."""
        return cls(UINT8, (file.size,), file, 0)

    def expect(self) -> None:
        self.file.expect(self.offset, self.nbytes)

    def expect_run(self, start: int, stop: int) -> None:
        self.file.expect(self.offset + start * self.dtype.size, (stop - start) * self.dtype.size)

    def fetch(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        offset = self.offset + start * self.dtype.size
        data = scratch.take((stop - start) * self.dtype.size, offset)
        self.file.read_into(data, offset)
        return data


class _ChecksumOnly(Hashed):
    __slots__ = ()
    hashed = False

    def fetch(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        return self.inputs[0].read(start, stop, scratch)


def checksummed(tensor: Tensor, crc: Crc) -> Hashed:
    """The tensor for a writer to lay out, whose `checksum` is right once it has been written."""
    if isinstance(tensor, Hashed) and tensor.crc is crc:
        return tensor
    wrapped = _ChecksumOnly(tensor.dtype, tensor.shape, crc, (tensor,))
    if isinstance(tensor, NanChecked) and isinstance(source := tensor.inputs[0], FileTensor) and source.crc is crc:
        wrapped.finish(b"", source.stored)  # the source is checked against it, so it need not be computed twice
    return wrapped


def sources_of(tensors: Iterable[Tensor]) -> Iterator[FileTensor]:
    """The stored tensors that these are computed from, in the order of use, with any repeats."""
    for tensor in tensors:
        if isinstance(tensor, FileTensor):
            yield tensor
        else:
            yield from sources_of(tensor.inputs)
