"""What a file or a folder is to the checkpoint that it belongs to. A no-op imports this, but no reader."""

import re

from ckptbuild import formats
from ckptbuild.storage.entries import Entry

CHECKPOINT, SHARD, STATE, UNUSABLE = "checkpoint", "shard", "state", "unusable"

INDEX = ".index"  # of the file that stands for a TensorFlow checkpoint, whose own path is only a prefix
_V1_SHARD = re.compile(r"(.+)(?<!\.data)-\d{5}-of-(\d{5})")


def kind(entry: Entry) -> str:
    """One of the four kinds, or '' for what is in no known format."""
    from ckptbuild.formats import huggingface
    from ckptbuild.formats.huggingface.side_files import is_trainer_state

    if not (name := formats.checkpoint_format(entry)):
        return UNUSABLE if formats.identify(entry) else ""
    if formats.is_listed_shard(entry):
        return UNUSABLE
    if entry.is_file() and huggingface.is_shard(entry.name):
        return SHARD
    return STATE if name == "running_sum" or (is_trainer_state(entry.name) and entry.name != "latest") else CHECKPOINT


def as_prefix(entry: Entry) -> Entry:
    """A TensorFlow checkpoint goes by the prefix of its files."""
    if entry.path.endswith(INDEX) and entry.is_file():
        return Entry(entry.path.removesuffix(INDEX), entry.label.removesuffix(INDEX))
    if shard := _V1_SHARD.fullmatch(entry.name):
        first = entry.afresh().parent / f"{shard[1]}-00000-of-{shard[2]}"
        if formats.identify(first) == "tf_checkpoint":  # data sets are sharded under such names too
            return (entry.parent / shard[1]).afresh()
    return entry
