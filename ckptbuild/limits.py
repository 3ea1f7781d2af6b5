"""The limits past which input is refused. `docs/promises.md` states them."""

HEADER_BYTES = 256 << 20  # a header, index, pickle or JSON side file
NESTING = 100  # levels in a pickle or a manifest
NODES = 5_000_000  # containers and tensors in a checkpoint, counted once for each way to reach them
TENSORS = 1_000_000
DIMENSIONS = 32
SHARDS = 100_000  # files of TF.js weights from one export
EXPANSION = 1100  # decoded bytes for each stored byte; deflate itself ends at 1032
MANIFEST_BYTES = 16 << 20
MANIFEST_NODES = 1_000_000  # values, once aliases are expanded
MATRIX = 10_000  # targets from one matrix
