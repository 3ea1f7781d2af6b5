"""The files that travel with a model.

That is all in its folder but hidden files, logs, the trainer's state, other checkpoints, a model card and ckptbuild's
own files. What is only looked at is looked at afresh, so that a build does not depend on it.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from ckptbuild import formats, limits, progress
from ckptbuild.engine.lock import Lock
from ckptbuild.errors import BadFile, UsageError, listing
from ckptbuild.storage.entries import Entry, is_url
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.layout import Finding
from ckptbuild.tensors.sources import Stored
from ckptbuild.tensors.tensor import Tensor

STAGE = re.compile(r"\d+_[A-Z]\w+")  # of a sentence-transformers model
# Weights for another runtime. They would still be the newest input's.
CONVERTED = re.compile(
    r".*\.(onnx(_data|\.data)?|gguf|ggml|tflite|msgpack|ot|engine|pte|mlmodel|mlpackage)|openvino_model.*"
)

_CLUTTER = re.compile(
    r"\..*|__pycache__|.*(~|\.(tmp|temp|part|partial|incomplete|bak\d*|lock))|(readme|model_?card)([._-](?!py$)\w+)?(\.md|\.json)?"
    r"|ckptbuild\.ya?ml"
    # Logs, and the files of the programs that keep them.
    r"|.*\.(log(\.\d+)?|out|err)|.*tfevents.*|(runs|tensorboard|tb|mlruns)"
    r"|((.*[._-])?(logs?|logging|results|history)([._-]\w*\d+)?|((train|eval|val|test)\w*[_-])?metrics|wandb[\w-]*)"
    r"(\.(txt|jsonl?|csv|tsv|ya?ml))?",
    re.IGNORECASE,
)
_TRAINER_STATE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|dl_state_dict|rng_state|random_states|custom_checkpoint|training_args)"
    r"([_-][\w-]*\d)?\.(pt|pth|bin|pkl)|optimizer_\d+|trainer_state\.json|latest|zero_to_(fp32|torch)\.py"
)
_RESUME_COPY = re.compile(r"pytorch_model_fsdp(_\d+)?(\.bin)?|global_step\d+")  # the weights again, for the trainer
_NUMBERED = re.compile(r"(.*[._-])?(checkpoint|ckpt|step|epoch|iter)[_=-]?\d+(\.(?!py$)\w+)?")
_TEXT = (".json", ".txt", ".py", ".jinja", ".md", ".yaml", ".yml")
_ARRAYS = (".npy", ".pkl", ".pickle", ".bin", ".pb", ".pt", ".pth", ".ckpt", ".pdparams", ".nemo", ".tar")
_DEPTH = 8
_SMALL_TABLE = 1 << 20  # values


type SideFiles = tuple[dict[str, Tensor], list[str]]  # by name, and the notices


def is_clutter(name: str) -> bool:
    """Whether it is hidden or temporary, a log or a model card."""
    return _CLUTTER.fullmatch(name) is not None


def is_trainer_state(name: str) -> bool:
    """Whether the Hugging Face Trainer or Accelerate saves it beside the weights. A number in it is never a step."""
    return _TRAINER_STATE.fullmatch(name) is not None


def is_resume_copy(name: str) -> bool:
    return _RESUME_COPY.fullmatch(name) is not None


def side_files(folder: Entry, names: Iterable[str], weights: Mapping[str, Tensor], prefix: str = "") -> SideFiles:
    """Those of the names that go with these weights. `prefix` is the folder's place in the checkpoint."""
    own = _outputs(folder)
    files: dict[str, Tensor] = {}
    reasons: dict[str, list[str]] = {}
    for name in names:
        if is_clutter(name) or name in own or _NUMBERED.fullmatch(name):
            continue
        found, reason = _examine((folder / name).afresh(), weights)
        if reason:
            reasons.setdefault(reason, []).append(prefix + name)
        for inner in found:
            path = f"{name}/{inner}" if inner else name
            files[prefix + path] = Stored.whole((folder / path).open())
            for end in (slash.start() for slash in re.finditer("/", path)):
                (folder / path[:end]).exists()  # a new file there must be noticed
    return files, [f"{reason}: {listing(places)}" for reason, places in reasons.items()]


def _outputs(folder: Entry) -> set[str]:
    """Where the folder is a project too, its manifests and what they build."""
    folder, found = folder.afresh(), set()
    names = folder.names()
    if "ckptbuild.yaml" in names:
        found.add("build")
    for name in names if not is_url(folder.path) else ():
        if name.endswith(".lock") and (manifests := {name[:-4] + end for end in ("yaml", "yml")}.intersection(names)):
            with suppress(UsageError):  # another program's lock
                lock = Lock(folder / name)
                outputs = [*(record["output"] for record in lock.targets.values()), *lock.former]
                found |= manifests | {path.partition("/")[0] + end for path in outputs for end in ("", ".state")}
    return found


def _examine(entry: Entry, weights: Mapping[str, Tensor]) -> tuple[list[str], str]:
    """The files to carry, by their names inside the entry, and what the user should hear about it."""
    if STAGE.fullmatch(entry.name) and entry.is_folder():
        return list(entry.files(lambda file: file.name.startswith(".") or bool(CONVERTED.fullmatch(file.name)))), ""
    other = "not part of this model, so left out (a source can name other weights by their own path)"
    carried: list[str] = []
    size, looks, tensors = 0, 0, False
    pending = [("", entry)]
    while pending:
        name, inner = pending.pop()
        looks += 1
        size += inner.stamp.size if inner.stamp and inner.is_file() else 0
        if size > limits.SIDE_BYTES or looks > limits.SIDE_FILES or name.count("/") > _DEPTH:
            return [], "too large to carry along, so left out"
        if CONVERTED.fullmatch(inner.name):
            return [], other
        if inner.exists() and not inner.name.endswith(_TEXT) and formats.checkpoint_format(inner):
            if inner.is_folder() or _is_model(inner, weights):
                return [], other
            tensors = True
        if inner.is_file():
            carried.append(name)
            tensors |= inner.name.endswith(_ARRAYS)
        names = inner.names()
        if any("tfevents" in child or child.startswith(".ckptbuild") for child in names):
            return [], ""
        pending += ((f"{name}/{c}" if name else c, inner / c) for c in reversed(names) if not is_clutter(c))
    return carried, "may hold tensors, but carried along unchanged" if tensors else ""


def _is_model(file: Entry, weights: Mapping[str, Tensor]) -> bool:
    """Whether a file of tensors is a checkpoint too, unlike a table of speakers or a small extra head."""
    try:
        other = formats.read(file)
    except BadFile:
        return True
    theirs = {item.name: item.tensor for item in other.weights().values()}
    ours = {name.rpartition("/")[2] for name in weights}
    shared = sum(name in ours or name.partition(".")[2] in ours for name in theirs)
    count = sum(tensor.count for tensor in theirs.values())
    large = count > _SMALL_TABLE and 2 * count > sum(tensor.count for tensor in weights.values())
    return large or 2 * shared >= min(len(theirs), len(ours)) > 0 or other.format in ("keras", "tf_checkpoint")


def report(checkpoint: Checkpoint) -> Finding:
    """Tell the build what is carried and what is not."""
    for text in checkpoint.notices:
        progress.notice(text)
    return Finding("carried", lambda: sorted(checkpoint.files))
