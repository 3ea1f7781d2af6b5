"""The base with an adapter's changes made, and with the config and the tokenizer that go with them."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptbuild import progress
from ckptbuild.adapters import vocabulary
from ckptbuild.adapters.placement import NEW_HEAD, Change, Placement
from ckptbuild.adapters.updates import Normalised, Origin, Updated, WithRows, surviving, unrounded
from ckptbuild.errors import listing
from ckptbuild.formats.configs import as_file
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.dtypes import FLOAT64, DType
from ckptbuild.tensors.sums import Formula, Sum
from ckptbuild.tensors.tensor import Tensor

_SAMPLED = 8  # weights, to tell how much of the update survives rounding
_LITTLE = 0.9


class Fold:
    def __init__(self, base: Checkpoint, adapter: Checkpoint, rename: Mapping[str, str], allow_nonfinite: bool) -> None:
        self.base, self.adapter, self.allow_nonfinite = base, adapter, allow_nonfinite
        self.placed = Placement(base, adapter, rename)
        self.vocabulary = self.placed.vocabulary

    def _tensor(self, name: str, change: Change, dtype: DType) -> Tensor:
        origin, tensor = Origin(self.adapter.label, name, self.allow_nonfinite), self.placed.start(name)
        if tensor.dtype.kind != "float":
            return tensor
        if change.rows:
            rows, indices = change.rows
            tensor = WithRows(origin.rounded(tensor, FLOAT64), origin.rounded(rows, FLOAT64), indices)
        if change.update:
            product, first, magnitudes, transposed = change.update
            tensor = Updated(origin, tensor, product, first, FLOAT64 if magnitudes else dtype)
            tensor = Normalised(origin, tensor, magnitudes, by_column=transposed) if magnitudes else tensor
        if change.bias:
            bias, scale = change.bias
            labels = [self.base.label, self.adapter.label]
            formula = Formula(labels, [1.0, scale], keeps=False, allow_nonfinite=self.allow_nonfinite)
            tensor = Sum(name, [tensor, bias], formula, FLOAT64)
        return origin.rounded(tensor, dtype)

    def _tied_changes(self) -> tuple[dict[str, Change], bool]:
        """The changes, with what they mean for the other side of a tie, and whether that is undone."""
        words, changes = self.vocabulary, dict(self.placed.changes)
        named = next((name for name in changes if vocabulary.HEAD.fullmatch(name)), "")
        sides = [*words.tables, *filter(None, [words.head or named])]
        if not words.tied or not changes.keys() & sides:
            return changes, False
        own = [changes.setdefault(name, Change()) for name in sides]
        rows = next((changes[name].rows for name in words.tables if changes[name].rows), None)
        apart = any(change.own or change.update for change in own)
        if named and (theirs := changes[named].rows):
            apart |= not rows or (theirs[1], theirs[0].load()) != (rows[1], rows[0].load())
        apart &= words.has_head or bool(named)
        if apart:
            sides.append(words.untied_head(self.adapter.label, named))
        elif named and not words.head:
            del changes[sides.pop()]
        for name in sides:  # trainable tokens act on the head too
            change = changes.get(name, Change())
            changes[name] = replace(change, rows=change.rows or (None if change.own else rows))
        return changes, apart

    def result(self, dtype: DType | None) -> Checkpoint:
        """The base plus the update, read lazily. Changed weights have `dtype`, or else the base's type."""
        base, words = self.base, self.vocabulary
        changes, untied = self._tied_changes()
        items, model = dict(base.items), base.items[next(iter(self.placed.keys.values()))]
        largest = max(self.placed.tensors.values(), key=lambda tensor: tensor.count * tensor.dtype.floating)
        made = {n: self._tensor(n, c, dtype or self.placed.tensors.get(n, largest).dtype) for n, c in changes.items()}
        if words.tied and not untied and words.tables[0] in made:
            made |= {name: made[words.tables[0]] for name in (*words.tables, words.head) if name}
        for name, tensor in made.items():
            key = self.placed.keys.get(name, name)
            items[key] = items.get(key, Item(tensor, Role.WEIGHT, name, model.group))._replace(tensor=tensor)
        self._report_rounding(changes, made)
        shared = {self.placed.tensors[name] for name in made if name in self.placed.tensors}
        parted = [name for name, tensor in self.placed.tensors.items() if tensor in shared and name not in made]
        if parted and not untied:
            progress.notice(f"tied in the base to a weight that the adapter changes, so now apart: {listing(parted)}")
        config = words.config
        if resized := self._new_size(made):
            config = vocabulary.with_setting(config, "vocab_size", words.size, resized)
            progress.notice(f"the vocabulary has {resized} tokens, where the base's has {words.size}")
        if untied:
            config = vocabulary.untied(config)
            progress.notice("the adapter changes the token table and the head differently, so they are no longer tied")
        config = self._with_labels(config, made)
        trained = any(
            changes[name].own or changes[name].rows or changes[name].update for name in words.tables if name in made
        )
        files = vocabulary.files(base, self.adapter, new_tokens=bool(resized) or trained)
        files |= {"config.json": as_file(config)} if words.config and config != words.config else {}
        # The base's own layout has no room for a new tensor, nor for two where it had one.
        same = len({item.tensor for item in items.values()}) == len({item.tensor for item in base.items.values()})
        return replace(base, label=self.adapter.label, items=items, files=files, native=base.native if same else None)

    def _new_size(self, made: Mapping[str, Tensor]) -> int:
        """Of the vocabulary, or 0 where that is as in the base."""
        words = self.vocabulary
        sizes = {made.get(n, self.placed.tensors[n]).shape[0]: n for n in (*words.tables, words.head) if n}
        sizes |= {made[name].shape[0]: name for name in made if name in words.sized or vocabulary.HEAD.fullmatch(name)}
        resized = next((size for size in sizes if size != words.size), 0) if words.size else 0
        if resized and (others := sizes.keys() - {resized}):
            raise self.placed.refusal(f"'{sizes[resized]}' has {resized} rows, unlike '{sizes[min(others)]}'")
        return resized

    def _with_labels(self, config: dict[str, Any], made: Mapping[str, Tensor]) -> dict[str, Any]:
        """The config with as many labels as a new classifier has outputs."""
        heads = [name for name in made if NEW_HEAD.fullmatch(name)]
        if new := [name for name in heads if name not in self.placed.tensors]:
            progress.notice(f"the adapter adds {listing(new)}; load the output with the class that it was trained in")
        last = re.compile(r"(score|classifier|.*\.out_proj)\.weight")
        count = next((made[name].shape[0] for name in heads if last.fullmatch(name)), 0)
        if not count or count == len(config.get("id2label") or "01"):
            return config
        labels = {f"LABEL_{index}": index for index in range(count)}
        return config | {"id2label": {str(index): label for label, index in labels.items()}, "label2id": labels}

    def _report_rounding(self, changes: Mapping[str, Change], made: Mapping[str, Tensor]) -> None:
        narrow = [n for n, c in changes.items() if c.update and made[n].dtype.size < 4 and made[n].seekable]
        if not (sample := sorted(narrow)[:: math.ceil(len(narrow) / _SAMPLED) or 1]):
            return
        share = surviving([(self.placed.start(n), unrounded(made[n]), made[n]) for n in sample])
        kind = made[sample[0]].dtype.name
        text = f"about {share:.0%} of the update of {self.adapter.label} survives rounding to {kind}"
        progress.notice(text + ("; 'dtype: float32' keeps it" if share < _LITTLE else ""))
