"""Runs a kernel on a PyTorch device, an operation at a time, with the CPU's bytes.

Each pipeline thread has its own pinned buffers and its own stream, so one thread's read overlaps another's copy and a
third's arithmetic. A thread holds a few blocks on the device, whatever the size of the model.
"""

import operator
import threading
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any

from ckptbuild.errors import Error
from ckptbuild.extras import require
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.dtypes import FLOAT64, DType
from ckptbuild.tensors.kernels.value import LANES, ROWS, Blocks, Counted, Numbers, Summed, Value, Variant

_streams: dict[tuple[Scratch, str], Any] = {}
_pinning = threading.Lock()


class TorchBackend:
    def __init__(self, name: str) -> None:
        self.torch = torch = require("torch", "torch")
        self.device = torch.device(name)
        if self.device.type == "cuda" and (self.device.index or 0) >= (found := torch.cuda.device_count()):
            raise Error(
                f"device '{name}': PyTorch sees {found} CUDA devices here", "use 'device: cpu' or '--device cpu'"
            )

    def _stream(self, scratch: Scratch) -> Any:
        torch = self.torch
        if self.device.type != "cuda":
            return nullcontext()
        key = scratch, str(self.device)
        if key not in _streams:
            with _pinning, torch.cuda.device(self.device):
                if not any(other is scratch for other, _ in _streams):
                    address = torch.frombuffer(scratch.memory, dtype=torch.uint8).data_ptr()
                    portable = 1  # pinned for every device
                    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, Scratch.SIZE, portable))
                _streams[key] = torch.cuda.Stream(self.device)
        return torch.cuda.stream(_streams[key])

    def _compute(self, operation: str, _: DType, result: DType, *operands: Any) -> Any:
        torch, dtype, first = self.torch, getattr(self.torch, result.name), operands[0]
        if operation == "position":
            return torch.arange(len(first), dtype=dtype, device=self.device)
        if operation == "convert" and not torch.is_tensor(first) and not result.floating:
            return int(first)
        if operation in ("convert", "view"):
            return first.view(dtype) if operation == "view" else (first.float() if result.size < 4 else first).to(dtype)
        # With a plain number, PyTorch would multiply by a reciprocal, or choose in float32.
        if operation in ("truediv", "where"):
            full = partial(torch.full, (1,), dtype=dtype, device=self.device)
            operands = tuple(x if torch.is_tensor(x) else full(x) for x in operands)
        if operation == "where":
            return torch.where(operands[1], operands[0], operands[2])
        by_one = operation == "mul" and not torch.is_tensor(first) and first == 1  # as in a mean: nothing to do
        return operands[1] if by_one else getattr(operator, operation)(*operands)

    def _sums(self, values: list[Any]) -> list[float]:
        torch, every = self.torch, self.torch.stack(values)
        bulk = every.shape[1] // LANES * LANES
        rows = min(ROWS, bulk // LANES) or 1
        groups = torch.nn.functional.pad(every[:, :bulk], (0, -bulk % (rows * LANES)))
        within = reduce(
            operator.add, groups.reshape(len(values), groups.shape[1] // (rows * LANES), rows, LANES).unbind(2)
        )
        columns = reduce(operator.add, within.unbind(1), every.new_zeros(len(values), LANES))
        return [
            reduce(operator.add, own) + reduce(operator.add, rest, 0.0)
            for own, rest in zip(columns.tolist(), every[:, bulk:].tolist(), strict=True)
        ]

    def _count(self, out: memoryview, result: Counted) -> None:
        table, places = self.torch.frombuffer(out, dtype=self.torch.int64), result.place.data
        table += (places[result.condition.data] if result.condition else places).bincount(minlength=len(table)).cpu()

    def __call__(self, variant: Variant, blocks: Blocks, scalars: Numbers, outs: Blocks, scratch: Scratch) -> Numbers:
        (kernel, dtypes, constants), torch, elements = variant, self.torch, []
        with self._stream(scratch):
            for block, dtype in zip(blocks, dtypes, strict=True):
                data = torch.frombuffer(block, dtype=torch.uint8).to(self.device, non_blocking=True, copy=True)
                elements.append(Value(self._compute, data.view(getattr(torch, dtype.name)), dtype))
            results = kernel(elements, [Value(self._compute, number, FLOAT64) for number in scalars], *constants)
            reductions = results[len(outs) :]  # reading one back waits for the copies
            for out, result in zip(outs, results, strict=False):
                if isinstance(result, Counted):
                    self._count(out, result)
                elif isinstance(result, Value):
                    torch.frombuffer(out, dtype=torch.uint8).copy_(result.data.view(torch.uint8), bool(reductions))
            summed = [one.value.data for one in reductions if isinstance(one, Summed)]
            sums = iter(self._sums(summed) if summed else ())
            return [float(one.data.any()) if isinstance(one, Value) else next(sums) for one in reductions]
