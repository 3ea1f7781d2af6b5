"""A language model's token table and its head: whether they are tied, and what follows when they grow."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptbuild import progress
from ckptbuild.errors import Error
from ckptbuild.formats.configs import as_file, parsed
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.tensor import Tensor
from ckptbuild.tensors.views import View, row_major

HEAD = re.compile(
    r"(.*\.)?(\w*lm_head(\.decoder)?|predictions\.decoder|embed_out|output_projection|proj_out|vocab_projector)\.weight"
)
_COMPARED = 4096  # elements
_TIE = "tie_word_embeddings"
_TABLE = re.compile(r"(.*\.)?(embed_tokens|wte|shared|(word_|tok_)?embeddings?|embed_in|tokens_embed|w)\.weight")
_HAS_HEAD = re.compile(r"CausalLM|LMHead|MaskedLM|ConditionalGeneration|PreTraining|_LM$")
_DECODER = re.compile(r"CausalLM|LMHead|ConditionalGeneration|CAUSAL_LM")
# Signs of a head that is not called `lm_head`, in the names of its other parts or in the type of the model.
_OTHER_HEAD = re.compile(r"lm_head\.(?!bias)|predictions\.|vocab_|^decoder\.|pred_layer\.|lm_loss\.")
_OTHER_TYPES = ("biogpt", "git", "gpt_neox_japanese", "rwkv", "trocr")
_TOKENIZER = re.compile(
    r"tokenizer.*|vocab\.(json|txt)|merges\.txt|.*\.model|(added_tokens|special_tokens_map)\.json|chat_template\.\w+"
)


class Vocabulary:
    def __init__(self, base: Checkpoint, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> None:
        self.config = config = parsed(base.files, "config.json")
        text = inner if isinstance(inner := config.get("text_config"), dict) else {}
        self.size = text.get("vocab_size") or config.get("vocab_size")
        self.layers = next(filter(None, map((config | text).get, ("num_hidden_layers", "n_layer", "n_layers"))), 0)
        self.sized = [name for name, tensor in tensors.items() if tensor.shape[:1] == (self.size,)]
        self.tables = [name for name in self.sized if _TABLE.fullmatch(name)]
        self.head = next((name for name in self.sized if HEAD.fullmatch(name)), "")
        kind = str(settings.get("auto_mapping") or settings.get("task_type") or config.get("architectures"))
        said = [own[_TIE] for own in (config, text) if _TIE in own]
        self.has_head = bool(self.head or _HAS_HEAD.search(kind))
        self.tied = bool(self.tables) and (any(said) or not said)
        if self.tied and self.head:  # stored too, so it is tied only as a copy
            self.tied = _is_copy(tensors[self.head], tensors[self.tables[0]])
        self.usual_head = bool(_DECODER.search(kind)) and config.get("model_type") not in _OTHER_TYPES
        self.usual_head &= not any(map(_OTHER_HEAD.search, tensors))

    def untied_head(self, label: str, named: str) -> str:
        """The name under which the head is stored once it differs from the table. `named` is the adapter's for it."""
        if self.config.get("is_encoder_decoder") or self.tables[1:] or not (self.head or named or self.usual_head):
            raise Error(
                label,
                f"it changes one side of the tie of '{self.tables[0]}', which cannot be undone in this architecture",
                "keep it as an adapter",
            )
        return self.head or named or "lm_head.weight"


def _is_copy(head: Tensor, table: Tensor) -> bool:
    if head is table or head.shape != table.shape:
        return head is table
    start = head.count // 2
    stop = min(head.count, start + _COMPARED)
    return bytes(head.read(start, stop, Scratch())) == bytes(table.read(start, stop, Scratch()))


def with_setting(config: dict[str, Any], key: str, old: object, new: object) -> dict[str, Any]:
    """The config with a setting changed where it is `old`, in the text model's own config too."""
    inner = {"text_config": text} if isinstance(text := config.get("text_config"), dict) else {}
    inner = {name: own | {key: new} for name, own in inner.items() if own.get(key, old) == old}
    return config | inner | ({key: new} if config.get(key, old) == old and (key in config or not inner) else {})


def files(base: Checkpoint, adapter: Checkpoint, *, new_tokens: bool) -> dict[str, Tensor]:
    """The base's side files, with the adapter's tokenizer where it has trained or added tokens."""
    theirs = {name: file for name, file in adapter.files.items() if _TOKENIZER.fullmatch(name)}
    ours = {name: file for name, file in base.files.items() if _TOKENIZER.fullmatch(name)}
    if theirs and (new_tokens or not ours):
        return {name: file for name, file in base.files.items() if name not in ours} | theirs
    notice_other_tokenizers(base, [adapter])
    return dict(base.files)


def notice_other_tokenizers(base: Checkpoint, inputs: Sequence[Checkpoint]) -> None:
    ours = {(name, file.nbytes) for name, file in base.files.items()}
    for other in inputs:
        if {(name, file.nbytes) for name, file in other.files.items() if _TOKENIZER.fullmatch(name)} - ours:
            progress.notice(f"{other.label} has other tokenizer files than its base; the output has the base's")


def untied_like(base: Checkpoint, inputs: Sequence[Checkpoint]) -> Checkpoint:
    """The base with a head of its own, where an input that is put on it has one."""
    for other in inputs:
        heads = [key for key in other.items if HEAD.fullmatch(key)]
        if heads and other.files.get("config.json") and not parsed(other.files, "config.json").get(_TIE, True):
            tensors = {key: item.tensor for key, item in base.items.items()}
            if (words := Vocabulary(base, tensors, {})).tied and len(words.tables) == 1:
                table, head = tensors[words.tables[0]], words.head or heads[0]
                copy = Item(View(table, table.shape, 0, row_major(table.shape)), Role.WEIGHT, head)
                files = {**base.files, "config.json": as_file(untied(words.config))}
                return replace(base, items={**base.items, head: copy}, files=files, native=None)
    return base


def untied(config: dict[str, Any]) -> dict[str, Any]:
    return with_setting(config, _TIE, True, False) | {_TIE: False}
