"""An action as plain data, so that another process can do it too."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckptbuild import adapters
from ckptbuild.errors import Error
from ckptbuild.formats.description import Format
from ckptbuild.options import Options
from ckptbuild.storage import digests
from ckptbuild.tensors import names, pipeline, together
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.dtypes import DTYPES
from ckptbuild.tensors.layout import Layout
from ckptbuild.tensors.tensor import Tensor

if TYPE_CHECKING:
    from ckptbuild.tensors.bases import Match


@dataclass(frozen=True)
class Work(ABC):
    options: Options
    format: Format  # of the output
    keys: Sequence[Sequence[str]]  # where the weights are in each input

    @property
    def based(self) -> bool:
        """Whether the first of the checkpoints, and of `keys`, is the base."""
        return bool(self.options.given.get("base"))

    def on_base(self, base: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
        """The full model that an input stands for. Each input passes through here when there is a base."""
        if adapters.is_adapter(base):
            raise Error(base.label, "it is an adapter, so it cannot be a base", "fold it in a target of its own first")
        if not adapters.is_adapter(checkpoint):
            return checkpoint
        given, keyed = self.options.given, names.groups(base) != [""]
        base = names.with_key(base, self.keys[0]) if keyed else base
        dtype, allow = DTYPES.get(given.get("dtype", "")), given.get("nonfinite") == "allow"
        return adapters.folded(base, checkpoint, dtype, rename=given.get("rename"), allow_nonfinite=allow)

    def check_match(self, match: "Match", base: Checkpoint, inputs: Sequence[Checkpoint]) -> None:
        """Refuse inputs that were not tuned from the base, and tell of their settings that the output lacks."""
        from ckptbuild.adapters import vocabulary
        from ckptbuild.formats import configs
        from ckptbuild.tensors import origins

        if self.options.given.get("unrelated") != "allow":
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
            items = checkpoint.items if whole else checkpoint.without_optimizer().items
            tensors = {key: item.tensor for key, item in items.items()}
            tensors |= {f"/{name}": file for name, file in checkpoint.files.items()}
        else:
            tensors = self.reads(checkpoint, keys, whole=whole)
        pipeline.read_through(tensors.values())
        first: dict[Tensor, str] = {}  # ties count too
        content = [f"{name} {first.setdefault(t, name)} {t.fingerprint()}" for name, t in tensors.items()]
        return digests.of_value([checkpoint.structure if whole or self.based else "", content])
