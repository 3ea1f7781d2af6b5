"""Refuses a NaN in a weight that is copied. A sum finds its own, in the kernel."""

from collections.abc import Iterable

from ckptbuild.errors import Error
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors import kernels
from ckptbuild.tensors.checkpoint import Item, Role
from ckptbuild.tensors.dtypes import EXPONENT, DType, real
from ckptbuild.tensors.kernels.value import Value
from ckptbuild.tensors.tensor import Tensor
from ckptbuild.tensors.views import View

UNINITIALISED = "._float_tensor"  # fairseq's buffers that only mark a device
_WORTH_COMPILING = 1 << 26  # elements. Fewer are scanned in less time than LLVM takes to start.


def is_checked(item: Item) -> bool:
    """Whether a NaN in it means a broken model."""
    codes = item.unit and item.name.endswith("weight")  # which may be any bits, stored as floats
    return item.role is Role.WEIGHT and item.tensor.dtype.floating and not (codes or item.name.endswith(UNINITIALISED))


def nan_error(label: str, name: str) -> Error:
    return Error(label, f"'{name}' holds a NaN", "use a checkpoint from before it appeared, or set 'nonfinite: allow'")


class NanCheck:
    """Wraps the tensors of one checkpoint, of which `copied` will be read. Those that were tied still are."""

    def __init__(self, label: str, copied: Iterable[Tensor]) -> None:
        self.label = label
        self.large = sum(tensor.count for tensor in copied) > _WORTH_COMPILING
        self.made: dict[Tensor, Tensor] = {}

    def of(self, name: str, tensor: Tensor) -> Tensor:
        if tensor not in self.made:
            if type(tensor) is View and tensor.tied:
                self.made[tensor] = tensor.over(self.of(name, tensor.base))
            else:
                self.made[tensor] = NanChecked(tensor, self.label, name, large=self.large)
        return self.made[tensor]


class NanChecked(Tensor):
    """The same bytes. Each block is scanned as it passes, while it is in cache."""

    __slots__ = ("label", "large", "name")

    def __init__(self, tensor: Tensor, label: str, name: str, *, large: bool) -> None:
        super().__init__(tensor.dtype, tensor.shape, (tensor,))
        self.label = label
        self.name = name
        self.large = large

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        data, dtype = self.inputs[0].read(start, stop, scratch), real(self.dtype)
        if (self.large or _has_huge_value(data, dtype)) and kernels.run((_is_nan, (dtype,), ()), [data], (), ())[0]:
            raise nan_error(self.label, self.name)
        return data


def _has_huge_value(data: memoryview, dtype: DType) -> bool:
    """Whether an element's highest byte is one that a NaN can have."""
    highest = bytearray(data)[dtype.size - 1 :: dtype.size]
    return any(byte in highest or byte | 0x80 in highest for byte in range(EXPONENT[dtype] >> 8 * dtype.size - 8, 0x80))


def _is_nan(elements: list[Value], _: object) -> list[Value]:
    """The kernel. As integers, NaNs lie above infinity."""
    dtype = elements[0].dtype
    return [elements[0].bits() & (1 << 8 * dtype.size - 1) - 1 > EXPONENT[dtype]]
