"""As much of protocol buffers as these files need. A message is a row of fields: a number and a kind, then a value."""

from typing import Any

from ckptbuild.storage.base import File

_PAGE = 4096
_FIXED = {1: 8, 5: 4}


class LazyBytes:
    """A range of a file that is indexed and sliced like bytes, so that a parser steps over what it does not need."""

    def __init__(self, file: File, offset: int, size: int, page: tuple[int, bytes] = (0, b"")) -> None:
        file.check(offset, size)
        self.file = file
        self.offset = offset
        self.size = size
        self.page = page

    def __len__(self) -> int:
        return self.size

    def __bytes__(self) -> bytes:
        within, data = self.offset - self.page[0], self.page[1]
        if 0 <= within <= len(data) - self.size:
            return data[within : within + self.size]
        return self.file.read(self.offset, self.size)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            start, stop, _ = index.indices(self.size)
            return LazyBytes(self.file, self.offset + start, max(0, stop - start), self.page)
        if not 0 <= index < self.size:
            raise IndexError("a record ends early")
        place = self.offset + index
        if not 0 <= place - self.page[0] < len(self.page[1]):
            self.page = place, self.file.read(place, min(_PAGE, self.file.size - place))
        return self.page[1][place - self.page[0]]


type Data = bytes | LazyBytes


def varint(data: Data, position: int) -> tuple[int, int]:
    """A number of seven bits to the byte, and the position after it."""
    value = shift = 0
    while (byte := data[position]) > 127:
        value |= (byte - 128) << shift
        position += 1
        shift += 7
        if shift > 63:
            raise ValueError("a number does not end")
    return value | byte << shift, position + 1


def fields(data: Data) -> list[tuple[int, Any]]:
    """Each field's number and value: an integer, or a slice of `data`."""
    found = []
    position, end = 0, len(data)
    while position < end:
        tag, position = (byte, position + 1) if (byte := data[position]) < 128 else varint(data, position)
        kind = tag & 7
        if tag < 8 or kind not in (0, 1, 2, 5):
            raise ValueError("a record is not a protocol buffer")
        if kind in _FIXED:
            size = _FIXED[kind]
        else:
            size, position = (byte, position + 1) if (byte := data[position]) < 128 else varint(data, position)
        if kind:
            found.append((tag >> 3, data[position : position + size]))
            position += size
        else:
            found.append((tag >> 3, size))
    if position > end:
        raise ValueError("a record ends early")
    return found


def record(data: Data) -> dict[int, Any]:
    """A message whose fields do not repeat. One that holds zero or nothing may be absent."""
    return dict(fields(data))


def repeated(data: Data, number: int) -> list[Any]:
    return [value for found, value in fields(data) if found == number]


def whole(data: Data) -> bytes:
    """A field's bytes. A damaged one may be a number, of which `bytes` would make that many zeros."""
    return bytes(data[:])


def text(data: Data) -> str:
    """A name. TensorFlow allows any bytes in one, and `raw` gives them back."""
    return whole(data).decode(errors="surrogateescape")


def raw(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def packed(value: int) -> bytes:
    """The reverse of `varint`."""
    data = bytearray()
    while value > 127:
        data.append(value & 127 | 128)
        value >>= 7
    data.append(value)
    return bytes(data)


def message(*pairs: tuple[int, int | bytes]) -> bytes:
    """The reverse of `fields`, for integers and runs of bytes."""
    return b"".join(
        packed(number << 3) + packed(value)
        if isinstance(value, int)
        else packed(number << 3 | 2) + packed(len(value)) + value
        for number, value in pairs
    )
