"""The variables that a TF1 graph lists, read from its `.meta` file with no graph import.

Field 4 of a MetaGraphDef maps names to collections. A collection holds names (field 1) or VariableDefs (2).
"""

from collections.abc import Iterator

from ckptbuild.errors import BadFile, Error
from ckptbuild.formats.tensorflow import wire
from ckptbuild.storage.entries import Entry

_COLLECTIONS = {"trainable": ["trainable_variables"], "model": ["trainable_variables", "model_variables"]}


def variable_names(meta: Entry, which: str) -> list[str]:
    """The checkpoint keys of the 'trainable' or 'model' variables. A TF1 `saved_model.pb` serves too."""
    if not meta.is_file():
        raise Error(meta, "no such file, and 'variables' needs the graph", "name one with 'meta' or 'graph'")
    file = meta.open()
    try:
        graph = wire.LazyBytes(file, 0, file.size)
        if isinstance((top := wire.record(graph)).get(1), int):  # a SavedModel begins with its version
            graph = top[2]
        collections = {wire.text(pair[1]): pair.get(2, b"") for pair in map(wire.record, wire.repeated(graph, 4))}
        names = [name for wanted in _COLLECTIONS[which] for name in _keys(wire.whole(collections.get(wanted, b"")))]
    except (ValueError, LookupError, TypeError) as error:
        raise BadFile(meta, f"not a whole, binary .meta file ({error})", "restore it from a copy") from error
    if not names:
        raise Error(meta, f"its graph lists no {which} variables", "choose them with 'include' instead")
    return list(dict.fromkeys(names))


def _keys(collection: bytes) -> Iterator[str]:
    for kind, values in wire.fields(collection):
        for name in wire.repeated(values, 1):
            if kind == 2:
                variable = wire.record(name)
                # The parts of a partitioned variable are saved under the name of the whole.
                name = wire.record(variable.get(4, b"")).get(1) or variable[1]
            yield wire.text(name).removesuffix(":0")
