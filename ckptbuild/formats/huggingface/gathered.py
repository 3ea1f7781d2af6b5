"""Weights that were joined from a trainer's ranks, with the config and tokenizer that it saved beside them."""

from dataclasses import replace

from ckptbuild.formats import configs, huggingface
from ckptbuild.formats.huggingface import side_files
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors import names
from ckptbuild.tensors.checkpoint import Checkpoint


def has_config(folder: Entry) -> bool:
    """A trainer's own settings may go by the same name."""
    config = (folder / "config.json").json() if (folder / "config.json").is_file() else None
    return isinstance(config, dict) and ("model_type" in config or configs.is_diffusers(config))


def as_model(checkpoint: Checkpoint, folder: Entry, beside: list[str]) -> Checkpoint:
    """The weights as a Hugging Face folder, with those of the files named that go with a model."""
    items = names.by_name(checkpoint.label, names.unwrapped(checkpoint.weights()).items())
    # Under PEFT's names, transformers would load none of the weights.
    if len(names.groups(checkpoint)) > 1 or all(name.startswith("base_model.") for name in items):
        return checkpoint
    weights = {name: item.tensor for name, item in items.items()}
    files, notices = side_files.side_files(folder, filter(huggingface.is_beside, beside), weights)
    return replace(checkpoint, format="huggingface", items=items, files=files, notices=notices, suffix="")
