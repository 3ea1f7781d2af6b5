"""Compares a converted model's predictions with those of the model that it came from."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .protocol import Failure, Fields, Missing

Outputs = Mapping[str, Any]  # arrays by name, from one call

_BATCH = 2
_SIZES = (8, 32, 64, 224)  # tried in turn for the other dimensions that a signature leaves open
_TRIALS = 3


class Unchecked(Exception):
    """Why the two models cannot be compared."""


def checked(original: str, check: Callable[[], float], notices: Sequence[str] = ()) -> Fields:
    """A script's answer: the largest difference, or why none was measured."""
    try:
        return {"notices": notices, "details": {"prediction_error": float(f"{check():.2g}")}}
    except Missing as runtime:
        return {"notices": notices, "no_runtime": runtime.described()}
    except Unchecked as reason:
        return {"notices": [*notices, f"the converted model was not checked against {original}: {reason}"]}


def distance(wanted: Any, got: Any) -> float:
    """The largest difference as a share of the largest value; infinite where only one side is not a finite number."""
    import numpy as np

    wanted, got = np.asarray(wanted, np.float64), np.asarray(got, np.float64)
    finite = np.isfinite(wanted)
    if wanted.shape != got.shape or not np.isfinite(got[finite]).all():
        return np.inf
    if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True):
        return np.inf
    return float(np.abs(wanted[finite] - got[finite]).max(initial=0) / np.abs(wanted[finite]).max(initial=1e-4))


def require_repeatable(first: Outputs, second: Outputs) -> None:
    if not all(distance(first[name], second[name]) < 1e-5 for name in first):
        raise Unchecked("its predictions differ from one call to the next")


def largest_difference(
    expected: Sequence[Outputs], found: Sequence[Outputs], tolerance: float, *, sides: tuple[str, str], quantised: bool
) -> float:
    """Over all trials and outputs. `sides` names the original, and the runtime of the converted model."""
    import numpy as np

    (original, runtime), distances = sides, []
    for name, first in expected[0].items():
        if quantised and first.dtype.kind in "biu":
            continue  # quantisation may fairly tip a choice, such as an argmax
        pairs = [(wanted[name], got[name]) for wanted, got in zip(expected, found, strict=True)]
        for wanted, got in pairs:
            if wanted.shape != got.shape:
                raise Failure(f"'{name}' is {list(got.shape)} in {runtime}, but {list(wanted.shape)} in {original}")
        apart = distance(*(np.concatenate([array.ravel() for array in side]) for side in zip(*pairs, strict=True)))
        if apart > tolerance:
            fact = f"is off by {apart:.2%}" if apart < np.inf else "has NaNs or infinities of its own"
            finer = quantised and apart < np.inf
            remedy = "choose a finer 'quantize', or none" if finer else "replace the layer at fault"
            raise Failure(f"the converted model does not match {original}: in {runtime} '{name}' {fact}; {remedy}")
        distances.append(apart)
    if not distances:
        raise Unchecked("it runs, but its outputs are all integers, which quantisation may change")
    return max(distances)


def serving_signature(model: Any) -> str:
    names: list[str] = sorted(model.signatures)
    if "serving_default" in names:
        return "serving_default"
    if len(names) != 1:
        found = f"the signatures {', '.join(names)}" if names else "no signature"
        raise Failure(f"the SavedModel has {found}; save it with one named 'serving_default'")
    return names[0]


def run_signature(function: Any) -> tuple[list[list[Any]], list[Outputs]]:
    """Seeded inputs that a SavedModel's signature accepts, and its outputs, each in the order of the graph's own."""
    import numpy as np
    import tensorflow as tf

    signature = function.structured_input_signature
    specs = tf.nest.flatten(signature, expand_composites=True)
    for tensor in (*specs, *function.outputs):
        if not (tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool):
            raise Unchecked(f"it takes or gives {tensor.dtype.name} tensors")
    random = np.random.default_rng(0)

    def sample(spec: Any, size: int) -> Any:
        sides = spec.shape.as_list() if spec.shape.rank is not None else [None]
        shape = [side if side is not None else size if axis else _BATCH for axis, side in enumerate(sides)]
        numbers = random.random(shape) if spec.dtype.is_floating else random.integers(0, 2, shape)
        return numbers.astype(spec.dtype.as_numpy_dtype)

    def call(inputs: list[Any]) -> Outputs:
        args, keywords = tf.nest.pack_sequence_as(signature, list(map(tf.constant, inputs)), expand_composites=True)
        return {
            f"{name}.{index}" if index else name: np.asarray(part)
            for name, output in sorted(function(*args, **keywords).items())
            for index, part in enumerate(tf.nest.flatten(output, expand_composites=True))
        }

    for size in _SIZES:
        trials = [[sample(spec, size) for spec in specs] for _ in range(_TRIALS)]
        try:
            expected = [call(inputs) for inputs in trials]
        except tf.errors.OpError:
            traceback.print_exc()
            continue
        require_repeatable(expected[0], call(trials[0]))
        return trials, expected
    raise Unchecked("the SavedModel refuses random inputs")
