"""Runs a kernel on a PyTorch device, an operation at a time over a whole batch of blocks, with the CPU's bytes."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

from ckptbuild.errors import Error
from ckptbuild.extras import require
from ckptbuild.tensors.dtypes import FLOAT64, DType
from ckptbuild.tensors.kernels.value import Numbers, Value, Variant

_REMEDY = "use 'device: cpu' or '--device cpu'"


class TorchBackend:
    def __init__(self, name: str) -> None:
        self.torch = torch = require("torch", "torch")
        self.device = torch.device(name)
        if self.device.type == "cuda" and (self.device.index or 0) >= (found := torch.cuda.device_count()):
            raise Error(f"device '{name}': PyTorch sees {found} CUDA devices here", _REMEDY)
        with self._reported():  # pinning memory starts CUDA on the first device, unless it has been started on another
            torch.empty(1, device=self.device)

    @contextmanager
    def _reported(self) -> Iterator[None]:
        """A trainer may hold all of the device's memory."""
        try:
            yield
        except (self.torch.OutOfMemoryError, self.torch.AcceleratorError) as error:
            raise Error(f"device '{self.device}': {str(error).splitlines()[0].partition('. ')[0]}", _REMEDY) from error

    def buffer(self, size: int) -> Any:
        """A NumPy array of bytes that the device can copy at full speed. PyTorch reuses the memory."""
        with self._reported():
            return self.torch.empty(size, dtype=self.torch.uint8, pin_memory=self.device.type == "cuda").numpy()

    def run(
        self, variant: Variant, inputs: Sequence[Any], counts: Sequence[int], scalars: Sequence[Numbers], out: Any
    ) -> set[int]:
        """The arrays hold blocks of `counts` elements end to end, and each block has its own scalars.

        The kernel gives an output and a condition. Returns the blocks in which some element meets that.
        """
        (kernel, dtypes, constants), torch, batch = variant, self.torch, _Batch(self, counts)
        with self._reported():
            copies = (torch.from_numpy(array).to(self.device, non_blocking=True) for array in inputs)
            elements = [batch.value(x.view(getattr(torch, t.name)), t) for x, t in zip(copies, dtypes, strict=True)]
            result, condition = kernel(elements, list(map(batch.scalar, zip(*scalars, strict=True))), *constants)
            assert isinstance(result, Value) and isinstance(condition, Value)
            torch.from_numpy(out).copy_(result.data.view(torch.uint8))
            return set(batch.owners()[condition.data].unique().tolist()) if condition.data.any() else set()


class _Batch:
    def __init__(self, backend: TorchBackend, counts: Sequence[int]) -> None:
        self.torch, self.device, self.counts = backend.torch, backend.device, counts
        self.made: dict[str, Any] = {}

    def value(self, data: Any, dtype: DType) -> Value:
        return Value(self._compute, data, dtype)

    def owners(self) -> Any:
        """The block of each element."""
        if "owners" not in self.made:
            counts = self.torch.tensor(self.counts, dtype=self.torch.int32, device=self.device)
            self.made["owners"] = self.torch.repeat_interleave(counts, output_size=sum(self.counts))
        return self.made["owners"]

    def _for_each_element(self, numbers: Sequence[float], dtype: Any) -> Any:
        return self.torch.tensor(numbers, dtype=dtype, device=self.device).index_select(0, self.owners())

    def _positions(self) -> Any:
        if "positions" not in self.made:
            *starts, total = accumulate(self.counts, initial=0)
            places = self.torch.arange(total, dtype=self.torch.int32, device=self.device)
            self.made["positions"] = places - self._for_each_element(starts, places.dtype)
        return self.made["positions"]

    def scalar(self, numbers: Sequence[float]) -> Value:
        """A plain number, if all blocks have the same."""
        same = len(set(map(repr, numbers))) == 1  # as text, -0.0 is not 0.0
        return self.value(numbers[0] if same else self._for_each_element(numbers, self.torch.float64), FLOAT64)

    def _compute(self, operation: str, _: DType, result: DType, *operands: Any) -> Any:
        torch, dtype, first = self.torch, getattr(self.torch, result.name), operands[0]
        if operation == "shortcut":
            return operands[1]().data
        if operation == "position":
            return self._positions()
        if operation == "convert" and not torch.is_tensor(first) and not result.floating:
            return int(first)
        if operation in ("convert", "view"):
            return first.view(dtype) if operation == "view" else (first.float() if result.size < 4 else first).to(dtype)
        # With a plain number, PyTorch would multiply by a reciprocal, or choose in float32.
        if operation == "truediv" or (operation == "where" and not torch.is_tensor(first)):
            full = partial(torch.full, (1,), dtype=dtype, device=self.device)
            operands = tuple(x if torch.is_tensor(x) else full(x) for x in operands)
        if operation == "where":
            return torch.where(operands[1], operands[0], operands[2])
        return getattr(operator, operation)(*operands)
