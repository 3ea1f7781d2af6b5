"""`<output>.state`: the float64 sums of a running average, and the list of what is in them.

The file is a 64-byte heading, each sum's little-endian bytes, a JSON index, the index's digest as 32 characters, and
its length as 8 bytes. The index has the format version, the inputs, and each sum's name, shape and CRC-32.
"""

import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ckptbuild import formats
from ckptbuild.engine import lock
from ckptbuild.errors import BadFile, Error
from ckptbuild.rules import weights
from ckptbuild.rules.actions.averaging import Averaging
from ckptbuild.storage import digests, durable
from ckptbuild.storage.entries import Entry, verify
from ckptbuild.tensors import average, layout, pipeline
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.crc import CRC32
from ckptbuild.tensors.dtypes import DTYPES, FLOAT64
from ckptbuild.tensors.layout import Laid, Late
from ckptbuild.tensors.sources import Stored, checksummed
from ckptbuild.tensors.sums import Sums
from ckptbuild.tensors.tensor import Tensor, as_shape

VERSION = 1
_HEADING = b"ckptbuild running sum\n".ljust(64)
_TRAILER = 40


def _index(entry: Entry) -> dict[str, Any]:
    file = entry.open() if entry.is_file() else None
    if file is None or file.read(0, min(file.size, len(_HEADING))) != _HEADING:
        raise Error(f"{entry} is there already, and is no running sum of ckptbuild's; move it away")
    trailer = file.read(file.size - _TRAILER, _TRAILER)
    size = int.from_bytes(trailer[32:], "little")
    text = file.read(file.size - _TRAILER - size, size) if size < file.size - _TRAILER else b""
    if digests.of_bytes(text).encode() != trailer[:32]:
        raise BadFile(f"{entry}: damaged; restore it from a copy, or move it away and pass -B to start over")
    with formats.translating(entry):
        index: dict[str, Any] = json.loads(text)
        if index["version"] != VERSION:
            raise BadFile(f"{entry}: its format version is {index['version']}; upgrade ckptbuild")
        lock.check(index, ("terms", "sources", "inputs", "sums"))
        for row in index["inputs"]:
            lock.check(row, ("step",))
        index["fixed"] = dict(index["fixed"])
    return index


def summary(entry: Entry) -> dict[str, Any]:
    """The index, less its long lists of tensors."""
    return {key: value for key, value in _index(entry).items() if key not in ("sums", "fixed")}


def _stored(entry: Entry, index: dict[str, Any]) -> dict[str, Tensor]:
    file = entry.open()
    tied: dict[object, Tensor] = {}
    with formats.translating(entry):
        return {
            name: tied.setdefault(
                (offset, *shape),
                Stored(DTYPES[dtype], as_shape(shape), file, operator.index(offset), name, CRC32, checksum),
            )
            for name, dtype, shape, offset, checksum in index["sums"]
        }


def _check_fit(state: Entry, sums: dict[str, Tensor], terms: dict[str, list[Tensor]], label: str) -> None:
    for name in (*sums, *terms):
        if name not in sums or name not in terms or sums[name].shape != terms[name][-1].shape:
            raise Error(f"{label}: '{name}' does not match the sum in {state}; leave it out, or move that file away")


def extend(
    work: Averaging,
    state: Entry,
    held: int,
    fresh: Sequence[tuple[Entry, Checkpoint]],
    given: Sequence[float],
    describe: Callable[[], dict[str, Any]],
    staged: str,
) -> None:
    """Add checkpoints to the `held` that the state has, by way of the path `staged`.

    `given` weighs them all, and `describe` gives the new index.
    """
    inputs = work.keyed([checkpoint for _, checkpoint in fresh])
    terms = average.terms(inputs, work.policy)
    quantised = {name: terms.pop(name) for name in average.unsummed(inputs[-1], work.policy)}
    formula = replace(work.formula(inputs, given[held:], 1.0), subtotal=True)
    pipeline.read_through(tensor for tensors in quantised.values() for tensor in tensors)
    fixed = {name: {tensor.fingerprint() for tensor in tensors} for name, tensors in quantised.items()}
    if held:
        index = _index(state)
        old = _stored(state, index)
        _check_fit(state, old, terms, inputs[-1].label)
        terms = {name: [old[name], *tensors] for name, tensors in terms.items()}
        fixed = {name: seen | {index["fixed"].get(name)} for name, seen in fixed.items()}
        fading = work.options.get("decay", weights.DECAY) ** len(inputs) if work.options.get("method") == "ema" else 1.0
        formula = replace(formula, labels=[state.label, *formula.labels], weights=[fading, *formula.weights])
    if differing := [name for name, seen in fixed.items() if len(seen) > 1]:
        raise Error(f"{inputs[-1].label}: '{differing[0]}' is quantised and has changed; list it under 'copy'")

    maker = Sums(formula)
    wide = {"float": FLOAT64, "complex": DTYPES["complex128"]}
    sums = {name: maker.of(name, tensors, wide[tensors[-1].dtype.kind]) for name, tensors in terms.items()}
    offsets, end = {}, len(_HEADING)
    for tensor in dict.fromkeys(sums.values()):  # tied weights share one sum
        offsets[tensor], end = end, end + tensor.nbytes
    tallies = {tensor: checksummed(tensor, CRC32) for tensor in offsets}

    def trailer() -> bytes:
        rows = [(name, t.dtype.name, t.shape, offsets[t], tallies[t].checksum) for name, t in sums.items()]
        index = {
            "version": VERSION,
            **describe(),
            "sums": rows,
            "fixed": {name: min(seen) for name, seen in fixed.items()},
        }
        text = json.dumps(index).encode()
        return text + digests.of_bytes(text).encode() + len(text).to_bytes(8, "little")

    layout.write([Laid("", [_HEADING, *tallies.values(), Late(0, trailer)])], staged)
    verify([state, *(entry for entry, _ in fresh)])
    durable.commit(staged, state.path)


def write_average(work: Averaging, state: Entry, newest: Checkpoint, divisor: float, path: str) -> None:
    (newest,) = work.keyed([newest])
    sums, policy = _stored(state, _index(state)), work.policy
    fixed = set(average.unsummed(newest, policy))
    terms = {name: tensors for name, tensors in average.terms([newest], policy).items() if name not in fixed}
    _check_fit(state, sums, terms, newest.label)
    formula = replace(work.formula([newest], [1.0], divisor), subtotal=True)
    result = average.average(newest, {name: [tensor] for name, tensor in sums.items()}, formula, policy)
    layout.write(work.finish(result), path)
