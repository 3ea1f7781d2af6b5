"""What an adapter does to each tensor of its base. Each of its own finds a place, or the whole fold is refused."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, permutations
from typing import Any, NamedTuple

from ckptbuild import progress
from ckptbuild.adapters import gaps, peft, vocabulary
from ckptbuild.adapters.spellings import Places
from ckptbuild.adapters.updates import Product
from ckptbuild.errors import Error, listing
from ckptbuild.formats import configs
from ckptbuild.formats.configs import ADAPTER_CONFIG, parsed
from ckptbuild.tensors import names, quantised
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.tensor import Shape, Tensor

_PART = re.compile(
    r"(?P<module>.*?)\.(?P<part>lora_(embedding_)?[AB](\.weight)?|lora_B\.bias|lora_magnitude_vector(\.weight)?"
    r"|(token_adapter\.)?trainable_tokens_delta)"
)
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter)(?=\.|$)")
# Modules that a task adds, so that a base may lack them. Any other tensor that it lacks shows a wrong base or name.
NEW_HEAD = re.compile(r"(\w+\.)?(score|(pre_)?classifier|classification_head|qa_outputs|pooler)\.[a-z_.]+")
_FOLDED = ("use_dora", "use_rslora", "lora_bias")  # of the variants of LoRA
_OTHER_BASE = "check that 'base' is the model that it was trained on"


class _Update(NamedTuple):
    """The factors of one weight. Where that is a stack of experts, the base may store it in several parts."""

    key: str  # of A, for messages
    name: str  # of the weight in memory
    a: Tensor
    b: Tensor
    setting: peft.Setting
    parts: Sequence[str]
    shape: Shape
    magnitudes: Tensor | None = None

    @property
    def orientations(self) -> set[bool]:
        """Those that fit its shapes: whether the weight is the transpose of B @ A."""
        a, b, shape, rank = self.a.shape, self.b.shape, self.shape, self.setting.rank
        if len(a) > 2:  # a convolution
            return {False} if a == (rank, *shape[1:]) and b == (*shape[:1], rank, *[1] * len(a[2:])) else set()
        if len(shape) not in (2, 3):
            return set()
        rank *= shape[0] if shape[2:] else 1
        sides = {False: shape[-2:], True: shape[-2:][::-1]}
        fitting = {way for way, (outputs, inputs) in sides.items() if (a, b) == ((rank, inputs), (outputs, rank))}
        return fitting & {True} if "lora_embedding_" in self.key else fitting


@dataclass
class Change:
    """All that an adapter does to one tensor, in the order in which it applies."""

    loaded: Tensor | None = None  # written over the base's, and so over what is tied to it
    own: Tensor | None = None  # a trained copy, which is tied to nothing
    rows: tuple[Tensor, Sequence[int]] | None = None
    update: tuple[Product, int, Tensor | None, bool] | None = None  # with its first element, DoRA and orientation
    bias: tuple[Tensor, float] | None = None


class Placement:
    def __init__(self, base: Checkpoint, adapter: Checkpoint, rename: Mapping[str, str]) -> None:
        self.base, self.adapter = base, adapter
        self.config = parsed(adapter.files, ADAPTER_CONFIG)
        self._refuse_kinds()
        self.keys = {item.name: key for key, item in names.the_model(base).weights().items()}
        self.tensors = {name: base.items[key].tensor for name, key in self.keys.items()}
        self.vocabulary = vocabulary.Vocabulary(base, self.tensors, self.config)
        self.changes: dict[str, Change] = {}
        self.claims: dict[str, str] = {}  # the base's names, and the adapter's for them

        modules: dict[str, dict[str, str]] = {}  # the keys of each wrapper's parts
        whole: dict[str, str] = {}
        for key in adapter.items:
            name = key.removeprefix("base_model.model.")
            if found := _PART.fullmatch(name):
                part = re.sub(r"token_adapter\.|lora_(embedding_)?|\.weight", "", found["part"])
                modules.setdefault(found["module"], {})[part] = key
            else:
                whole[key] = _WRAPPER.sub("", name)
        owners: dict[str, list[dict[str, str]]] = {}
        for module, parts in sorted(modules.items()):
            owners.setdefault(_WRAPPER.sub("", module), []).append(parts)
        try:
            wanted = [f"{owner}.weight" for owner in owners] + list(whole.values())
            targets = {owner: self._targets(owner, wrappers) for owner, wrappers in owners.items()}
            wanted += (target for owner in owners for target in targets[owner] if target != owner)
            self.places = Places(self.tensors, wanted, rename)
            for key, name in whole.items():
                self._add_whole(key, name)
            updates = [one for owner in owners for one in self._add_module(owner, owners[owner], targets[owner])]
            self._add_updates(updates)
            self._refuse_lost_parts()
            self._refuse_gaps(updates)
        except (TypeError, re.error) as error:
            raise peft.misfit(adapter, str(error)) from error

    def refusal(self, fact: str, remedy: str = _OTHER_BASE) -> Error:
        return Error(self.adapter.label, fact, remedy)

    def _refuse_kinds(self) -> None:
        config, base = self.config, self.base
        unusual = [key for key in peft.unusual_keys(config) if key not in _FOLDED]
        unusual += (key for key in ("alora_invocation_tokens", "layer_replication") if config.get(key))
        unusual += (key for key in config if key.startswith("use_") and config[key] and key not in _FOLDED)
        if not config:
            raise self.refusal(f"it has no {ADAPTER_CONFIG}, which gives the scale", "name the adapter's folder")
        for key in unusual:
            remedy = "keep it as an adapter" if key.startswith("alora") else "merge it with PEFT's merge_and_unload"
            raise self.refusal(f"{peft.stated(config, key)}, which cannot be folded", remedy)
        if not self.adapter.items:
            raise self.refusal("it holds no tensors", "save it again")
        for key, item in self.adapter.items.items():
            if not item.tensor.count:
                raise self.refusal(f"'{key}' is empty", "save it again")
        declared = configs.declares_quantisation(base)
        codes = [item.name for item in quantised.marked(base, declared=declared).items.values() if item.unit]
        if codes or declared:
            fact = f"'{codes[0]}' is quantised" if codes else "its config says that it is quantised"
            raise Error(base.label, f"{fact}, so no adapter can be folded into it", "use the model before quantising")

    def _floating(self, key: str) -> Tensor:
        if (tensor := self.adapter.items[key].tensor).dtype.kind != "float":
            raise self.refusal(f"'{key}' is {tensor.dtype.name}", "save the adapter in a floating type")
        return tensor

    def _place(self, name: str) -> str | None:
        """The base's name for it. A head that is tied to the token table may not be stored."""
        words = self.vocabulary
        unstored = words.tied and not words.head and vocabulary.HEAD.fullmatch(name)
        return self.places.of(name) or (name if unstored else None)

    def _change(self, key: str, name: str, place: str | None) -> Change:
        if not place:
            raise self.refusal(f"'{key}' has no place in {self.base.label}, which lacks '{name}'")
        if self.claims.setdefault(place, name) != name:
            raise self.refusal(f"'{name}' and '{self.claims[place]}' would both be '{place}' in {self.base.label}")
        return self.changes.setdefault(place, Change())

    def start(self, place: str) -> Tensor:
        """A tensor as PEFT has it before any update."""
        words, change = self.vocabulary, self.changes.get(place, Change())
        is_tied = words.tied and (place in words.tables or vocabulary.HEAD.fullmatch(place))
        tie = [*words.tables, *filter(vocabulary.HEAD.fullmatch, self.changes)] if is_tied else []
        shared = (self.changes[name].loaded for name in tie if name in self.changes)
        found = change.own or change.loaded or next(filter(None, shared), None)
        return found or self.tensors.get(place) or self.tensors[words.tables[0]]

    def _add_whole(self, key: str, name: str) -> None:
        tensor, place = self.adapter.items[key].tensor, self._place(name)
        saved = [*(self.config.get("modules_to_save") or ()), *(self.config.get("modules_to_tie") or ())]
        frozen = re.search(r"\.(original_module|base_layer)", key)
        trained = not frozen and any(f"{module}." in name for module in saved)
        # A head's bias may be stored under the name of the module around it.
        place = place or (self.places.of(name.replace(".decoder.", ".")) if name.endswith(".decoder.bias") else None)
        name = name.replace(".decoder.bias", ".bias") if place and not place.endswith(".decoder.bias") else name
        new = trained and NEW_HEAD.fullmatch(name)
        change = self._change(key, name, place or (name if new else None))
        if old := self.tensors.get(place or ""):
            resized = place in self.vocabulary.sized and tensor.shape[1:] == old.shape[1:]
            if old.dtype.kind != tensor.dtype.kind or (tensor.shape != old.shape and not (resized or new)):
                raise self._misshapen(key, str(place), old.shape)
        if trained:
            change.own = tensor
        else:
            change.loaded = tensor

    def _misshapen(self, key: str, place: str, shape: Shape, rank: int = 0) -> Error:
        tensor, at = self.adapter.items[key].tensor, f" at rank {rank}" if rank else ""
        return self.refusal(
            f"'{key}' is {tensor.dtype.name} {list(tensor.shape)}, which{at} does not fit '{place}', {list(shape)} in "
            f"{self.base.label}"
        )

    def _targets(self, owner: str, wrappers: Sequence[dict[str, str]]) -> list[str]:
        factors = [parts["A"] for parts in wrappers if "A" in parts]
        return peft.targets_of(owner, factors, self.config) if factors else [owner]

    def _add_module(self, owner: str, wrappers: Sequence[dict[str, str]], targets: Sequence[str]) -> list[_Update]:
        for parts in wrappers:
            if key := parts.pop("trainable_tokens_delta", None):
                self._add_rows(owner, key)
            needed = {"A", "B"} | ({"magnitude_vector"} if self.config.get("use_dora") else set())
            needed |= {"B.bias"} if self.config.get("lora_bias") else set()
            if parts and (odd := needed ^ parts.keys()):
                part = min(odd)
                fact = f"'{parts[part]}' is not in its config" if part in parts else f"lora_{part} is missing"
                raise self.refusal(f"{fact}, for '{owner}'", "restore the adapter from a copy")
        if not (wrappers := [parts for parts in wrappers if parts]):
            return []
        # Only the shapes say which wrapper is whose, and after them the order in which experts declare their weights.
        orders = list(islice(permutations(targets, len(wrappers)), peft.MOST_ORDERS))
        tried = {
            order: [self._update(owner, target, parts) for target, parts in zip(order, wrappers, strict=True)]
            for order in orders
        }
        fitting = [order for order, updates in tried.items() if all(update.orientations for update in updates)]
        if not fitting and orders:
            unfit = next(update for update in tried[orders[0]] if not update.orientations)
            if not unfit.parts:
                raise self.refusal(f"'{unfit.key}' has no place in {self.base.label}")
            a_fits = unfit.a.shape[1:] in (unfit.shape[1:], unfit.shape[:1]) and unfit.a.shape[0] == unfit.setting.rank
            key = next(parts["B" if a_fits else "A"] for parts in wrappers if parts["A"] == unfit.key)
            raise self._misshapen(key, unfit.parts[0], unfit.shape, unfit.setting.rank)
        fitting = [order for order in fitting if peft.is_declared(order[::-1])] if fitting[1:] else fitting
        if len(fitting) != 1:
            fact = f"nothing says which of {listing(targets)} '{wrappers[0]['A']}' adapts"
            raise self.refusal(fact, "merge it with PEFT's merge_and_unload")
        for update, parts in zip(tried[fitting[0]], wrappers, strict=True):
            if key := parts.get("B.bias"):
                name, bias = f"{owner}.bias", self._floating(key)
                self._change(key, name, place := self._place(name)).bias = bias, update.setting.scale
                if bias.shape != (shape := self.start(str(place)).shape):
                    raise self._misshapen(key, str(place), shape)
        return tried[fitting[0]]

    def _update(self, owner: str, target: str, parts: Mapping[str, str]) -> _Update:
        spellings = [f"{owner}.weight", f"{owner}.in_proj_weight"] if target == owner else [target]
        place = next(filter(None, map(self._place, spellings)), None)
        stored, shape = ([place], self.start(place).shape) if place else self._experts(owner, target)
        magnitudes = self._floating(parts["magnitude_vector"]) if "magnitude_vector" in parts else None
        a, b = self._floating(parts["A"]), self._floating(parts["B"])
        setting = peft.setting(self.adapter, self.config, target)
        return _Update(parts["A"], spellings[0], a, b, setting, stored, shape, magnitudes)

    def _experts(self, owner: str, target: str) -> tuple[list[str], Shape]:
        """The matrices that transformers stacks into one parameter as it loads them, and the stack's shape."""
        leaf = target.rpartition(".")[2]
        leaves, stored, count = peft.EXPERT_PARTS.get(leaf, (leaf,)), list[str](), 0
        while all(own := [self.places.of(f"{owner}.{count}.{leaf}.weight") or "" for leaf in leaves]):
            stored, count = [*stored, *own], count + 1
        shapes = {self.tensors[name].shape for name in stored}
        if len(shapes) != 1 or len(shape := shapes.pop()) != 2:
            return [], ()
        return stored, (count, len(leaves) * shape[0], shape[1])

    def _add_rows(self, owner: str, key: str) -> None:
        given: Any = self.config.get("trainable_token_indices")
        if isinstance(given, dict):
            given = next((own for module, own in given.items() if owner.endswith(module)), None)
        name, rows = f"{owner}.weight", self._floating(key)
        self._change(key, name, place := self._place(name)).rows = rows, given
        shape = self.start(str(place)).shape
        fits = isinstance(given, list) and all(type(index) is int and 0 <= index < shape[0] for index in given)
        if not fits or len(shape) != 2 or rows.shape != (len(given), shape[1]):
            raise self.refusal(f"'{key}' and 'trainable_token_indices' do not fit '{place}', {list(shape)}")

    def _add_updates(self, updates: Sequence[_Update]) -> None:
        seen: dict[int, set[bool]] = {2: set(), 3: set()}  # what shapes alone show, for matrices and for stacks
        for update in updates:
            if len(ways := update.orientations) == 1 and len(update.a.shape) == 2 and "_embedding_" not in update.key:
                seen[len(update.shape)] |= ways
        for update in updates:
            ways = update.orientations
            transposed = ways.pop() if len(ways) == 1 else self._is_transposed(update, seen[len(update.shape)])
            if update.magnitudes and update.magnitudes.count != update.b.shape[0]:
                raise self.refusal(f"the magnitudes beside '{update.key}' do not fit it", "restore it from a copy")
            product, first = Product(update.a, update.b, *update.setting, transposed=transposed), 0
            for place in update.parts:
                change = self._change(update.key, self.claims.get(place, place), place)
                if change.update or self.start(place).dtype.kind != "float":
                    raise self.refusal(f"'{update.key}' adapts '{place}', which is adapted twice or is not floating")
                change.update = product, first, update.magnitudes, transposed
                first += self.start(place).count

    def _is_transposed(self, square: _Update, seen: set[bool]) -> bool:
        """PEFT sets `fan_in_fan_out` anew for each layer and saves the last, so the flag alone may be wrong."""
        if len(square.shape) == 3:
            if len(seen) == 1:
                return True in seen
        else:
            module, flag = square.parts[0].removesuffix(".weight"), bool(self.config.get("fan_in_fan_out"))
            if f"{module}.bias" not in self.tensors:  # a Conv1D has one
                return False
            parent, beside = module.rpartition(".")[0], set()
            for name, bias in self.tensors.items():
                if parent and name.endswith(".bias") and name.rsplit(".", 2)[0] == parent:
                    weight = self.tensors.get(name.removesuffix("bias") + "weight")
                    if weight and len(weight.shape) == 2 and weight.shape[0] != weight.shape[1]:
                        beside.add(bias.count == weight.shape[1])
            if (beside or seen) <= {flag}:
                return flag
            if len(beside) == 1 and flag in seen:
                return not flag
        fact = f"'{square.parts[0]}' is square, and nothing says which way round '{square.key}' applies to it"
        raise self.refusal(fact, "merge it with PEFT's merge_and_unload")

    def _refuse_lost_parts(self) -> None:
        """What the config says was trained in full must be there, or the output would have the base's in its place."""
        if self.config.get("trainable_token_indices") and not any(change.rows for change in self.changes.values()):
            raise self.refusal("it lacks the rows that 'trainable_token_indices' lists", "restore it from a copy")
        for module in self.config.get("modules_to_save") or ():
            own = [name for name in self.tensors if f".{module}." in f".{name}"]
            if own and not self.changes.keys() & own:
                raise self.refusal(f"it lacks '{own[0]}', which 'modules_to_save' lists", "restore it from a copy")

    def _refuse_gaps(self, updates: Sequence[_Update]) -> None:
        """A weight that the config adapts has no factors where the base has more layers, or tensors are lost."""
        words, updated = self.vocabulary, {name for name, change in self.changes.items() if change.update}
        matrices = [name for name, tensor in self.tensors.items() if tensor.shape[1:]]
        if words.tied and words.usual_head and not words.head and not any(map(vocabulary.HEAD.fullmatch, updated)):
            matrices.append("lm_head.weight")
        bare, adapted = [name for name in matrices if name not in updated], {u.name: u.parts[0] for u in updates}
        certain, possible = gaps.find(self.config, bare, adapted, words.layers)
        if certain:
            raise self.refusal(
                f"its config adapts '{certain[0]}' of {self.base.label}, but it has no factors for it",
                f"{_OTHER_BASE}, restore the adapter from a copy, or list an untrained module in its 'exclude_modules'",
            )
        if possible:
            progress.notice(
                f"{self.adapter.label} has no factors for {listing(possible, 3)}, though its config matches them; "
                "they are taken for no part of the model that was trained, and kept as they are"
            )
