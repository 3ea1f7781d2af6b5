"""Methods whose numbers may differ from tensor to tensor, and from layer to layer."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

from ckptbuild.errors import Error, TooFew
from ckptbuild.methods.base import Method
from ckptbuild.options import BadOption, option


def number(**bounds: float) -> dict[str, Any]:
    """The schema of a number that may be given by layer."""
    values = {"type": "array", "minItems": 1, "items": {"type": "number", **bounds}}
    about = "Values at even distances from the first layer to the last. Other tensors take the first."
    keys = {"properties": {"layers": {"description": about, **values}}, "minProperties": 1}
    return {"type": ["number", "object"], **bounds, **keys, "additionalProperties": False}


_DENSITY = number(exclusiveMinimum=0, maximum=1)
# The keys that may vary, with their schemas.
NUMBERS: dict[str, dict[str, Any]] = {
    "weights": {"type": "array", "minItems": 1, "items": number()},
    "density": _DENSITY | {"type": ["number", "array", "object"], "minItems": 1, "items": _DENSITY},
    "scale": number(),
    "t": number(),
}


class Varying(Method):
    """Only what `at` returns is sure to hold plain numbers."""

    tensors: Mapping[str, Mapping[str, Any]] = option(
        "Other numbers for the tensors that a regex matches, as in {embed: {weights: [1, 0]}}. The first match counts.",
        {},
        propertyNames={"format": "regex"},
        additionalProperties={"type": "object", "properties": NUMBERS, "additionalProperties": False},
    )

    @property
    def patterns(self) -> Sequence[str]:
        return list(self.tensors)

    @cached_property
    def by_layer(self) -> bool:
        return any(_by_layer(keys.get(key)) for keys in (self.given, *self.tensors.values()) for key in NUMBERS)

    def at(self, names: Sequence[str], depth: float) -> Self:
        matching = (keys for pattern, keys in self.tensors.items() if any(re.search(pattern, name) for name in names))
        return self._with(next(matching, {}), depth)

    def _with(self, keys: Mapping[str, Any], depth: float) -> Self:
        if not (self.tensors or self.by_layer):
            return self
        given = {**self.given, **keys}
        return self.replaced(tensors={}, **{key: _at(given[key], depth) for key in NUMBERS if key in given})

    def cases(self) -> Iterator[Self]:
        depths = (0.0, 1.0) if self.by_layer else (0.0,)
        return (self._with(keys, depth) for keys in ({}, *self.tensors.values()) for depth in depths)

    def check(self) -> None:
        for pattern, keys in self.tensors.items():
            for key in sorted(keys.keys() - self.fields.keys()):
                raise BadOption("tensors", f"'{pattern}' sets '{key}', which this method does not have")
        for case in self.cases():
            case.check_numbers()

    def check_numbers(self) -> None:
        for key in NUMBERS:
            value = self.given.get(key, 0)
            if not all(abs(one) < 1e300 for one in (value if isinstance(value, list) else [value])):
                raise BadOption(key, "a weight is too large" if key == "weights" else "it is too large")

    def shares(self, count: int) -> list[float]:
        """Those of the tensors that no pattern matches, averaged over the depth of the model."""
        for case in self.cases():
            case.weights(count)
        depths = [(step + 0.5) / 60 for step in range(60)] if self.by_layer else [0.0]
        cases = (self._with({}, depth) for depth in depths)
        rows = [case.plain_shares(count) for case in cases if case.divisor(case.weights(count))] or [[0.0] * count]
        return [math.fsum(column) / len(rows) for column in zip(*rows, strict=True)]

    def plain_shares(self, count: int) -> list[float]:
        return super().shares(count)


class Weighing(Varying):
    """A method with a weight for each input."""

    normalizes_by_default: ClassVar[bool] = True

    weights_: Sequence[float] = option(
        "One weight for each input, oldest first. In a merge with a base, each is 1 unless given.",
        (),
        **NUMBERS["weights"],
    )
    normalize: bool | None = option("Whether to divide by the sum of the weights. Default: true for weighted and ties.")

    @property
    def normalizes(self) -> bool:
        return self.normalizes_by_default if self.normalize is None else self.normalize

    def check_numbers(self) -> None:
        super().check_numbers()
        weights = self.weights_
        if weights and self.normalizes and abs(math.fsum(weights)) <= 1e-6 * math.fsum(map(abs, weights)):
            raise BadOption("weights", "they sum to about zero", "to use them as they are, set 'normalize: false'")

    def weights(self, count: int) -> list[float]:
        return one_each(self.weights_ or [1.0] * count, "weights", count)

    def divisor(self, weights: Sequence[float]) -> float:
        return math.fsum(weights) if self.normalizes else 1.0


def one_each(numbers: Sequence[float], called: str, count: int) -> list[float]:
    if len(numbers) != count:
        problem = TooFew if count < len(numbers) else Error
        raise problem(f"there are {len(numbers)} {called} for {count} checkpoints", "give one for each")
    return list(map(float, numbers))


def _by_layer(value: Any) -> bool:
    return any(map(_by_layer, value)) if isinstance(value, list) else isinstance(value, Mapping)


def _at(value: Any, depth: float) -> Any:
    if isinstance(value, list):
        return [_at(inner, depth) for inner in value]
    if not isinstance(value, Mapping):
        return value
    points = value["layers"]
    part, place = math.modf(depth * (len(points) - 1))
    before, after = points[int(place)], points[int(place) + (part > 0)]
    return before + part * (after - before)
