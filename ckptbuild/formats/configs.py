"""What the configs beside a checkpoint's weights say of them, in any format, and whether they agree."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptbuild import limits, progress
from ckptbuild.errors import BadFile, Error, listing
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.dtypes import UINT8
from ckptbuild.tensors.sources import Stored
from ckptbuild.tensors.tensor import Constant, Tensor

_MODEL_CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_INCIDENTAL = re.compile(r".*(_version|_path|_commit_hash)")
_SETS = ("target_modules", "target_parameters", "exclude_modules")  # which PEFT writes in any order


def is_adapter(checkpoint: Checkpoint) -> bool:
    """A whole model may have an adapter's config beside it, and an adapter its base model's."""
    return ADAPTER_CONFIG in checkpoint.files and (
        _MODEL_CONFIG not in checkpoint.files or all(key.startswith("base_model.") for key in checkpoint.items)
    )


def is_diffusers(config: Mapping[str, Any]) -> bool:
    return "_diffusers_version" in config or ("_class_name" in config and "model_type" not in config)


def as_file(value: Any) -> Tensor:
    text = (json.dumps(value, indent=2) + "\n").encode()
    return Constant(UINT8, (len(text),), text)


def parsed(files: Mapping[str, Tensor], name: str) -> dict[str, Any]:
    """A side file that holds a JSON object; empty if there is no such file."""
    file = files.get(name)
    try:
        config = dict(json.loads(file.load())) if file else {}
        _check_nesting(config)
    except (ValueError, TypeError, RecursionError) as error:
        place = file.file.label if isinstance(file, Stored) else name
        raise BadFile(place, f"not a JSON object ({error})", "mend it or restore it from a copy") from error
    return config


def _check_nesting(value: Any, depth: int = 0) -> None:
    """`json` reads as many levels as the stack holds, and writing them indented takes the square of that in bytes."""
    limits.check(depth, limits.NESTING, "levels of nesting")
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict | list):
            _check_nesting(inner, depth + 1)


def with_dtype(files: Mapping[str, Tensor], dtype: str | None) -> dict[str, Tensor]:
    """The files, with the config saying which type the weights now have."""
    if not dtype or _MODEL_CONFIG not in files:
        return dict(files)

    def update(config: dict[str, Any]) -> dict[str, Any]:
        inner = {
            key: update(value) for key, value in config.items() if isinstance(value, dict) and "model_type" in value
        }
        return config | inner | {key: dtype for key in ("dtype", "torch_dtype") if config.get(key)}

    config = parsed(files, _MODEL_CONFIG)
    if is_diffusers(config):  # it passes every key to the model's constructor
        return dict(files)
    stated = {} if config.get("dtype") or config.get("torch_dtype") else {"dtype": dtype}
    return {**files, _MODEL_CONFIG: as_file(update(config) | stated)}


def _read(checkpoint: Checkpoint, name: str) -> dict[str, dict[str, Any]]:
    """The configs of this name, in any folder. One that is no JSON object says nothing, and is carried as it is."""
    configs = {}
    for path in checkpoint.files:
        if posixpath.basename(path) == name:
            try:
                configs[path] = parsed(checkpoint.files, path)
            except BadFile:
                continue
    return configs


def declares_quantisation(checkpoint: Checkpoint) -> bool:
    configs = _read(checkpoint, _MODEL_CONFIG).values()
    own_file = any(re.fullmatch(r"(.*[/_])?quant\w*_config\.json", path) for path in checkpoint.files)
    return own_file or any(
        {"quantization_config", "compression_config"} & set(key.split(".")) for c in configs for key, _ in _settings(c)
    )


def refuse_other_bases(checkpoints: Sequence[Checkpoint]) -> None:
    """Adapters must be for one model. A config that names none may be for any."""
    first: dict[tuple[str, str], tuple[str, str]] = {}
    for checkpoint in reversed(checkpoints):
        for path, config in _read(checkpoint, ADAPTER_CONFIG).items():
            for key in filter(config.get, ("base_model_name_or_path", "revision")):
                ours = posixpath.normpath(str(config[key]))
                label, theirs = first.setdefault((path, key), (checkpoint.label, ours))
                if ours != theirs:
                    raise Error(
                        checkpoint.label,
                        f"it adapts another base model than {label} ('{key}' is {ours}, not {theirs})",
                        "leave one out, or set 'unrelated: allow' if both name the same weights",
                    )


def notice_differences(checkpoints: Sequence[Checkpoint], last: str = "the newest") -> None:
    for name in (_MODEL_CONFIG, ADAPTER_CONFIG):
        *older, newest = (_read(checkpoint, name) for checkpoint in checkpoints)
        for path, config in newest.items():
            ours = set(_settings(config))
            keys = {key for own in older if path in own for key, _ in ours ^ set(_settings(own[path]))}
            if keys:
                those = listing(f"'{key}'" for key in sorted(keys))
                progress.notice(f"the inputs' {path} differ in {those}; the output follows {last}")


def _settings(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Each setting under its dotted path, but for those that are unset: an older library does not write them."""
    for key, value in config.items():
        if not value or _INCIDENTAL.fullmatch(key):
            continue
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            yield prefix + key, (frozenset if key in _SETS else tuple)(map(str, value))
        else:
            yield prefix + key, value
