"""The limits past which input is refused. `docs/limits.md` states them."""

HEADER_BYTES = 256 << 20  # a header, index, pickle, zip directory or JSON side file; also all names together
OPCODES = 30_000_000  # in one pickle; a tensor takes about 25
NESTING = 100  # levels in a pickle, a config or a manifest
NODES = 5_000_000  # containers and tensors in a checkpoint, counted once for each way to reach them
DISTRIBUTED = 4  # times those opcodes and nodes in torch.distributed's metadata, which lists each rank's share
TENSORS = 1_000_000
DIMENSIONS = 32
EXPANSION = 1100  # decoded bytes for each stored byte; deflate itself ends at 1032
UNBACKED_BYTES = 1 << 30  # that tensors may have however few are stored, as those that are all zeros do
SIDE_BYTES = 256 << 20  # one file or folder beside a model; a larger one is left out, with a notice
SIDE_FILES = 1_000  # names in such a folder
MEMBERS = 100_000  # of an archive around a checkpoint
TAR_HEADER_BYTES = 1 << 20  # the long name or the attributes of one
SHARDS = 100_000  # files of one TF.js export, or of one model's Keras weights
RANKS = 100_000  # that saved one checkpoint; their shares of all its tensors count towards NODES
SCALARS = 5_000_000  # in one TensorBoard event file
METRIC_NAME = 1000  # characters of a tag, or of a dotted name in JSON Lines
MANIFEST_BYTES = 16 << 20
EXPANDED_MANIFEST_BYTES = 64 << 20  # what variables and matrices add to it
MANIFEST_NODES = 1_000_000  # values, once aliases are expanded
SCRIPT_BYTES = 16 << 20  # of a script, that are read to find what it runs and imports
MERGED = 32  # inputs of a merge, which takes a part of each at once
MATRIX = 10_000  # targets from one matrix
FILTERS = 12  # different ones in a mergekit config


class Exceeded(ValueError):
    """Raised by a parser that does not know which file it reads. `formats.translating` adds that."""

    def __init__(self, limit: int, unit: str) -> None:
        super().__init__(f"past the limit of {limit:,} {unit}")


def check(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise Exceeded(limit, unit)


def check_expansion(decoded: int, stored: int) -> None:
    if decoded > max(stored * EXPANSION, UNBACKED_BYTES):
        raise Exceeded(EXPANSION, "bytes of tensors for each stored byte")


def check_metric_name(name: str) -> None:
    check(len(name), METRIC_NAME, "characters in a metric's name")
