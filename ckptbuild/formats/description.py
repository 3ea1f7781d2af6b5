"""What a format can do. The code that reads and writes it is imported only once there is work for it."""

import importlib
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, cast

from ckptbuild.options import Options, Texts, option, size_in_bytes
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.tensors.checkpoint import Checkpoint, Item, Need
    from ckptbuild.tensors.layout import Layout

HEAD = 512  # bytes of a file that `recognise` is given
FUNCTION = ".:[^:]+$"  # file.py:fn or pkg.mod:fn


class Weights(Options):
    """Keys of every average, and of each export that ckptbuild writes itself."""

    key: Texts = option(
        "The dotted path of the weights inside a checkpoint, or a part's name, or a list of them. "
        "Default: all weights for an average, and the one model for an export.",
        (),
        minLength=1,
        minItems=1,
    )
    dtype: Literal["float64", "float32", "float16", "bfloat16"] | None = option(
        "The type of floating weights. Default: that of the newest input."
    )


class InChild(Options):
    python: str = option("The interpreter that has the framework. Default: ckptbuild's own.", "", in_recipe=False)


class TrainersEma(Options):
    ema_weights: bool = option(
        "Take the trainer's own EMA copy of each weight, under the weight's name. What has no copy is kept.",
        False,
        reads=15,
    )


class Flattening(Weights, TrainersEma, InChild):
    """Keys of each export that ckptbuild writes itself."""

    include: Texts = option("Regexes: keep only the tensors whose names contain a match.", (), reads=2, format="regex")
    exclude: Texts = option("Regexes: leave out the tensors whose names contain a match.", (), reads=3, format="regex")
    rename: Mapping[str, str] = option(
        "Regexes and their replacements. The first that matches a name is applied, once.",
        {},
        propertyNames={"format": "regex"},
    )
    unwrap: bool = option("False keeps the wrappers 'module.' and '_orig_mod.' in names.", True, reads=4)
    optimizer: Literal["keep", "drop"] = option("Whether optimizer state is exported too.", "drop", reads=1)
    variables: Literal["trainable", "model"] | None = option(
        "Keep a TF1 input's trainable variables, or those and its model variables.", reads=6
    )
    meta: str = option(
        "The .meta file that lists those variables. Default: the one beside the checkpoint.", "", is_input=True, reads=7
    )
    graph: str = option(
        "A function that builds their graph, as file.py:fn or pkg.mod:fn.", "", reads=8, pattern=FUNCTION
    )


class Sharding(Options):
    shard_size: int | None = option(
        "The most bytes in a shard, as a number or as in 500MB or 4MiB. Default: 5GB, or 4MiB for TF.js.",
        convert=size_in_bytes,
        type=["integer", "string"],
        minimum=1,
        pattern=r"^(?=.*[1-9])[0-9]+(\.[0-9]+)? ?([kKMGT]i?)?B$",
    )


class Code(Protocol):
    """A format's module. One that is only read has no `layout`, and one that is only written needs nothing else.

    One that ties EMA copies to weights by other means than names gives their keys with `ema_copies(checkpoint)`.
    """

    def recognise(self, entry: Entry, head: bytes) -> bool:
        """By content, cheaply, and also when the rest is missing. `head` is the start of a file, or empty."""

    def read(self, entry: Entry) -> Checkpoint:
        """Checks every bound, and reads no tensor data."""

    def layout(self, checkpoint: Checkpoint, options: Options) -> Layout:
        """`checkpoint.native` is that of its own reader, or None for bare tensors."""


class Structured(Protocol):
    """The module of a format whose exports keep some of their input's structure."""

    def export(self, checkpoint: Checkpoint, items: Mapping[str, Item], options: Flattening) -> Layout | None:
        """`items` are the chosen weights, under their own keys. None asks for a flat export."""

    def also_read(self, checkpoint: Checkpoint, chosen: Collection[str]) -> list[str]:
        """The keys of what its export holds beside those."""


class Completing(Protocol):
    """The module of a format whose own average holds more than `read` gives."""

    def rest(self, checkpoint: Checkpoint, entry: Entry, need: Need) -> Checkpoint:
        """The further items, files and notices. The keys of those items begin with a slash."""


class Component(NamedTuple):
    place: str  # its path in the folder
    name: str  # what `key` calls it
    checkpoint: Checkpoint
    is_folder: bool

    def key(self, inner: str) -> str:
        return f"{self.place}/{inner}"


class Composite(Protocol):
    """The module of a format whose checkpoints consist of others. Their `native` is a list of `Component`s."""

    def is_tree(self, checkpoint: Checkpoint) -> bool:
        """Whether its export to a folder has a place for each component."""

    def export(self, checkpoint: Checkpoint, items: Mapping[str, Item], options: Flattening) -> Layout:
        """That export. `items` are the chosen weights, under their own keys."""


class Converter(NamedTuple):
    """A script in `frameworks/` that writes a format with the framework itself."""

    script: str
    made_from: str  # the format of its input
    called: str = ""  # that format, for the user. With none, ckptbuild first exports any checkpoint to it.
    packages: tuple[str, ...] = ()  # whose versions are inputs: the converter, and the runtime that checks it
    most_in_a_file: int = 0  # weights beyond this many values make the default output a folder
    also_from: tuple[str, ...] = ()  # other formats that its script reads, and in which it finds any EMA copies


class Format(NamedTuple):
    name: str
    module: str = ""  # in this package, or a whole dotted path
    suffixes: tuple[str, ...] = ()  # of an output that asks for it; the first is its default
    own_suffixes: tuple[str, ...] = ()  # those that only an average of this format may have
    export: tuple[type[Options], ...] = ()  # the keys of an export to it; none if it is no export
    about: str = ""  # what that export is, for the reference
    averaged_as: str = ""  # the format of its average, where it is not written itself
    nested: bool = False  # whether an average of it into a safetensors file keeps each state dict, under its path
    completing: bool = False  # whether its module is `Completing`
    weights_only: bool = False  # whether it has no place for an optimizer's state
    lacks: tuple[str, ...] = ()  # the values of `dtype` that it cannot store
    as_folder: str = ""  # the format that an export takes where its output is a folder
    holds_files: bool = False  # whether side files and further components go into an export
    shards: tuple[str, ...] = ()  # the ends of the names of those of its files that different hosts can write
    opened_first: tuple[str, ...] = ()  # the ends of the names of the files by which a loader knows its folder
    indexes: tuple[str, ...] = ()  # those of the files that say where the weights are
    composite: bool = False  # whether its module is `Composite`
    structured: bool = False  # whether its module is `Structured`
    object_graph: bool = False  # whether its keys are paths among the objects that were saved
    trainer: str = ""  # the name of the only trainer that writes it
    converter: Converter | None = None

    @property
    def flattened_as(self) -> str:
        """The format in which its average has every state dict under its path."""
        return "safetensors" if self.nested else self.averaged_as

    @property
    def code(self) -> Code:
        return cast(
            Code, importlib.import_module(self.module if "." in self.module else f"{__package__}.{self.module}")
        )

    @property
    def structure(self) -> Structured | None:
        return cast(Structured, self.code) if self.structured else None
