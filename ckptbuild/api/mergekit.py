"""A mergekit config as a manifest. What would change the weights and has no key here is refused, by name."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import yaml

from ckptbuild import limits
from ckptbuild.adapters.named_base import hub_url, is_hub_name
from ckptbuild.errors import UsageError, listing
from ckptbuild.progress import notice
from ckptbuild.storage.entries import Entry, relative


class _Method(NamedTuple):
    name: str  # or '' for one model as it is
    parameters: Mapping[str, float | None] = {}  # with mergekit's defaults
    normalizes: bool | None = None
    fixed: Mapping[str, float] = {}  # parameters of which only this value can be expressed
    has_base: bool = True


_SUMMED, _THINNED = {"weight": None, "lambda": 1.0}, {"weight": None, "density": 1.0, "lambda": 1.0}
_METHODS = {
    "linear": _Method("weighted", {"weight": None}, True, has_base=False),
    "slerp": _Method("slerp", {"t": None}, has_base=False),
    "task_arithmetic": _Method("task_arithmetic", _SUMMED, False),
    "ties": _Method("ties", _THINNED, True, {"rescale": False}),
    "dare_linear": _Method("dare", _THINNED, False, {"rescale": True}),
    "dare_ties": _Method("dare_ties", _THINNED, False, {"rescale": True}),
    "model_stock": _Method("model_stock", fixed={"filter_wise": False}),
    "passthrough": _Method("", fixed={"scale": 1}, has_base=False),
}
_OUR_KEYS = {"weight": "weights", "density": "density", "lambda": "scale", "t": "t"}
_OF_EACH_MODEL = ("weight", "density")
_READ = {"merge_method", "models", "slices", "base_model", "parameters", "dtype", "out_dtype", "modules"}
_READ |= {"tokenizer", "tokenizer_source"}
_DTYPES = {"half": "float16", "float": "float32", "double": "float64", "bf16": "bfloat16", "fp16": "float16"}


class _Model(NamedTuple):
    path: str
    adapter: str


def is_config(path: str) -> bool:
    return path.endswith((".yml", ".yaml")) and not os.path.isdir(path)


def lines(path: str, root: str) -> list[str]:
    """The manifest for the config at `path`, in the project at `root`."""
    if not os.path.isfile(path):
        raise UsageError(path, "no such file", "name a mergekit config, or a run")
    try:
        if os.path.getsize(path) > limits.MANIFEST_BYTES:
            raise limits.Exceeded(limits.MANIFEST_BYTES, "bytes")
        config = yaml.safe_load(Entry(os.path.abspath(path), path).read())
        if not isinstance(config, dict) or "merge_method" not in config:
            raise ValueError("it has no 'merge_method'")
        merge = _Merge(path, root, config)
        sections = merge.sections()
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:200]
        raise UsageError(path, f"not a mergekit config of one merge ({detail})", "mend it") from error
    for text in merge.notes:
        notice(text)
    text = yaml.safe_dump(sections, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)
    return [*(f"# Note: {note}" for note in merge.notes), *text.replace("${", "$${").splitlines()]


class _Merge:
    def __init__(self, path: str, root: str, config: dict[str, Any]) -> None:
        self.path, self.root, self.config = path, root, config
        self.notes: list[str] = []
        self.sources: dict[str, str] = {}  # names, by path
        self.exports: dict[str, dict[str, Any]] = {}
        pieces = config.get("slices") or [{"sources": config.get("models") or []}]
        self.shared = {**(config.get("parameters") or {}), **(pieces[0].get("parameters") or {})}
        self.entries = [one if isinstance(one, dict) else {"model": one} for one in pieces[0]["sources"]]
        self.method = _METHODS.get(config["merge_method"], _Method(""))
        if lacking := self._inexpressible(len(pieces)):
            remedy = "remove that if the merge can do without it, or run mergekit as a command"
            raise UsageError(path, f"a manifest cannot express {listing(lacking, 10)}", remedy)
        named = base if (base := pieces[0].get("base_model")) else config.get("base_model")
        self.base = self._model(named) if named else None
        used = {*self.method.parameters, *self.method.fixed, "int8_mask"}  # which only saves mergekit memory
        used |= {"normalize"} if self.method.normalizes is not None else set()
        unused = (config.keys() - _READ) | {key for own in self._levels() for key in own.keys() - used}
        if unused:
            self.notes.append(f"left out: {listing(sorted(map(repr, unused)), 20)}")
        if self.method.name.startswith("dare"):
            self.notes.append("the random draw is not mergekit's, so the two results agree only on average")

    def _levels(self) -> list[Mapping[str, Any]]:
        return [self.shared, *(entry.get("parameters") or {} for entry in self.entries)]

    def _inexpressible(self, slices: int) -> list[str]:
        config, found = self.config, list[str]()
        if config["merge_method"] not in _METHODS:
            found.append(f"the method {config['merge_method']!r}")
        if slices > 1 or not all(map(self._has_every_layer, self.entries)):
            found.append("'slices' that stack or drop layers")
        found += ["'modules'"] * bool(config.get("modules"))
        plain = {"tokenizer_source": (None, "base"), "tokenizer": (None, {"source": "base"})}
        found += (f"'{key}: {config[key]}'" for key, allowed in plain.items() if config.get(key) not in allowed)
        for key, value in self.method.fixed.items():
            found += (f"'{key}: {own[key]}'" for own in self._levels() if own.get(key, value) != value)
        if self.shared.get("normalize", True) not in (True, False):
            found.append("a 'normalize' that varies")
        return found

    def _has_every_layer(self, entry: Mapping[str, Any]) -> bool:
        if (layers := entry.get("layer_range")) is None:
            return True
        if layers[0] != 0 or layers != self.entries[0].get("layer_range"):
            return False
        path = self._model(entry["model"]).path
        if not os.path.isfile(config := os.path.join(self.root, path, "config.json")):
            self.notes.append(f"every layer of {path} is merged; check that it has {int(layers[1])}")
            return True
        keys = Entry(config).json()
        keys |= keys.get("text_config") or {}
        return bool(layers[1] == keys.get("num_hidden_layers", keys.get("n_layer", layers[1])))

    def _model(self, named: Any) -> _Model:
        model, adapter = (named["model"], named.get("lora")) if isinstance(named, dict) else named.partition("+")[::2]
        return _Model(self._place(model), self._place(adapter) if adapter else "")

    def _place(self, named: Any) -> str:
        name, revision = (
            (named["path"], named.get("revision")) if isinstance(named, dict) else named.partition("@")[::2]
        )
        local = next(filter(os.path.exists, (name, os.path.join(os.path.dirname(self.path), name))), "")
        if not local and is_hub_name(name, ["", os.path.dirname(self.path)]):
            return hub_url(name, str(revision or ""))
        local = local or name
        return local if os.path.isabs(local) or local.startswith("~/") else relative(self.root, os.path.abspath(local))

    def _source(self, path: str) -> str:
        return self.sources.setdefault(path, f"model{len(self.sources) + 1}")

    def _input(self, model: _Model, base: _Model | None = None) -> str:
        """Its name in the manifest. An adapter of the merge's own base needs no folded copy."""
        if not model.adapter or _Model(model.path, "") == base:
            return self._source(model.adapter or model.path)
        name, keys = f"{self._source(model.adapter)}_on_{self._source(model.path)}", {"format": "safetensors"}
        keys = {"from": self._source(model.adapter), "base": self._source(model.path), **keys}
        self.exports[name] = keys | {"output": f"build/{name}"}
        return name

    def sections(self) -> dict[str, Any]:
        method, base = self.method, self.base
        inputs = [(self._model(entry["model"]), entry.get("parameters") or {}) for entry in self.entries]
        others = [pair for pair in inputs if pair[0] != base]
        if not base and (method.has_base or method.name == "slerp"):
            raise ValueError("it has no 'base_model'")
        if method.has_base:
            inputs = others
        elif base and method.name:
            inputs = [next((pair for pair in inputs if pair[0] == base), (base, {})), *others]
        if not inputs or len(inputs) != {"slerp": 2, "": 1}.get(method.name, len(inputs)):
            raise ValueError(f"{self.config['merge_method']} cannot take {len(inputs)} models")
        structure = base if method.name != "slerp" else None
        keys: dict[str, Any] = {"from": [self._input(model, structure if method.name else None) for model, _ in inputs]}
        if method.name:
            keys |= {"base": self._input(structure)} if structure else {}
            keys |= {"method": method.name, **self._numbers([own for _, own in inputs])}
        if method.normalizes is not None:
            keys["normalize"] = bool(self.shared.get("normalize", method.normalizes))
        if dtype := str(self.config.get("out_dtype") or self.config.get("dtype") or "").removeprefix("torch."):
            keys["dtype"] = _DTYPES.get(dtype, dtype)
        if not method.name:
            self.exports["merged"] = keys | {"format": "safetensors", "output": "build/merged"}
        sections = {
            "sources": {name: path for path, name in self.sources.items()},
            "exports": self.exports,
            "averages": {"merged": keys} if method.name else {},
        }
        return {name: json.loads(json.dumps(section)) for name, section in sections.items() if section}  # no aliases

    def _numbers(self, models: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Each parameter has its own filters, and a name may hold several, but one entry of `tensors` sets them all."""
        settings = (own.get(key) for own in (*models, self.shared) for key in self.method.parameters)
        filters = list(dict.fromkeys(word for setting in settings for word, _ in _cases(setting) if word))
        if len(filters) > limits.FILTERS:
            raise limits.Exceeded(limits.FILTERS, "filters")

        def numbers(words: Sequence[str]) -> dict[str, Any]:
            return {
                _OUR_KEYS[key]: [_value(key, [own, self.shared], words, default) for own in models]
                if key in _OF_EACH_MODEL
                else _value(key, [self.shared], words, default)
                for key, default in self.method.parameters.items()
            }

        plain = numbers(())
        rules: list[tuple[Sequence[str], dict[str, Any]]] = []
        for words in (some for size in range(len(filters)) for some in [*combinations(filters, size + 1)][::-1]):
            if numbers(words) != next((own for needed, own in rules if {*needed} <= {*words}), plain):
                rules.insert(0, (words, numbers(words)))
        tensors = {_pattern(words): {k: v for k, v in own.items() if v != plain[k]} for words, own in rules}
        return plain | ({"tensors": tensors} if tensors else {})


def _pattern(words: Sequence[str]) -> str:
    return "".join(f"(?=.*{re.escape(word)})" for word in words) if words[1:] else re.escape(words[0])


def _cases(setting: Any) -> list[tuple[str, Any]]:
    """A parameter as pairs of a filter, which is empty for any tensor, and a value."""
    if isinstance(setting, list) and any(isinstance(case, dict) for case in setting):
        return [("" if case.get("filter") in (None, "*") else str(case["filter"]), case["value"]) for case in setting]
    return [] if setting is None else [("", setting)]


def _value(key: str, levels: Sequence[Mapping[str, Any]], words: Sequence[str], default: float | None) -> Any:
    """A parameter for the tensors whose names hold these filters, from the first level that has it."""
    fitting = (value for own in levels for word, value in _cases(own.get(key)) if not word or word in words)
    if (value := next(fitting, default)) is None:
        raise ValueError(f"'{key}' is not set for every model and tensor")
    numbers = [float(number) for number in (value if isinstance(value, list) else [value])]
    if not all(math.isfinite(number) and (key != "density" or 0 < number <= 1) for number in numbers):
        raise ValueError(f"'{key}' is out of range")
    return {"layers": numbers} if len(set(numbers)) > 1 else numbers[0]
