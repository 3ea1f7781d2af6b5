"""Adds checkpoints to a running sum. The new sum and its output are both staged, so a failure changes neither."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ckptbuild.engine.target import Result
from ckptbuild.errors import Error
from ckptbuild.formats import running_sum
from ckptbuild.methods.base import Cumulative
from ckptbuild.rules.actions.averaging import Averaging
from ckptbuild.storage import trees
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors import average, layout, pipeline
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.crc import CRC32
from ckptbuild.tensors.dtypes import DTYPES, FLOAT64, UINT8
from ckptbuild.tensors.layout import FileLayout, Layout, Part
from ckptbuild.tensors.sources import Hashed, Stored, checksummed
from ckptbuild.tensors.sums import Sum, Sums
from ckptbuild.tensors.tensor import Tensor


def extend(
    work: Averaging,
    state: Entry | None,
    fresh: Sequence[Checkpoint],
    newest: Checkpoint,
    given: Sequence[float],
    describe: Callable[[], dict[str, Any]],
    staged: str,
) -> Result:
    """Write the average of the stored sum and the fresh checkpoints at `staged`.

    `given` weighs all that were ever summed, and `describe` gives the start of the new index.
    """
    *inputs, newest = work.keyed([*fresh, newest])
    work.check(inputs or [newest])
    sums, fixed = _added(work, state, inputs, given[len(given) - len(inputs) :])
    offsets, end = {}, len(running_sum.HEADING)
    for tensor in dict.fromkeys(sums.values()):  # tied weights share one sum
        offsets[tensor], end = end, end + tensor.nbytes
    tallies = {tensor: checksummed(tensor, CRC32) for tensor in offsets}
    layout.write([FileLayout("", [running_sum.HEADING, *tallies.values()])], path := f"{staged}.state")
    rows = [(name, t.dtype.name, t.shape, offsets[t], tallies[t].checksum) for name, t in sums.items()]

    sums, divisor = running_sum.sums_of(Entry(path), rows), work.method.divisor(given)
    files = _average(work, sums, newest, divisor, state)
    details = layout.write(files, staged)
    index: dict[str, Any] = describe() | {"sums": rows, "fixed": fixed}
    with open(path, "ab") as file:
        index["template"] |= _template(files, staged, sums, file.write, end) | {"divisor": divisor}
        file.write(running_sum.trailer(index))
    return Result(details, state=path)


def _added(
    work: Averaging, state: Entry | None, inputs: Sequence[Checkpoint], given: Sequence[float]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The new sums, and the fingerprints of the quantised weights, which may not change."""
    index = running_sum.index_of(state) if state else {}
    old = running_sum.sums_of(state, index["sums"]) if state else {}
    if state:  # damage anywhere in the file casts doubt on the disk
        pipeline.read_through(running_sum.sums_of(state, index.get("template", {}).get("ranges", [])).values())
    if not inputs:
        return old, index["fixed"]
    terms = average.terms(inputs, work.policy)
    quantised = {name: terms.pop(name) for name in average.unsummed(inputs[-1], work.policy)}
    formula = replace(work.formula(inputs, given, 1.0), subtotal=True)
    pipeline.read_through(tensor for tensors in quantised.values() for tensor in tensors)
    fixed = {name: {tensor.fingerprint() for tensor in tensors} for name, tensors in quantised.items()}
    if state:
        _check_fit(state, old, terms, inputs[-1].label)
        terms = {name: [old[name], *tensors] for name, tensors in terms.items()}
        fixed = {name: seen | {index["fixed"].get(name)} for name, seen in fixed.items()}
        assert isinstance(work.method, Cumulative)
        fading = work.method.fading(len(inputs))
        formula = replace(formula, labels=[state.label, *formula.labels], weights=[fading, *formula.weights])
    if differing := [name for name, seen in fixed.items() if len(seen) > 1]:
        raise Error(inputs[-1].label, f"'{differing[0]}' is quantised and has changed", "list it under 'copy'")
    maker, wide = Sums(formula), {"float": FLOAT64, "complex": DTYPES["complex128"]}
    sums = {name: maker.of(name, tensors, wide[tensors[-1].dtype.kind]) for name, tensors in terms.items()}
    return sums, {name: min(seen) for name, seen in fixed.items()}


def _check_fit(state: Entry | None, sums: dict[str, Tensor], terms: dict[str, list[Tensor]], label: str) -> None:
    for name in (*sums, *terms):
        if name not in sums or name not in terms or sums[name].shape != terms[name][-1].shape:
            raise Error(label, f"'{name}' does not match the sum in {state}", "leave it out, or move that file away")


def _average(
    work: Averaging, sums: dict[str, Tensor], newest: Checkpoint, divisor: float, state: Entry | None
) -> Layout:
    fixed = set(average.unsummed(newest, work.policy))
    terms = {name: tensors for name, tensors in average.terms([newest], work.policy).items() if name not in fixed}
    _check_fit(state, sums, terms, newest.label)
    formula = replace(work.formula([newest], [1.0], divisor), subtotal=True)
    return work.finish(average.average(newest, {name: [t] for name, t in sums.items()}, formula, work.policy))


def _template(
    files: Layout, output: str, sums: dict[str, Tensor], append: Callable[[memoryview], object], offset: int
) -> dict[str, Any]:
    """Append all of the written output that is not a sum divided, and say how its files are put together."""
    names, scratch = {tensor: name for name, tensor in sums.items()}, Scratch()
    laid = {file.name: file.parts for file in files if isinstance(file, FileLayout)}
    template: dict[str, Any] = {"files": {}, "ranges": []}
    for name, _ in trees.walk(output):
        if os.path.isdir(path := trees.path_of(output, name)):
            continue
        file, done = Entry(path).open(), 0
        pieces = template["files"][name] = []
        for start, mean in (*_means(laid.get(name, ()), names), (file.size, None)):
            if start > done:
                rest = checksummed(Stored(UINT8, (start - done,), file, done), CRC32)
                for block in rest.blocks(scratch):
                    append(block)
                pieces.append([key := f"range {len(template['ranges'])}", ""])
                template["ranges"].append([key, UINT8.name, rest.shape, offset, rest.checksum])
                offset += rest.nbytes
            if mean:
                pieces.append([names[mean.inputs[0]], mean.dtype.name])
                done = start + mean.nbytes
    return template


def _means(parts: Sequence[Part], sums: dict[Tensor, str]) -> Iterator[tuple[int, Tensor]]:
    """The parts of a file that are a stored sum divided, with their offsets."""
    offset = 0
    for part in parts:
        inner = part.inputs[0] if isinstance(part, Hashed) and part.inputs else part  # a writer's checksum around it
        if isinstance(inner, Sum) and inner.inputs[0] in sums:
            yield offset, inner
        offset += layout.size_of(part)
