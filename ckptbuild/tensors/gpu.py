"""The kernel's formula on a PyTorch device, with the same bytes.

Each pipeline thread has its own pinned buffers and its own stream, so one thread's read overlaps another's copy and a
third's arithmetic. A thread holds a few blocks on the device, whatever the size of the model.
"""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from ckptbuild.errors import Error, require
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.dtypes import FLOAT64, DType

_streams: dict[tuple[Scratch, str], Any] = {}
_pinning = threading.Lock()


class TorchFold:
    def __init__(self, name: str) -> None:
        self.torch = torch = require("torch", "torch")
        self.device = torch.device(name)
        if self.device.type == "cuda" and (self.device.index or 0) >= (found := torch.cuda.device_count()):
            raise Error(f"device '{name}': PyTorch sees {found} CUDA devices here; use 'device: cpu' or '--device cpu'")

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

    def __call__(
        self,
        blocks: Sequence[memoryview],
        dtypes: tuple[DType, ...],
        weights: Sequence[float],
        divisor: float,
        out: memoryview,
        dtype: DType,
        scratch: Scratch,
    ) -> bool:
        torch = self.torch
        with self._stream(scratch):
            total = None
            for block, kind, weight in zip(blocks, dtypes, weights, strict=True):
                data = torch.frombuffer(block, dtype=torch.uint8).to(self.device, non_blocking=True, copy=True)
                values = data.view(getattr(torch, kind.name))
                term = values.to(torch.float64, copy=True)
                if weight != 1:
                    term.mul_(weight)  # not `add_(alpha=)`, which fuses the two roundings
                total = term if total is None else total.add_(term)
            assert total is not None
            # Dividing by a Python number would multiply by its reciprocal.
            total.div_(torch.full((1,), divisor, dtype=torch.float64, device=self.device))
            result = total if dtype == FLOAT64 else total.float().to(getattr(torch, dtype.name))
            torch.frombuffer(out, dtype=torch.uint8).copy_(result.view(torch.uint8), non_blocking=True)
            ordinary = result.isfinite()
            if min(weights) < 0:
                ordinary &= (values != 0) | ~values.signbit()
            return bool(ordinary.all())  # which waits for the copies
