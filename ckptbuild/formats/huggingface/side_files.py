"""The files that travel with a model: its config, tokenizer, processor and code, but nothing of the trainer's."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ckptbuild.errors import BadFile
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.dtypes import UINT8
from ckptbuild.tensors.sources import Stored
from ckptbuild.tensors.tensor import Constant, Tensor

ADAPTER_CONFIG = "adapter_config.json"

_CARRIED = re.compile(
    r"(.*(generation|tokenizer|processor|extractor|adapter|sentence_\w+|quant\w*|scheduler|clip|pooling)_)?config\.json"
    r"|(.*_)?(tokenizer|tokens|tokens_map|vocab|normalizer|modules|template|tekken|emoji)\.json|config_sentence_\w+\.json"
    r"|(.*_)?(vocab|merges|dict)\.txt|vocab-\w+\.json|.*\.(model|jinja|py|tiktoken|spm|codes|bpe)|tokenizer\.model\.v\d+"
)
# Chat templates, and the stages of a sentence-transformers model.
_FOLDERS = re.compile(r"additional_chat_templates|\d+_[A-Z]\w+")


def side_files(folder: Entry) -> dict[str, Tensor]:
    found: dict[str, Entry] = {}
    for name in folder.names():
        if _FOLDERS.fullmatch(name):
            found |= {f"{name}/{inner}": file for inner, file in (folder / name).files().items()}
        elif _CARRIED.fullmatch(name) and name != "zero_to_fp32.py" and (folder / name).is_file():
            found[name] = folder / name
    return {name: Stored.whole(file.open()) for name, file in found.items()}


def is_adapter(checkpoint: Checkpoint) -> bool:
    """A whole model may have an adapter's config beside it, and an adapter its base model's."""
    return ADAPTER_CONFIG in checkpoint.files and (
        "config.json" not in checkpoint.files or all(key.startswith("base_model.") for key in checkpoint.items)
    )


def as_file(value: Any) -> Tensor:
    text = (json.dumps(value, indent=2) + "\n").encode()
    return Constant(UINT8, (len(text),), text)


def parsed(files: Mapping[str, Tensor], name: str) -> dict[str, Any]:
    """A side file that holds a JSON object; empty if there is no such file."""
    file = files.get(name)
    try:
        return dict(json.loads(file.load())) if file else {}
    except (ValueError, TypeError) as error:
        place = file.file.label if isinstance(file, Stored) else name
        raise BadFile(f"{place}: not a JSON object ({error}); mend it or restore it from a copy") from error


def with_dtype(files: Mapping[str, Tensor], dtype: str | None) -> dict[str, Tensor]:
    """The files, with the config saying which type the weights now have."""
    if not dtype or "config.json" not in files:
        return dict(files)

    def update(config: dict[str, Any]) -> dict[str, Any]:
        inner = {
            key: update(value) for key, value in config.items() if isinstance(value, dict) and "model_type" in value
        }
        return config | inner | {key: dtype for key in ("dtype", "torch_dtype") if config.get(key)}

    config = parsed(files, "config.json")
    stated = {} if config.get("dtype") or config.get("torch_dtype") else {"dtype": dtype}
    return {**files, "config.json": as_file(update(config) | stated)}
