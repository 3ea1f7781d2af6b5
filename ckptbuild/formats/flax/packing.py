"""MessagePack, read around the arrays' bytes. The msgpack library would hold each array in memory.

An array is extension 1, and a NumPy scalar extension 3. Both hold a packed list of shape, type name and bytes.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptbuild import limits
from ckptbuild.storage.base import File
from ckptbuild.tensors.dtypes import DTYPES, DType
from ckptbuild.tensors.sources import Stored
from ckptbuild.tensors.tensor import Shape, Tensor, as_shape

ARRAY, _COMPLEX, SCALAR = 1, 2, 3
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), (struct.Struct(f">{code}") for code in "fdBHIQbhiq"), strict=True))
# The first byte of each kind, by the size of the length that follows, and of each short one by its length.
_LONG = {
    "map": {2: 0xDE, 4: 0xDF},
    "list": {2: 0xDC, 4: 0xDD},
    "text": {1: 0xD9, 2: 0xDA, 4: 0xDB},
    "bytes": {1: 0xC4, 2: 0xC5, 4: 0xC6},
    "extension": {1: 0xC7, 2: 0xC8, 4: 0xC9},
}
_SHORT = {
    "map": {length: 0x80 + length for length in range(16)},
    "list": {length: 0x90 + length for length in range(16)},
    "text": {length: 0xA0 + length for length in range(32)},
    "bytes": {},
    "extension": {1 << power: 0xD4 + power for power in range(5)},
}
_LONG_KINDS = {code: (kind, size) for kind, codes in _LONG.items() for size, code in codes.items()}
_SHORT_KINDS = {code: (kind, length) for kind, codes in _SHORT.items() for length, code in codes.items()}
_AHEAD = 4096


class Array(NamedTuple):
    tensor: Tensor
    extension: int = ARRAY

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def plain(self) -> bool:
        return self.extension == SCALAR


class Complex(NamedTuple):
    packed: bytes


def load(file: File) -> Any:
    """The file's one value, as dicts, lists, plain values and arrays."""
    reader = _Reader(file)
    value = reader.value(0)
    if reader.position != file.size:
        raise ValueError("there are bytes after its end")
    return value


class _Reader:
    def __init__(self, file: File) -> None:
        self.file = file
        self.position = self.start = self.nodes = self.taken = 0
        self.buffer = b""

    def take(self, size: int) -> bytes:
        self.taken += size
        limits.check(self.taken, limits.HEADER_BYTES, "bytes beside the arrays")
        if self.position + size > self.start + len(self.buffer):
            self.start = self.position
            self.buffer = self.file.read(self.start, max(size, min(_AHEAD, self.file.size - self.start)))
        self.position += size
        return self.buffer[self.position - size - self.start : self.position - self.start]

    def header(self) -> tuple[str, Any]:
        """A kind and its length, or '' and a plain value."""
        code = self.take(1)[0]
        if code in _SHORT_KINDS:
            return _SHORT_KINDS[code]
        if code in _LONG_KINDS:
            kind, size = _LONG_KINDS[code]
            return kind, int.from_bytes(self.take(size))
        if number := _NUMBERS.get(code):
            return "", number.unpack(self.take(number.size))[0]
        return "", code if code < 0x80 else code - 0x100 if code >= 0xE0 else _CONSTANTS[code]

    def value(self, depth: int) -> Any:
        self.nodes += 1
        limits.check(self.nodes, limits.NODES, "parts")
        limits.check(depth, limits.NESTING, "levels of nesting")
        kind, length = self.header()
        match kind:
            case "map":
                found = {self.value(depth + 1): self.value(depth + 1) for _ in range(length)}
                if len(found) < length or any(isinstance(key, tuple) for key in found):
                    raise ValueError("a map's key is repeated, or is an array")
                return found
            case "list":
                return [self.value(depth + 1) for _ in range(length)]
            case "text":
                return self.take(length).decode()
            case "bytes":
                return self.take(length)
            case "extension":
                return self.extension(self.take(1)[0], length, depth + 1)
        return length

    def extension(self, code: int, length: int, depth: int) -> Array | Complex:
        if code == _COMPLEX:
            return Complex(self.take(length))
        end = self.position + length
        if code not in (ARRAY, SCALAR) or self.header() != ("list", 3):
            raise ValueError(f"it holds an extension, number {code}, that is not as Flax writes one")
        shape, name, (kind, size) = as_shape(self.value(depth)), self.value(depth), self.header()
        if name not in DTYPES or DTYPES[name].kind == "opaque":
            raise ValueError(f"an array has the type {name}, which ckptbuild does not read")
        tensor = Stored(DTYPES[name], shape, self.file, self.position)
        self.position += tensor.nbytes
        if (kind, size, self.position) != ("bytes", tensor.nbytes, end):
            raise ValueError("an array's size does not match its shape")
        return Array(tensor, code)


def _header(kind: str, length: int) -> bytes:
    if length in _SHORT[kind]:
        return bytes([_SHORT[kind][length]])
    size = next(size for size in _LONG[kind] if length < 1 << 8 * size)
    return bytes([_LONG[kind][size]]) + length.to_bytes(size)


def _plain(value: Any) -> bytes:
    if type(value) in (str, bytes):
        data = value.encode() if type(value) is str else value
        return _header("text" if type(value) is str else "bytes", len(data)) + data
    if type(value) is list:
        return _header("list", len(value)) + b"".join(map(_plain, value))
    if type(value) is Complex:
        return _header("extension", len(value.packed)) + bytes([_COMPLEX]) + value.packed
    if type(value) is float:
        return b"\xcb" + _NUMBERS[0xCB].pack(value)
    if type(value) is not int:
        return bytes(code for code, constant in _CONSTANTS.items() if constant is value)
    if -32 <= value < 0x80:
        return bytes([value & 0xFF])
    power = next(power for power in range(4) if -(1 << (8 << power) - 1) <= value < 1 << (8 << power))
    return bytes([code := (0xD0 if value < 0 else 0xCC) + power]) + _NUMBERS[code].pack(value)


def parts(value: Any) -> Iterator[bytes | Tensor]:
    """The value in its shortest form, as the msgpack library packs it."""
    if type(value) is dict:
        yield _header("map", len(value))
        for key, child in value.items():
            yield _plain(key)
            yield from parts(child)
    elif type(value) is list:
        yield _header("list", len(value))
        for child in value:
            yield from parts(child)
    elif type(value) is Array:
        tensor = value.tensor
        described = _plain(list(tensor.shape)) + _plain(tensor.dtype.name)
        start = _header("list", 3) + described + _header("bytes", tensor.nbytes)
        yield _header("extension", len(start) + tensor.nbytes) + bytes([value.extension]) + start
        yield tensor
    else:
        yield _plain(value)
