"""The one CPU kernel: `out = round((w[0]*x[0] + w[1]*x[1] + ...) / divisor)` in float64, in one pass over memory.

It is assembled for the dtypes at hand with llvmlite, Numba's code generator, which starts far sooner than Numba.
No fast-math flag is set, so LLVM may neither fuse nor reorder the arithmetic.
"""

import ctypes
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import binding, ir

from ckptbuild.errors import Error
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.dtypes import BFLOAT16, EXPONENT, FLOAT16, FLOAT32, FLOAT64, DType

_LANES = 16
_I1, _I16, _I32, _I64 = (ir.IntType(width) for width in (1, 16, 32, 64))
_FLOAT, _DOUBLE, _POINTER = ir.FloatType(), ir.DoubleType(), ir.PointerType()
_STORED = {FLOAT64: _DOUBLE, FLOAT32: _FLOAT, FLOAT16: ir.HalfType(), BFLOAT16: _I16}

_compiling = threading.Lock()
_kernels: dict[tuple[tuple[DType, ...], DType, bool], Any] = {}


def fold(
    blocks: Sequence[memoryview],
    dtypes: tuple[DType, ...],
    weights: Sequence[float],
    divisor: float,
    out: memoryview,
    dtype: DType,
    scratch: Scratch,
) -> bool:
    """A `sums.Fold`."""
    kernel = _kernels.get(variant := (dtypes, dtype, min(weights) < 0))
    if kernel is None:
        with _compiling:
            kernel = _kernels[variant] = _compile(*variant)
    address, pin = ctypes.addressof, ctypes.c_char.from_buffer
    addresses = [address(pin(block)) for block in blocks]
    return not kernel(len(out) // dtype.size, address(pin(out)), divisor, *addresses, *weights)


@cache
def _compile(dtypes: tuple[DType, ...], dtype: DType, subtracts: bool) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features()
    if FLOAT16 in (*dtypes, dtype) and not features.get("f16c", True):
        raise Error("float16 needs a processor with F16C instructions; in a virtual machine, expose the host's")
    target = binding.Target.from_default_triple()
    machine = target.create_target_machine(cpu=binding.get_host_cpu_name(), features=features.flatten(), jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(_module(dtypes, dtype, subtracts))), machine)
    engine.finalize_object()
    terms = len(dtypes)
    pointer, double = ctypes.c_void_p, ctypes.c_double
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, pointer, double, *[pointer] * terms, *[double] * terms)
    kernel: Any = signature(engine.get_function_address("fold"))
    kernel.engine = engine  # which owns the machine code
    return kernel


def _module(dtypes: tuple[DType, ...], dtype: DType, subtracts: bool) -> Any:
    module = ir.Module()
    arguments = [_I64, _POINTER, _DOUBLE, *[_POINTER] * len(dtypes), *[_DOUBLE] * len(dtypes)]
    function = ir.Function(module, ir.FunctionType(_I32, arguments), "fold")
    builder = ir.IRBuilder(function.append_basic_block())
    count = function.args[0]
    bulk = builder.and_(count, _I64(-_LANES))
    ranges = (_LANES, _I64(0), bulk), (1, bulk, count)
    special = [_Loop(builder, lanes).emit(dtypes, dtype, subtracts, start, stop) for lanes, start, stop in ranges]
    builder.ret(builder.zext(builder.or_(*special), _I32))
    return module


class _Loop:
    """Emits the formula over a range of elements, `lanes` at a time."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder = builder
        self.lanes = lanes

    def vector(self, element: Any) -> Any:
        return ir.VectorType(element, self.lanes)

    def constant(self, element: Any, value: int) -> Any:
        return self.vector(element)([value] * self.lanes)

    def repeat(self, number: Any) -> Any:
        empty = self.vector(_DOUBLE)(None)
        return self.builder.shuffle_vector(
            self.builder.insert_element(empty, number, _I32(0)), empty, self.constant(_I32, 0)
        )

    def widen(self, value: Any, dtype: DType) -> Any:
        build = self.builder
        if dtype == BFLOAT16:
            value = build.shl(build.zext(value, self.vector(_I32)), self.constant(_I32, 16))
            value = build.bitcast(value, self.vector(_FLOAT))
        elif dtype == FLOAT16:
            value = build.fpext(value, self.vector(_FLOAT))
        return value if dtype == FLOAT64 else build.fpext(value, self.vector(_DOUBLE))

    def narrow(self, value: Any, dtype: DType) -> Any:
        build = self.builder
        if dtype == FLOAT64:
            return value
        single = build.fptrunc(value, self.vector(_FLOAT))
        if dtype != BFLOAT16:
            return single if dtype == FLOAT32 else build.fptrunc(single, self.vector(_STORED[dtype]))
        bits = build.bitcast(single, self.vector(_I32))
        odd = build.and_(build.lshr(bits, self.constant(_I32, 16)), self.constant(_I32, 1))
        rounded = build.lshr(build.add(bits, build.add(odd, self.constant(_I32, 0x7FFF))), self.constant(_I32, 16))
        # Rounding a NaN's bits could carry into its sign.
        rounded = build.select(build.fcmp_unordered("uno", single, single), self.constant(_I32, 0x7FC0), rounded)
        return build.trunc(rounded, self.vector(_I16))

    def emit(self, dtypes: tuple[DType, ...], dtype: DType, subtracts: bool, start: Any, stop: Any) -> Any:
        """The loop; its value is whether any element was special."""
        build = self.builder
        _, out, divisor, *terms = build.function.args
        divisor, *weights = (self.repeat(number) for number in (divisor, *terms[len(dtypes) :]))
        before = build.block
        test, body, after = (build.append_basic_block() for _ in range(3))
        build.branch(test)

        build.position_at_end(test)
        index, flags = build.phi(_I64), build.phi(self.vector(_I1))
        build.cbranch(build.icmp_signed("<", index, stop), body, after)

        build.position_at_end(body)
        total = None
        for pointer, kind, weight in zip(terms, dtypes, weights, strict=False):
            place = build.gep(pointer, [index], source_etype=_STORED[kind])
            value = self.widen(build.load(place, align=1, typ=self.vector(_STORED[kind])), kind)
            term = build.fmul(weight, value)
            total = term if total is None else build.fadd(total, term)
        result = self.narrow(build.fdiv(total, divisor), dtype)
        build.store(result, build.gep(out, [index], source_etype=_STORED[dtype]), align=1)
        integer = ir.IntType(8 * dtype.size)
        exponent = self.constant(integer, EXPONENT[dtype])
        special = build.icmp_unsigned("==", build.and_(build.bitcast(result, self.vector(integer)), exponent), exponent)
        if subtracts:
            minus_zero = self.constant(_I64, -(1 << 63))
            special = build.or_(special, build.icmp_unsigned("==", build.bitcast(value, self.vector(_I64)), minus_zero))
        for variable, first, following in (
            (index, start, build.add(index, _I64(self.lanes))),
            (flags, self.constant(_I1, 0), build.or_(flags, special)),
        ):
            variable.add_incoming(first, before)
            variable.add_incoming(following, body)
        build.branch(test)

        build.position_at_end(after)
        mask = ir.IntType(self.lanes)
        return build.icmp_unsigned("!=", build.bitcast(flags, mask), mask(0))
