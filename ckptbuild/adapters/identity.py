"""Whether a base is the model that an adapter was trained on. Only the name in its config says which that was."""

import re
from contextlib import suppress

from ckptbuild import formats, progress
from ckptbuild.adapters.named_base import folders_named
from ckptbuild.adapters.peft import is_adapter
from ckptbuild.errors import BadFile, Error
from ckptbuild.formats.configs import ADAPTER_CONFIG, parsed
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors import origins
from ckptbuild.tensors.checkpoint import Checkpoint

# A mirror has another owner, and QLoRA is trained on a quantised copy.
_COPY = re.compile(r"^meta-|(-unsloth)?-(bnb-)?[48]bit$|-(gptq|awq)(-.*)?$|-hf$")


def check(root: str, base_entry: Entry, base: Checkpoint, entry: Entry, adapter: Checkpoint) -> None:
    """Refuse a base that is known to be another, and tell of one whose name is."""
    named = str(parsed(adapter.files, ADAPTER_CONFIG).get("base_model_name_or_path") or "")
    folders, hub = folders_named(named, entry, root), re.fullmatch(r"hf://([^@]*)(@.*)?", base_entry.path)
    if not named or not is_adapter(adapter) or base_entry.path in folders:
        return
    same: bool | None = None
    if len(folders) == 1:
        with suppress(BadFile):
            same = origins.are_equal(formats.read(Entry(folders[0])), base)
    if same is None and _model(named) in map(_model, (hub[1] if hub else base_entry.label).split("/")):
        same = True
    if same is False or (same is None and hub and re.fullmatch(r"[\w-]+/[\w.-]+", named)):
        remedy = "name that model as 'base', or set 'unrelated: allow'"
        raise Error(adapter.label, f"it was trained on {named}, and {base.label} is another base model", remedy)
    if not same:
        progress.notice(f"{adapter.label} was trained on {named}, which {base.label} is taken to be")


def _model(name: str) -> str:
    return _COPY.sub("", name.rstrip("/").rpartition("/")[2].lower())
