"""The checksums that formats store, for blocks that arrive in any order."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from fastcrc import crc32

_ONE = 1 << 31  # the polynomial 1: these checksums keep their bits in reverse


class Crc(NamedTuple):
    compute: Callable[[Any], int]
    polynomial: int

    def join(self, first: int, second: int, length: int) -> int:
        """The checksum of two runs of bytes, from theirs and the length of the second."""
        return _multiply(_shift(length, self.polynomial), first, self.polynomial) ^ second if first else second


CRC32 = Crc(crc32.iso_hdlc, 0xEDB88320)  # zip
CRC32C = Crc(crc32.iscsi, 0x82F63B78)  # TensorFlow


def _multiply(left: int, right: int, polynomial: int) -> int:
    product = 0
    for bit in f"{left:032b}":
        if bit == "1":
            product ^= right
        right = (right >> 1) ^ polynomial if right & 1 else right >> 1
    return product


@lru_cache(maxsize=1024)
def _shift(length: int, polynomial: int) -> int:
    """x to the power of the bits in `length` bytes."""
    if length < 4:
        return _ONE >> (8 * length)
    half = _shift(length // 2, polynomial)
    return _multiply(_multiply(half, half, polynomial), _shift(length % 2, polynomial), polynomial)
