"""An action as plain data, so that another process can do it too."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ckptbuild.formats.description import Format
from ckptbuild.options import Options
from ckptbuild.storage import digests
from ckptbuild.tensors import layout, pipeline
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.layout import Layout
from ckptbuild.tensors.tensor import Tensor


@dataclass(frozen=True)
class Work(ABC):
    options: Options
    format: Format  # of the output
    keys: Sequence[Sequence[str]]  # where the weights are in each input

    @abstractmethod
    def reads(self, checkpoint: Checkpoint, keys: Sequence[str], *, whole: bool) -> dict[str, Tensor]:
        """The tensors and side files of one input that the output depends on."""

    @abstractmethod
    def lay_out(self, checkpoints: Sequence[Checkpoint]) -> Layout: ...

    def write(self, checkpoints: Sequence[Checkpoint], path: str) -> dict[str, Any]:
        return layout.write(self.lay_out(checkpoints), path)

    def digest(self, checkpoint: Checkpoint, keys: Sequence[str], *, whole: bool) -> str:
        """An input's digest. After `write` it takes no more reading, since blocks are hashed as they pass."""
        tensors = self.reads(checkpoint, keys, whole=whole)
        pipeline.read_through(tensors.values())
        first: dict[Tensor, str] = {}  # ties count too
        content = [f"{name} {first.setdefault(t, name)} {t.fingerprint()}" for name, t in tensors.items()]
        return digests.of_value([checkpoint.structure if whole else "", content])
