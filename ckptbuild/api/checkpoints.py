"""One checkpoint of any format, as a mapping of names to NumPy arrays."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptbuild import formats
from ckptbuild.api.runs import Inspection
from ckptbuild.api.scoring import is_score
from ckptbuild.rules.base import listed
from ckptbuild.runs.member import Member
from ckptbuild.storage import entries
from ckptbuild.tensors import names, pipeline
from ckptbuild.tensors.checkpoint import Item
from ckptbuild.tensors.tensor import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray


class TensorInfo(NamedTuple):
    """What is known of a tensor without reading it."""

    role: str  # weight, optimizer or other
    dtype: str  # as stored
    shape: tuple[int, ...]
    size: int  # bytes


def info_of(item: Item) -> TensorInfo:
    tensor = item.tensor
    # The shape of TensorFlow's strings counts their bytes, and their extent is what a user knows as the shape.
    return TensorInfo(item.role.value, tensor.dtype.name, getattr(tensor, "extent", tensor.shape), tensor.nbytes)


class CheckpointFile(Mapping[str, "NDArray[Any]"]):
    """A read-only mapping. Each look-up reads that tensor alone into a new array, and checks its stored checksum.

    bfloat16 comes as float32, strings as objects, and other types that NumPy lacks as their bits.
    """

    def __init__(self, member: Member, keys: Sequence[str] = ()) -> None:
        facts = member.save.facts(hold=True)
        checkpoint = names.with_key(member.save.open(), keys)
        items = checkpoint.weights() if keys else checkpoint.items
        called = {own: item.name if len(keys) == 1 else names.full_name(item) for own, item in items.items()}
        uses = Counter(called.values())
        self._items = {name if uses[name] == 1 else own: items[own] for own, name in called.items()}
        # A weight that is one number, such as a temperature, is no metric.
        weights = {names.full_name(item) for item in member.save.open().weights().values()}
        metrics = {name: value for name, value in facts.metrics.items() if name not in weights or is_score(name)}
        self._entry = member.entry
        self.path: str = member.entry.label
        self.format: str = facts.format
        self.step: int | None = (
            member.step if member.run.clock != "epoch" and facts.counter != member.step else facts.step
        )
        self.epoch: int | None = facts.epoch if member.epoch is None else member.epoch
        self.metrics: Mapping[str, float] = MappingProxyType(metrics)
        self.tensors: Mapping[str, TensorInfo] = MappingProxyType({n: info_of(i) for n, i in self._items.items()})

    def __getitem__(self, name: str) -> "NDArray[Any]":  # noqa: UP037  `inspect` would fail to find it
        tensor = self._items[name].tensor
        try:
            return _array(tensor, self.tensors[name].shape)
        finally:
            entries.verify([self._entry])

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"<CheckpointFile {self.path!r}: {self.format}, step {self.step}, {len(self)} tensors>"


def open_checkpoint(path: str | os.PathLike[str], *, key: str | Sequence[str] | None = None) -> CheckpointFile:
    """Open a checkpoint, or the newest of a run. With `key`, it holds the tensors below that dotted path alone."""
    return CheckpointFile(Inspection(os.fspath(path)).newest(), listed(key))


def _array(tensor: Tensor, shape: tuple[int, ...]) -> NDArray[Any]:
    import numpy as np

    from ckptbuild.tensors.arrays import values

    if (strings := formats.strings_of(tensor)) is not None:
        return np.array(strings, object).reshape(shape)
    whole = np.empty(tensor.count, values(bytearray(), tensor.dtype).dtype)

    def keep(index: int, start: int, data: memoryview) -> None:
        block = values(data, tensor.dtype)
        whole[start : start + len(block)] = block

    pipeline.each_block([tensor], keep)
    pipeline.read_through([tensor])  # a view reads only a part of what its checksum covers
    return whole.reshape(tensor.shape)
