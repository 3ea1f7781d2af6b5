"""An export: the weights alone, under flat names."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckptbuild import formats, progress
from ckptbuild.errors import Error, listing
from ckptbuild.formats import parts
from ckptbuild.rules.actions.work import Work
from ckptbuild.rules.base import listed
from ckptbuild.tensors import names
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.dtypes import DTYPES
from ckptbuild.tensors.layout import Layout
from ckptbuild.tensors.sums import carry
from ckptbuild.tensors.tensor import Tensor


@dataclass(frozen=True)
class Exporting(Work):
    variables: Sequence[str] | None = None  # of a TF1 graph, where they decide what is kept

    def reads(self, checkpoint: Checkpoint, keys: Sequence[str], *, whole: bool) -> dict[str, Tensor]:
        # Which variables a graph lists may take TensorFlow to find out, so then all are counted.
        by_graph = self.options.keys() & {"variables", "meta", "graph"}
        chosen = checkpoint.items if by_graph else self._chosen(checkpoint, keys)
        kept = {key: checkpoint.items[key] for key in (*chosen, *(self._structural(checkpoint, chosen) or ()))}
        files = checkpoint.files if self.format == "huggingface" else {}
        return {key: item.tensor for key, item in kept.items()} | {f"/{name}": file for name, file in files.items()}

    def _structural(self, checkpoint: Checkpoint, chosen: Collection[str]) -> list[str] | None:
        """None for a flat export. A TF2 checkpoint keeps its keys instead, and these beside its weights."""
        if self.format != "tf_checkpoint":
            return None
        keys: list[str] | None = formats.module_of(self.format).structural_keys(checkpoint, chosen)
        return keys

    def _keys(self, checkpoint: Checkpoint, keys: Sequence[str]) -> Sequence[str]:
        """A folder has room for every part of a checkpoint, so there none need be chosen."""
        return keys or (names.groups(checkpoint) if self.format == "huggingface" and parts.is_tree(checkpoint) else [])

    def _chosen(self, checkpoint: Checkpoint, keys: Sequence[str]) -> dict[str, Item]:
        """The items to export, under their own keys."""
        options, keys = self.options, self._keys(checkpoint, keys)
        checkpoint = names.with_key(checkpoint, keys) if keys else names.the_model(checkpoint)
        groups = names.groups(checkpoint)
        roles = (Role.WEIGHT, Role.OPTIMIZER) if options.get("optimizer") == "keep" else (Role.WEIGHT,)
        items = {key: item for key, item in checkpoint.items.items() if item.role in roles}
        if self.variables is not None:
            if lacking := [name for name in self.variables if name not in checkpoint.items]:
                raise Error(
                    f"{checkpoint.label}: it lacks the graph's variable '{lacking[0]}'; check 'meta' or 'graph'"
                )
            slots = {key: item for key, item in items.items() if item.role is Role.OPTIMIZER}
            items = {name: checkpoint.items[name]._replace(role=Role.WEIGHT) for name in self.variables} | slots
        if options.get("unwrap", True):
            items = names.unwrapped(items)
        if len(groups) > 1:
            items = {key: item._replace(name=names.full_name(item)) for key, item in items.items()}
        include, exclude = listed(options.get("include")), listed(options.get("exclude"))
        chosen = {
            key: item
            for key, item in items.items()
            if (not include or names.matches(include, item.name, item.alias))
            and not names.matches(exclude, item.name, item.alias)
        }
        if not chosen:
            those = f"; they are {listing(item.name for item in items.values())}" if items else ""
            fact = "'include' and 'exclude' leave none of its weights" if items else "it holds no weights"
            raise Error(f"{checkpoint.label}: {fact}{those}")
        return chosen

    def lay_out(self, checkpoints: Sequence[Checkpoint]) -> Layout:
        (checkpoint,) = checkpoints
        options, chosen = self.options, self._chosen(checkpoint, self.keys[0])
        for item in chosen.values():
            if item.packed:
                raise Error(
                    f"{checkpoint.label}: '{item.name}' is part of a quantised or sparse weight, which has no flat "
                    "form; export the dense model, or leave it out with 'exclude'"
                )
        dtype = DTYPES[options["dtype"]] if "dtype" in options else None
        items = {
            key: item._replace(name=names.renamed(item.name, options.get("rename", {})))
            for key, item in carry(
                checkpoint.label, chosen, dtype, allow_nan=options.get("nonfinite") == "allow"
            ).items()
        }
        beside = [key for key in names.beside_the_model(checkpoint) if key not in self._keys(checkpoint, [])]
        if beside and not self.keys[0]:
            progress.notice(f"not part of the model, so left out: {listing(beside)}; 'key' can name them")
        if self.format == "huggingface" and checkpoint.format == "parts":
            return parts.export(checkpoint, items, options, keyed=bool(self.keys[0]))
        structural = self._structural(checkpoint, items)
        if structural is None:
            return flat(checkpoint, items, self.format, options)
        if "rename" in options:
            raise Error("a TF2 checkpoint's keys belong to its object graph, and cannot be renamed; remove 'rename'")
        slim = checkpoint if options.get("optimizer") == "keep" else checkpoint.without_optimizer()
        kept = {key: checkpoint.items[key] for key in structural} | items
        return formats.layout(self.format, replace(slim.with_items(kept), format=self.format), options)


def flat(checkpoint: Checkpoint, items: Mapping[str, Item], name: str, options: Mapping[str, Any]) -> Layout:
    bare = Checkpoint(checkpoint.label, "", names.by_name(checkpoint.label, items.items()))
    if name == "huggingface" and checkpoint.format == name:
        bare = replace(bare, files=checkpoint.files, notices=checkpoint.notices)
    return formats.layout(name, bare, options)


@dataclass(frozen=True)
class Converting(Exporting):
    """For a framework's own converter, which may read any part of its input."""

    def reads(self, checkpoint: Checkpoint, keys: Sequence[str], *, whole: bool) -> dict[str, Tensor]:
        return {key: item.tensor for key, item in checkpoint.items.items()} | dict(checkpoint.files)
