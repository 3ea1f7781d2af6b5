"""`ckptbuild diff`."""

import argparse
import math
from collections import Counter
from typing import Any

from ckptbuild.api.diff import Comparison, Difference, compare
from ckptbuild.cli.display import noticing
from ckptbuild.cli.reply import Reply, table
from ckptbuild.rules.base import listed
from ckptbuild.tensors.distance import Distance

_HEADER = ["name", "dtype", "shape", "l2", "relative", "largest", "differing"]
_WORDS = {"reshaped": "of another shape", "only_first": "only in A", "only_second": "only in B"}


def run(args: argparse.Namespace) -> Reply:
    with noticing(args) as notices:
        result = compare(args.first, args.second, listed(args.key))
    data = {"first": result.first, "second": result.second, "identical": all(map(_is_same, result.tensors))}
    tensors = [_as_json(tensor) for tensor in result.tensors]
    return Reply(data | _finite(result.total) | {"tensors": tensors, "notices": notices}, _text(result, args.verbose))


def _is_same(tensor: Difference) -> bool:
    return tensor.state == "equal" and tensor.first == tensor.second


def _figures(distance: Distance) -> dict[str, float]:
    relative = distance.l2 / distance.norm if distance.norm else math.inf if distance.l2 else 0.0
    return {"l2": distance.l2, "relative": relative, "largest": distance.largest}


def _finite(distance: Distance | None) -> dict[str, Any]:
    """JSON has no infinity."""
    figures = _figures(distance) if distance else dict.fromkeys(_HEADER[3:6], math.nan)
    return {name: figure if math.isfinite(figure) else None for name, figure in figures.items()}


def _as_json(tensor: Difference) -> dict[str, Any]:
    sides = {"first": tensor.first, "second": tensor.second}
    described = {side: info and {"dtype": info.dtype, "shape": info.shape} for side, info in sides.items()}
    figures = _finite(tensor.distance)
    return {"name": tensor.name, "state": tensor.state, **described, **figures, "differing": tensor.differing}


def _row(tensor: Difference) -> list[str]:
    sides = [info for info in (tensor.first, tensor.second) if info]
    dtypes, shapes = [info.dtype for info in sides], [str(list(info.shape)) for info in sides]
    figures = [f"{figure:.3g}" for figure in _figures(tensor.distance).values()] if tensor.distance else ["-"] * 3
    differing = _WORDS.get(tensor.state) or f"{tensor.differing:,}"
    return [tensor.name, *(" -> ".join(dict.fromkeys(texts)) for texts in (dtypes, shapes)), *figures, differing]


def _text(result: Comparison, verbose: bool) -> str:
    lines = [f"A  {result.first}", f"B  {result.second}", ""]
    if rows := [_row(tensor) for tensor in result.tensors if verbose or not _is_same(tensor)]:
        lines.append(table([_HEADER, *rows]))
    counts = Counter(_WORDS.get(tensor.state, tensor.state) for tensor in result.tensors)
    tally = ", ".join(f"{counts[word]} {word}" for word in ("different", "equal", *_WORDS.values()) if counts[word])
    figures = ", ".join(f"{name} {figure:.3g}" for name, figure in _figures(result.total).items())
    return "\n".join([*lines, f"weights: {tally or 'none'}" + (f"; {figures}" if result.total.differing else "")])
