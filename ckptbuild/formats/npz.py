"""npz: a zip archive, stored or deflated, with one npy file for each array.

A member that is not an array of plain numbers (text, pickled objects, records) is never decoded: it is carried whole.
"""

import re
import zlib
from functools import partial
from typing import NamedTuple

from ckptbuild import progress
from ckptbuild.errors import Error
from ckptbuild.formats import flat, npy, zips
from ckptbuild.formats.registry import NpzOptions
from ckptbuild.options import Options
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.dtypes import BFLOAT16, DTYPES, DType
from ckptbuild.tensors.layout import CustomFile, FileLayout, Layout
from ckptbuild.tensors.sources import sources_of
from ckptbuild.tensors.sums import Casts
from ckptbuild.tensors.tensor import Shape, Tensor, as_shape
from ckptbuild.tensors.views import View, row_major

_TYPES = {code: dtype for dtype, code in npy.CODES.items()} | {"V2": BFLOAT16}  # as MLX and JAX write it
_HEADER_BYTES = 10_000  # NumPy's own limit; only records need more
# Long doubles, and the untyped bytes that float8 becomes, are weights: they must not pass for the newest's extras.
_UNKNOWN_NUMBERS = DType("unknown numbers", 1, "quantised")

type _Members = list[tuple[str, list[bytes | Tensor]]]


class _Native(NamedTuple):
    carried: dict[str, str]  # the member's name, for each key whose tensor is a whole member
    big_endian: list[str]
    bfloat16: list[str]


class _Swapped(Tensor):
    """A tensor in the other byte order."""

    __slots__ = ()

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.dtype, tensor.shape, (tensor,))

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        from ckptbuild.tensors.arrays import bits

        data = self.inputs[0].read(start, stop, scratch)
        out = scratch.take(len(data))
        bits(out, self.dtype)[:] = bits(data, self.dtype).byteswap()
        return out


def recognise(entry: Entry, head: bytes) -> bool:
    return zips.first_name(head).endswith(".npy")


def read(entry: Entry) -> Checkpoint:
    archive = zips.Archive(entry.open())
    items: dict[str, Item] = {}
    native = _Native({}, [], [])
    for member, info in archive.members.items():
        name = member.removesuffix(".npy")
        if name in items:
            raise ValueError(f"two of its members are named '{name}'")
        whole = partial(archive.tensor, member, shape=(info.size,))
        carried = whole(DTYPES["variant"])  # which also checks that the member can be read
        descr, fortran, shape, skip = _header(archive, member)
        if dtype := _TYPES.get(descr[1:]):
            tensor: Tensor = archive.tensor(member, dtype, shape, skip)
            if descr[0] == ">":
                tensor = _Swapped(tensor)
                native.big_endian.append(name)
            if dtype is BFLOAT16:
                native.bfloat16.append(name)
            if fortran:
                tensor = View(tensor, shape, 0, row_major(shape[::-1])[::-1])
            items[name] = Item(tensor, Role.WEIGHT, name)
        else:
            numbers = descr[1:2] in ("f", "c", "V")
            items[name] = (
                Item(whole(_UNKNOWN_NUMBERS), Role.WEIGHT, name) if numbers else Item(carried, Role.OTHER, name)
            )
            native.carried[name] = member
    values = flat.scalars({name: item.tensor for name, item in items.items() if name not in native.carried})
    structure = digests.of_value([native.carried, native.big_endian, *native.bfloat16])
    return Checkpoint(entry.label, "npz", items, native, structure, values, suffix=".npz")


def _header(archive: zips.Archive, member: str) -> tuple[str, bool, Shape, int]:
    """An array's type, order and shape, and where its bytes begin. The type is '' for records and other files."""
    import ast

    head = archive.start(member, _HEADER_BYTES)
    if not head.startswith(npy.MAGIC):
        if member.endswith(".npy"):
            raise ValueError(f"'{member}' does not begin as an array does")
        return "", False, (), 0
    start = 10 if head[6] == 1 else 12
    stop = start + int.from_bytes(head[8:start], "little")
    text = head[start:stop].decode("latin-1")
    if re.match(r"\{'descr': *\[", text):
        return "", False, (), 0
    try:
        fields = ast.literal_eval(re.sub(r"(?<=\d)L", "", text))  # Python 2 wrote its long integers as 3L
    except (SyntaxError, MemoryError) as error:
        raise ValueError(f"the header of '{member}' does not parse") from error
    return str(fields["descr"]), fields["fortran_order"], as_shape(fields["shape"]), stop


def layout(checkpoint: Checkpoint, options: Options) -> Layout:
    native: _Native = checkpoint.native or _Native({}, [], [])
    big_endian, bfloat16 = set(native.big_endian), set(native.bfloat16)
    casts = Casts(checkpoint.label)
    members: _Members = []
    for name, item in checkpoint.items.items():
        if name in native.carried:
            members.append((native.carried[name], [item.tensor]))
            continue
        if "\0" in name or len(f"{name}.npy".encode()) > 0xFFFF:
            raise Error(f"npz cannot hold the name {name[:80]!r}", "change it with 'rename'")
        untyped = name in bfloat16 and item.tensor.dtype == BFLOAT16
        tensor = item.tensor if untyped else npy.storable(name, item.tensor, casts)
        code = "V2" if untyped else npy.CODES[tensor.dtype]
        order, tensor = (">", _Swapped(tensor)) if name in big_endian else ("<", tensor)
        members.append((f"{name}.npy", [npy.header(order + code, tensor.shape), tensor]))
    return [
        CustomFile("", partial(_deflate, members))
        if options.view(NpzOptions).compress
        else FileLayout("", zips.lay_out(members))
    ]


def _deflate(members: _Members, path: str) -> None:
    import zipfile

    job, scratch = progress.current(), Scratch()
    tensors = [piece for _, pieces in members for piece in pieces if isinstance(piece, Tensor)]
    job.total += sum(tensor.nbytes for tensor in tensors)
    for source in sources_of(tensors):
        source.expect()
    with zipfile.ZipFile(path, "x") as archive:
        for name, pieces in members:
            info = zipfile.ZipInfo(name)  # dated 1980, so that equal content gives equal bytes
            info.compress_type = zipfile.ZIP_DEFLATED
            with archive.open(info, "w", force_zip64=True) as member:
                # Weights have no long repeats, so looking only for runs is as small and several times as fast.
                vars(member)["_compressor"] = zlib.compressobj(wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)
                for piece in pieces:
                    if isinstance(piece, bytes):
                        member.write(piece)
                        continue
                    for block in piece.blocks(scratch):
                        job.advance(member.write(block))
