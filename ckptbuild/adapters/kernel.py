"""The machine code of a fold: `weight + scale * left @ right`, a tile of the output at a time, held in registers.

Each element is summed in float64, in the order of the rank. The product of two float32 values is exact there, so a
fused multiply-add gives the bits of a multiply and an add, and the size of a tile changes none.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import binding, ir

from ckptbuild.tensors.dtypes import DTYPES, EXPONENT, FLOAT64, DType
from ckptbuild.tensors.kernels import llvm
from ckptbuild.tensors.kernels.value import Value

_I64, _DOUBLE, _POINTER = ir.IntType(64), ir.DoubleType(), ir.PointerType()
_C_TYPES: dict[Any, Any] = {_I64: ctypes.c_int64, _DOUBLE: ctypes.c_double, _POINTER: ctypes.c_void_p}


def address(data: memoryview | bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(data))


def gather(dtype: DType) -> Any:
    """`f(source, rows, columns, row step, column step, out, out's row step)` copies a strided matrix as float64."""
    with llvm.compiling:
        return _gather(dtype)


def update(dtype: DType, result: DType, columns: int, *, exact: bool) -> Any:
    """`f(weight, out, rows, columns, left, rank, right, right's row step, scale)` is true if a result is not finite.

    `left` and `right` are float64, and `exact` says whether their products are.
    """
    with llvm.compiling:
        rows, lanes = _tile()
        return _update(dtype, result, rows, lanes if columns >= lanes else 1, exact)


@cache
def _tile() -> tuple[int, int]:
    """The rows and columns whose sums fit the vector registers."""
    return (4, 32) if binding.get_host_cpu_features().get("avx512f") else (4, 8)


def _begin(*arguments: Any) -> Any:
    function = ir.Function(ir.Module(), ir.FunctionType(_I64, arguments), "kernel")
    return ir.IRBuilder(function.append_basic_block())


def _finish(build: Any, result: Any) -> Any:
    build.ret(result)
    arguments = (_C_TYPES[argument.type] for argument in build.function.args)
    return llvm.machine_code(build.module, ctypes.CFUNCTYPE(ctypes.c_int64, *arguments))


@contextmanager
def _loop(build: Any, stop: Any, step: int = 1) -> Iterator[Any]:
    """Emits a loop from zero, which runs at least once."""
    before, body = build.block, build.append_basic_block()
    build.branch(body)
    build.position_at_end(body)
    index = build.phi(_I64)
    index.add_incoming(_I64(0), before)
    yield index
    index.add_incoming(following := build.add(index, _I64(step)), build.block)
    build.cbranch(build.icmp_signed("<", following, stop), body, after := build.append_basic_block())
    build.position_at_end(after)


def _load(loop: llvm.Loop, pointer: Any, index: Any, dtype: DType) -> Value:
    place = loop.build.gep(pointer, [index], source_etype=loop.vector(dtype).element)
    return Value(loop.compute, loop.build.load(place, align=1, typ=loop.vector(dtype)), dtype)


def _store(build: Any, value: Value, pointer: Any, index: Any) -> None:
    build.store(value.data, build.gep(pointer, [index], source_etype=value.data.type.element), align=1)


@cache
def _gather(dtype: DType) -> Any:
    build = _begin(_POINTER, _I64, _I64, _I64, _I64, _POINTER, _I64)
    source, rows, columns, row_step, column_step, out, out_step = build.function.args
    with _loop(build, rows) as row, _loop(build, columns) as column:
        index = build.add(build.mul(row, row_step), build.mul(column, column_step))
        value = _load(llvm.Loop(build, 1), source, index, dtype).to(FLOAT64)
        _store(build, value, out, build.add(build.mul(row, out_step), column))
    return _finish(build, _I64(0))


@cache
def _update(dtype: DType, result: DType, height: int, lanes: int, exact: bool) -> Any:
    build = _begin(_POINTER, _POINTER, _I64, _I64, _POINTER, _I64, _POINTER, _I64, _DOUBLE)
    weight, out, rows, columns, left, rank, right, right_step, scale = build.function.args
    loop, mask = llvm.Loop(build, lanes), ir.IntType(lanes)
    doubles, special = loop.vector(FLOAT64), build.alloca(_I64)
    build.store(_I64(0), special)
    fused = ir.Function(build.module, ir.FunctionType(doubles, [doubles] * 3), f"llvm.fmuladd.v{lanes}f64")

    def spread(number: Any) -> Any:
        first = build.insert_element(doubles(None), number, _I64(0))
        return build.shuffle_vector(first, doubles(None), loop.vector(DTYPES["int32"])(None))

    def clamped(index: Any, size: Any, width: int) -> Any:
        """A tile that would overhang goes over some elements again."""
        last = build.sub(size, _I64(width))
        return build.select(build.icmp_signed("<", index, last), index, last)

    with _loop(build, rows, height) as top:
        own = [clamped(build.add(top, _I64(offset)), rows, 1) for offset in range(height)]
        lefts = [build.gep(left, [build.mul(row, rank)], source_etype=_DOUBLE) for row in own]
        with _loop(build, columns, lanes) as following:
            column, before, totals = clamped(following, columns, lanes), build.block, []
            with _loop(build, rank) as k:
                sums = [build.phi(doubles) for _ in own]
                across = _load(loop, right, build.add(build.mul(k, right_step), column), FLOAT64).data
                for so_far, pointer in zip(sums, lefts, strict=True):
                    down = spread(build.load(build.gep(pointer, [k], source_etype=_DOUBLE), typ=_DOUBLE))
                    terms = [down, across, so_far]
                    totals.append(build.call(fused, terms) if exact else build.fadd(build.fmul(down, across), so_far))
                    so_far.add_incoming(doubles(None), before)
                    so_far.add_incoming(totals[-1], build.block)
            found = mask(0)
            for row, total in zip(own, totals, strict=True):
                index = build.add(build.mul(row, columns), column)
                change = Value(loop.compute, build.fmul(total, spread(scale)), FLOAT64)
                value = (_load(loop, weight, index, dtype).to(FLOAT64) + change).to(result)
                _store(build, value, out, index)
                flags = (value.bits() & EXPONENT[result]).equals(EXPONENT[result])
                found = build.or_(found, build.bitcast(flags.data, mask))
            with build.if_then(build.icmp_unsigned("!=", found, mask(0)), likely=False):
                build.store(_I64(1), special)
    return _finish(build, build.load(special, typ=_I64))
