"""An action as plain data, so that another process can do it too."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ckptbuild.adapters import vocabulary
from ckptbuild.adapters.peft import is_adapter
from ckptbuild.errors import Error
from ckptbuild.formats import configs
from ckptbuild.formats.description import Format
from ckptbuild.options import Options
from ckptbuild.storage import digests
from ckptbuild.tensors import names, origins, pipeline, together
from ckptbuild.tensors.bases import Match
from ckptbuild.tensors.checkpoint import Checkpoint, Item
from ckptbuild.tensors.dtypes import DTYPES, DType
from ckptbuild.tensors.layout import Layout
from ckptbuild.tensors.tensor import Tensor


@dataclass(frozen=True)
class Work(ABC):
    options: Options
    format: Format  # of the output
    keys: Sequence[Sequence[str]]  # where the weights are in each input

    @property
    def based(self) -> bool:
        """Whether the first of the checkpoints, and of `keys`, is the base."""
        return bool(self.options.given.get("base"))

    @property
    def dtype(self) -> DType | None:
        return DTYPES.get(self.options.given.get("dtype", ""))

    def allows(self, what: Literal["nonfinite", "unrelated"]) -> bool:
        return self.options.given.get(what) == "allow"

    def on_base(self, base: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
        """The full model that an input stands for. Each input passes through here when there is a base."""
        if is_adapter(base):
            raise Error(base.label, "it is an adapter, so it cannot be a base", "fold it in a target of its own first")
        if not is_adapter(checkpoint):
            return checkpoint
        from ckptbuild.adapters.fold import Fold

        base = names.with_key(base, self.keys[0]) if names.groups(base) != [""] else base
        return Fold(base, checkpoint, self.options.given.get("rename") or {}, self.allows("nonfinite")).result(
            self.dtype
        )

    def check_match(self, match: Match, base: Checkpoint, inputs: Sequence[Checkpoint]) -> None:
        """Refuse inputs that were not tuned from the base, and tell of their settings that the output lacks."""
        if not self.allows("unrelated"):
            origins.check_base(match.terms, [checkpoint.label for checkpoint in (base, *inputs)])
        if match.template is inputs[-1]:
            configs.notice_differences(inputs)
        else:
            configs.notice_differences([*inputs, base], "the base")
            vocabulary.notice_other_tokenizers(base, inputs)

    @abstractmethod
    def reads(self, checkpoint: Checkpoint, keys: Sequence[str], *, whole: bool) -> dict[str, Tensor]:
        """The tensors and side files of one input that the output depends on."""

    @abstractmethod
    def lay_out(self, checkpoints: Sequence[Checkpoint]) -> Layout: ...

    def write(self, checkpoints: Sequence[Checkpoint], path: str) -> dict[str, Any]:
        return together.write(self.lay_out(checkpoints), path)

    def digest(self, checkpoint: Checkpoint, keys: Sequence[str], *, whole: bool) -> str:
        """An input's digest. After `write` it takes no more reading, since blocks are hashed as they pass."""
        if self.based:  # any weight or side file may count: an adapter's, or one that `copy` brings along
            tensors = contents((checkpoint if whole else checkpoint.without_optimizer()).items, checkpoint.files)
        else:
            tensors = self.reads(checkpoint, keys, whole=whole)
        pipeline.read_through(tensors.values())
        first: dict[Tensor, str] = {}  # ties count too
        content = [f"{name} {first.setdefault(t, name)} {t.fingerprint()}" for name, t in tensors.items()]
        return digests.of_value([checkpoint.structure if whole or self.based else "", content])


def contents(items: Mapping[str, Item], files: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: item.tensor for key, item in items.items()} | {f"/{name}": file for name, file in files.items()}
