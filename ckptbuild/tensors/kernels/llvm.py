"""Traces a kernel into one vectorised loop, with llvmlite: Numba's code generator, which starts far sooner than Numba.

No fast-math flag is set, so LLVM may neither fuse nor reorder the arithmetic.
"""

import ctypes
import threading
from functools import cache
from typing import Any

from llvmlite import binding, ir

from ckptbuild.errors import Error
from ckptbuild.tensors.dtypes import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, DType
from ckptbuild.tensors.kernels.value import Blocks, Numbers, Value, Variant

_LANES = 16
_I64, _DOUBLE = ir.IntType(64), ir.DoubleType()
_FLOATS = {FLOAT64: _DOUBLE, FLOAT32: ir.FloatType(), FLOAT16: ir.HalfType()}  # bfloat16 is held as its bits
_ON_FLOATS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}

compiling = threading.Lock()


def run(variant: Variant, blocks: Blocks, scalars: Numbers, outs: Blocks, _: object) -> Numbers:
    with compiling:
        function = _compile(variant, len(scalars), len(outs))
    reductions: ctypes.Array[ctypes.c_double] = function.reductions()
    addresses = map(ctypes.addressof, map(ctypes.c_char.from_buffer, (*blocks, *outs)))
    function(len(blocks[0]) // variant[1][0].size, reductions, *addresses, *scalars)
    return reductions[:]


@cache
def _compile(variant: Variant, scalars: int, outs: int) -> Any:
    pointers = 1 + len(variant[1]) + outs
    signature = ir.FunctionType(ir.VoidType(), [_I64, *[ir.PointerType()] * pointers, *[_DOUBLE] * scalars])
    build = ir.IRBuilder(ir.Function(ir.Module(), signature, "kernel").append_basic_block())
    count = build.function.args[0]
    bulk = build.and_(count, _I64(-_LANES))
    Loop(build, _LANES).emit(variant, outs, _I64(0), bulk)
    reductions = Loop(build, 1).emit(variant, outs, bulk, count)
    build.ret_void()
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * pointers, *[ctypes.c_double] * scalars)
    function = machine_code(build.module, prototype)
    function.reductions = ctypes.c_double * reductions
    return function


def machine_code(module: Any, prototype: Any) -> Any:
    """The module's function `kernel`, compiled for this processor. Hold `compiling` to call this."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features, text = binding.get_host_cpu_features(), str(module)
    if "x half>" in text and not features.get("f16c", True):
        raise Error("float16 needs a processor with F16C instructions", "in a virtual machine, expose the host's")
    target = binding.Target.from_default_triple()
    machine = target.create_target_machine(cpu=binding.get_host_cpu_name(), features=features.flatten(), jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(text), machine)
    engine.finalize_object()
    function: Any = prototype(engine.get_function_address("kernel"))
    function.engine = engine  # which owns the machine code
    return function


class Loop:
    """Emits a kernel over a range of elements, `lanes` at a time."""

    def __init__(self, build: Any, lanes: int) -> None:
        self.build, self.lanes = build, lanes

    def vector(self, dtype: DType) -> Any:
        return ir.VectorType(_FLOATS.get(dtype) or ir.IntType(8 * dtype.size), self.lanes)

    def compute(self, operation: str, dtype: DType, result: DType, first: Any, *others: Any) -> Any:
        build, operands = self.build, [first, *(x if isinstance(x, ir.Value) else first.type(x) for x in others)]
        if operation == "convert":
            return self.convert(first, dtype, result)
        if operation == "view":
            return build.bitcast(first, self.vector(result))
        if operation == "eq":
            return (build.fcmp_ordered if dtype.floating else build.icmp_signed)("==", *operands)
        return getattr(build, _ON_FLOATS[operation] if dtype.floating else operation)(*operands)

    def convert(self, value: Any, dtype: DType, result: DType) -> Any:
        build, word, single = self.build, self.vector(DTYPES["int32"]), self.vector(FLOAT32)
        if dtype == BFLOAT16:
            value = build.bitcast(build.shl(build.zext(value, word), word(16)), single)
        else:
            value = (build.fptrunc if dtype == FLOAT64 else build.fpext)(value, single)
        if result != BFLOAT16:
            return (build.fpext if result == FLOAT64 else build.fptrunc)(value, self.vector(result))
        bits = build.bitcast(value, word)
        odd = build.and_(build.lshr(bits, word(16)), word(1))
        rounded = build.lshr(build.add(bits, build.add(odd, word(0x7FFF))), word(16))
        # Rounding a NaN's bits could carry into its sign.
        rounded = build.select(build.fcmp_unordered("uno", value, value), word(0x7FC0), rounded)
        return build.trunc(rounded, self.vector(result))

    def emit(self, variant: Variant, outs: int, start: Any, stop: Any) -> int:
        """Returns the number of reductions."""
        (kernel, dtypes, constants), build, mask = variant, self.build, ir.IntType(self.lanes)
        _, reductions, *arguments = build.function.args
        empty, zeros = self.vector(FLOAT64)(None), self.vector(DTYPES["int32"])(0)
        numbers = [build.insert_element(empty, number, _I64(0)) for number in arguments[len(dtypes) + outs :]]
        scalars = [Value(self.compute, build.shuffle_vector(number, empty, zeros), FLOAT64) for number in numbers]
        before, body, after = build.block, build.append_basic_block(), build.append_basic_block()
        build.cbranch(build.icmp_signed("<", start, stop), body, after)

        build.position_at_end(body)
        index, elements = build.phi(_I64), []
        for pointer, dtype in zip(arguments, dtypes, strict=False):
            place = build.gep(pointer, [index], source_etype=self.vector(dtype).element)
            elements.append(Value(self.compute, build.load(place, align=1, typ=self.vector(dtype)), dtype))
        results = [value.data for value in kernel(elements, scalars, *constants)]
        for pointer, result in zip(arguments[len(dtypes) :], results[:outs], strict=False):
            build.store(result, build.gep(pointer, [index], source_etype=result.type.element), align=1)
        for number, condition in enumerate(results[outs:]):
            with build.if_then(build.icmp_unsigned("!=", build.bitcast(condition, mask), mask(0)), likely=False):
                build.store(_DOUBLE(1), build.gep(reductions, [_I64(number)], source_etype=_DOUBLE))
        index.add_incoming(start, before)
        index.add_incoming(following := build.add(index, _I64(self.lanes)), build.block)
        build.cbranch(build.icmp_signed("<", following, stop), body, after)
        build.position_at_end(after)
        return len(results) - outs
