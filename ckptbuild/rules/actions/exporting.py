"""An export: the weights alone, under flat names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ckptbuild import formats, progress
from ckptbuild.adapters import vocabulary
from ckptbuild.errors import Error, listing
from ckptbuild.formats import configs, ema
from ckptbuild.formats.description import Flattening, Format
from ckptbuild.rules.actions.work import Work, contents
from ckptbuild.tensors import bases, names, pipeline, placeholders, quantised
from ckptbuild.tensors.average import Policy
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.layout import Layout
from ckptbuild.tensors.sums import carry
from ckptbuild.tensors.tensor import Tensor


@dataclass(frozen=True)
class Exporting(Work):
    options: Flattening
    variables: Sequence[str] | None = None  # of a TF1 graph, where they decide what is kept

    def reads(self, checkpoint: Checkpoint, keys: Sequence[str], *, whole: bool) -> dict[str, Tensor]:
        checkpoint = ema.take(checkpoint, keys).checkpoint if self.options.ema_weights else checkpoint
        # Which variables a graph lists may take TensorFlow to find out, so then all are counted.
        by_graph = self.options.variables or self.options.meta or self.options.graph
        chosen = checkpoint.items if by_graph else self._chosen(checkpoint.label, self._offered(checkpoint, keys))
        more = structure.also_read(checkpoint, chosen) if (structure := self.format.structure) else []
        files = checkpoint.files if self.format.holds_files else {}
        return contents({key: checkpoint.items[key] for key in (*chosen, *more)}, files)

    def _keys(self, checkpoint: Checkpoint, keys: Sequence[str]) -> Sequence[str]:
        """A folder has room for every part of a checkpoint, so there none need be chosen."""
        composite = self.format.holds_files and formats.composite(checkpoint)
        return keys or (names.groups(checkpoint) if composite and composite.is_tree(checkpoint) else [])

    def _offered(self, checkpoint: Checkpoint, keys: Sequence[str]) -> dict[str, Item]:
        """The items that patterns choose from, under their own keys."""
        options, keys = self.options, self._keys(checkpoint, keys)
        checkpoint = with_units(names.with_key(checkpoint, keys) if keys else names.the_model(checkpoint))
        groups = names.groups(checkpoint)
        roles = (Role.WEIGHT, Role.OPTIMIZER) if options.optimizer == "keep" else (Role.WEIGHT,)
        items = {key: item for key, item in checkpoint.items.items() if item.role in roles}
        if self.variables is not None:
            if lacking := [name for name in self.variables if name not in checkpoint.items]:
                raise Error(
                    checkpoint.label, f"it lacks the graph's variable '{lacking[0]}'", "check 'meta' or 'graph'"
                )
            slots = {key: item for key, item in items.items() if item.role is Role.OPTIMIZER}
            items = {name: checkpoint.items[name]._replace(role=Role.WEIGHT) for name in self.variables} | slots
        if options.unwrap:
            items = names.unwrapped(items)
        if len(groups) > 1:
            items = {key: item._replace(name=names.full_name(item)) for key, item in items.items()}
        return items

    def _chosen(self, label: str, items: Mapping[str, Item]) -> dict[str, Item]:
        include, exclude = self.options.include, self.options.exclude
        chosen = {
            key: item
            for key, item in items.items()
            if (not include or names.matches(include, item.name, item.alias))
            and not names.matches(exclude, item.name, item.alias)
        }
        if not chosen:
            those = f"; they are {listing(item.name for item in items.values())}" if items else ""
            fact = "'include' and 'exclude' leave none of its weights" if items else "it holds no weights"
            raise Error(label, f"{fact}{those}", "")
        return chosen

    def _check(self, label: str, offered: Mapping[str, Item], chosen: Mapping[str, Item], given: Iterable[str]) -> None:
        placeholders.refuse(label, chosen.values())
        if self.options.optimizer == "keep" and all(item.role is not Role.OPTIMIZER for item in offered.values()):
            raise Error(
                label, "no optimizer state lies among its tensors, so none can be exported", "remove 'optimizer'"
            )
        for item in chosen.values():
            if item.packed:
                raise Error(
                    label,
                    f"'{item.name}' is part of a quantised or sparse weight, which has no flat form",
                    "export the dense model, or leave it out with 'exclude'",
                )
            if item.unit and item.tensor.dtype.floating and "quantize" in self.options.given:
                raise Error(label, f"'{item.name}' is part of a weight that is quantised already", "remove 'quantize'")
        units = {item.unit for item in chosen.values() if item.unit}
        if parted := [item.name for key, item in offered.items() if item.unit in units and key not in chosen]:
            progress.notice(f"left out, though other parts of their quantised weights are kept: {listing(parted)}")
        every = [name for item in offered.values() for name in (item.name, item.alias)]
        kept = [item.name for item in chosen.values()]
        kept += (key.removeprefix("base_model.model.") for key in given)  # 'rename' may place an adapter's tensors
        notice_unmatched("include", self.options.include, every)
        notice_unmatched("exclude", self.options.exclude, every)
        notice_unmatched("rename", list(self.options.rename), kept)

    def _carried(self, label: str, items: Mapping[str, Item]) -> dict[str, Item]:
        return carry(label, items, self.dtype, allow_nan=self.allows("nonfinite"))

    def check_weights(self, checkpoint: Checkpoint) -> None:
        """Read the weights through, and refuse what `lay_out` would, where a framework writes the output."""
        weights = with_units(checkpoint).weights()
        placeholders.refuse(checkpoint.label, weights.values())
        tensors = dict.fromkeys(item.tensor for item in self._carried(checkpoint.label, weights).values())
        pipeline.each_block(list(tensors), lambda index, start, data: None)

    def _rebased(self, base: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
        if (full := self.on_base(base, checkpoint)) is not checkpoint:
            return full
        if not self._keys(base, self.keys[0]):
            names.the_model(base)  # refuses one that has several
        pair = vocabulary.untied_like(base, [full]), full
        base, full = (with_units(with_keys(one, keys)) for one, keys in zip(pair, self.keys, strict=True))
        match = bases.match(base, [full], Policy(dtype=self.dtype), can_copy=False)
        self.check_match(match, base, [full])
        return bases.rebased(match, full.label, self.dtype)

    def lay_out(self, checkpoints: Sequence[Checkpoint]) -> Layout:
        if self.options.ema_weights:
            taken = ema.take(checkpoints[-1], self.keys[-1])
            checkpoints = [*checkpoints[:-1], taken.checkpoint]
            for text in taken.notices:
                progress.notice(text)
        checkpoint = self._rebased(*checkpoints) if self.based else checkpoints[0]
        keys = self.keys[0] if not self.based or names.groups(checkpoint) != [""] else []  # a bare base has no key
        options, offered = self.options, self._offered(checkpoint, keys)
        chosen = self._chosen(checkpoint.label, offered)
        self._check(checkpoint.label, offered, chosen, checkpoints[-1].items if self.based else ())
        items = {
            key: item._replace(name=names.renamed(item.name, options.rename))
            for key, item in self._carried(checkpoint.label, chosen).items()
        }
        beside = [key for key in names.beside_the_model(checkpoint) if key not in self._keys(checkpoint, [])]
        if beside and not self.keys[0]:
            progress.notice(f"not part of the model, so left out: {listing(beside)}; 'key' can name them")
        if self.format.holds_files and (composite := formats.composite(checkpoint)):
            return composite.export(checkpoint, items, options.replaced(key=self.keys[0]))
        structure = self.format.structure
        structured = structure and structure.export(checkpoint, items, options.replaced(key=keys))
        return structured or flat(checkpoint, items, self.format, options)


def with_keys(checkpoint: Checkpoint, keys: Sequence[str]) -> Checkpoint:
    """A bare state dict needs no key, even where its peers do."""
    if len(keys) == 1 and names.groups(checkpoint) == [""] and not names.under(checkpoint, keys[0]):
        return checkpoint
    return names.with_key(checkpoint, keys)


def with_units(checkpoint: Checkpoint) -> Checkpoint:
    return quantised.marked(checkpoint, declared=configs.declares_quantisation(checkpoint))


def notice_unmatched(key: str, patterns: Sequence[str], among: Sequence[str]) -> None:
    for pattern in patterns:
        if not names.matches([pattern], *among):
            progress.notice(f"'{key}' has the pattern '{pattern}', which matches no tensor")


def flat(checkpoint: Checkpoint, items: Mapping[str, Item], form: Format, options: Flattening) -> Layout:
    return formats.layout(
        form.name, Checkpoint(checkpoint.label, "", names.by_name(checkpoint.label, items.items())), options
    )


@dataclass(frozen=True)
class Converting(Exporting):
    """For a framework's own converter, which may read any part of its input."""

    def reads(self, checkpoint: Checkpoint, keys: Sequence[str], *, whole: bool) -> dict[str, Tensor]:
        return {key: item.tensor for key, item in checkpoint.items.items()} | dict(checkpoint.files)
