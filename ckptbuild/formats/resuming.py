"""What the Hugging Face Trainer and Accelerate need beside a model in order to resume from its folder.

The scheduler, the RNG state and the log are the newest's. FSDP resumes from a copy of the weights, so that is averaged
too. A named adapter, or FSDP's shards, lie one folder below the trainer's files, and do so in the output.
"""

import posixpath
from collections.abc import Mapping, Sequence
from functools import partial

from ckptbuild import formats
from ckptbuild.errors import Error
from ckptbuild.formats import configs, flat
from ckptbuild.formats.huggingface import side_files
from ckptbuild.formats.inner import Inner
from ckptbuild.options import Options
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Need
from ckptbuild.tensors.layout import FileLayout, Finding, Layout, moved
from ckptbuild.tensors.nans import NanChecked
from ckptbuild.tensors.sources import Stored
from ckptbuild.tensors.tensor import Tensor

_MARKS = ("trainer_state.json", "random_states_0.pkl")


def rest(checkpoint: Checkpoint, model: Entry, need: Need, *, required: bool = False) -> Checkpoint:
    """`required` is for a format that has no optimizer state of its own."""
    nothing = Checkpoint(model.label, "", {})
    if not need.optimizer:
        return nothing
    refusal = f"so 'optimizer: {need.optimizer}' cannot be honoured"
    folder = model.parent if not _is_marked(model) and _is_marked(model.parent) and _is_step(model.parent) else model
    present = {key.split("/")[0] for key in (*checkpoint.items, *checkpoint.files)} if folder is model else {model.name}
    names = [name for name in folder.names() if name not in present]
    if deepspeed := [name for name in names if name.startswith("global_step") and side_files.is_resume_copy(name)]:
        fact = f"DeepSpeed resumes from the weights and float32 masters in {deepspeed[0]}, not from the average"
        raise Error(folder, f"{fact}, {refusal}", "remove 'optimizer', and start a new run from the average")
    state = [name for name in names if side_files.is_trainer_state(name)]
    optimizers = [name for name in state if name.startswith("optimizer")]
    if not optimizers:
        if need.whole and (required or _is_marked(folder)):
            raise Error(folder, f"it has no optimizer state, {refusal}", "remove 'optimizer'")
        return nothing

    combined = [*filter(side_files.is_resume_copy, names), *(optimizers if need.optimizer == "average" else ())]
    inner = [
        Inner(name, formats.read(folder / name).completed(Need(need.whole)), is_optimizer=name in optimizers)
        for name in combined
    ]
    files: dict[str, Tensor] = {}
    for name in state if need.whole else ():
        if name not in combined:
            found = {f"{name}/{path}": file for path, file in (folder / name).files().items()} or {name: folder / name}
            files |= {path: Stored.whole(file.open()) for path, file in found.items()}
    place = "" if folder is model else model.name
    items: dict[str, Item] = flat.carried(files)
    for one in inner:
        items |= one.items() | flat.carried({f"{one.place}/{n}": file for n, file in one.checkpoint.files.items()})
    items |= flat.carried({"": configs.as_file([place, *(one.checkpoint.structure for one in inner)])})
    return Checkpoint(model.label, "", items, around=partial(_around, place, inner, files))


def _is_marked(folder: Entry) -> bool:
    return any((folder / name).is_file() for name in _MARKS)


def _is_step(folder: Entry) -> bool:
    """Unlike a run's own folder, where `save_state` leaves a log too."""
    return any(name.startswith("optimizer") and side_files.is_trainer_state(name) for name in folder.names())


def _around(
    place: str, inner: Sequence[Inner], files: Mapping[str, Tensor], result: Checkpoint, model: Layout, options: Options
) -> Layout:
    written = [*moved(model, place), *(FileLayout(name, [file]) for name, file in files.items())]
    for one in inner:
        own = one.taken_from(result)
        computed = (
            item.tensor is not one.checkpoint.items[key].tensor and not isinstance(item.tensor, NanChecked)
            for key, item in own.items.items()
        )
        if not one.is_optimizer and not any(computed):
            fact = f"the trainer resumes from {one.place}, which 'key' and 'base' leave as it is"
            raise Error(result.label, fact, "remove them, or 'optimizer'")
        written += one.layout(own, options)
    carried = sorted([*files, *(posixpath.join(place, name) for name in result.files)])
    return [*written, *(file for file in model if isinstance(file, Finding)), Finding("carried", lambda: carried)]
