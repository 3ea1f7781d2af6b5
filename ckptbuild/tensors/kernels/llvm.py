"""Traces a kernel into one vectorised loop, with llvmlite: Numba's code generator, which starts far sooner than Numba.

No fast-math flag is set, so LLVM may neither fuse nor reorder the arithmetic.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import add
from typing import Any

from llvmlite import binding, ir

from ckptbuild.errors import Error
from ckptbuild.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from ckptbuild.tensors.kernels.value import INT32, LANES, ROWS, Blocks, Counted, Numbers, Summed, Value, Variant

_I64, _DOUBLE = ir.IntType(64), ir.DoubleType()
_FLOATS = {FLOAT64: _DOUBLE, FLOAT32: ir.FloatType(), FLOAT16: ir.HalfType()}  # bfloat16 is held as its bits
_ON_FLOATS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}

_ON_INTEGERS = {"rshift": "ashr", "invert": "not_"}
_COMPARISONS = {"eq": "==", "lt": "<", "le": "<=", "gt": ">"}
_SLOTS = LANES + 1  # of a reduction: one for each column, and one for the elements that fill no row

compiling = threading.Lock()


class Kernel:
    def __init__(self, function: Any, size: int, reductions: int, sums: bool) -> None:
        self.function, self.size, self.sums = function, size, sums
        self.slots = ctypes.c_double * (reductions * _SLOTS)

    def __call__(self, blocks: Blocks, scalars: Numbers, outs: Blocks) -> Numbers:
        slots, addresses = self.slots(), map(ctypes.addressof, map(ctypes.c_char.from_buffer, (*blocks, *outs)))
        self.function(len(blocks[0]) // self.size, slots, *addresses, *scalars)
        if not self.sums:
            return slots[::_SLOTS]
        return [reduce(add, slots[first : first + _SLOTS]) for first in range(0, len(slots), _SLOTS)]


@cache
def compiled(variant: Variant, scalars: int, outs: int) -> Kernel:
    pointers = 1 + len(variant[1]) + outs
    signature = ir.FunctionType(ir.VoidType(), [_I64, *[ir.PointerType()] * pointers, *[_DOUBLE] * scalars])
    build = ir.IRBuilder(ir.Function(ir.Module(), signature, "kernel").append_basic_block())
    count = build.function.args[0]
    bulk = build.and_(count, _I64(-LANES))
    Loop(build, LANES).emit(variant, outs, _I64(0), bulk)
    reductions = Loop(build, 1).emit(variant, outs, bulk, count)
    build.ret_void()
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * pointers, *[ctypes.c_double] * scalars)
    sums = any(isinstance(result, Summed) for result in reductions)
    return Kernel(machine_code(build.module, prototype), variant[1][0].size, len(reductions), sums)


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
        if operation == "shortcut":
            return self.shortcut(*first(), *others)
        build, operands = self.build, [first, *(x if isinstance(x, ir.Value) else first.type(x) for x in others)]
        if operation == "convert":
            return self.convert(first, dtype, result)
        if operation == "view":
            return build.bitcast(first, self.vector(result))
        if operation == "where":
            return build.select(operands[1], operands[0], operands[2])
        if operation == "position":
            start = self.spread(build.trunc(self.index, ir.IntType(32)), INT32)
            return build.add(start, start.type(list(range(self.lanes))))
        if operation in _COMPARISONS:
            return (build.fcmp_ordered if dtype.floating else build.icmp_signed)(_COMPARISONS[operation], *operands)
        return getattr(build, (_ON_FLOATS if dtype.floating else _ON_INTEGERS).get(operation, operation))(*operands)

    def shortcut(self, quick: Value, doubtful: Value, full: Callable[[], Value]) -> Any:
        build, before = self.build, self.build.block
        with build.if_then(self.any(doubtful.data), likely=False):
            slow, within = full().data, build.block
        result = build.phi(slow.type)
        result.add_incoming(quick.data, before)
        result.add_incoming(slow, within)
        return result

    def convert(self, value: Any, dtype: DType, result: DType) -> Any:
        build, word, single = self.build, self.vector(INT32), self.vector(FLOAT32)
        if not result.floating:
            return build.fptosi(value, self.vector(result))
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

    def spread(self, number: Any, dtype: DType) -> Any:
        """The same number in every lane."""
        empty = self.vector(dtype)(None)
        return self.build.shuffle_vector(
            self.build.insert_element(empty, number, _I64(0)), empty, self.vector(INT32)(0)
        )

    def emit(self, variant: Variant, outs: int, start: Any, stop: Any) -> Sequence[object]:
        """Returns what is reduced."""
        (kernel, dtypes, constants), build = variant, self.build
        _, reductions, *arguments = build.function.args
        scalars = [Value(self.compute, self.spread(x, FLOAT64), FLOAT64) for x in arguments[len(dtypes) + outs :]]
        before, body, after = build.block, build.append_basic_block(), build.append_basic_block()
        build.cbranch(build.icmp_signed("<", start, stop), body, after)

        build.position_at_end(body)
        self.index = index = build.phi(_I64)
        following, elements = build.add(index, _I64(self.lanes)), []
        for pointer, dtype in zip(arguments, dtypes, strict=False):
            place = build.gep(pointer, [index], source_etype=self.vector(dtype).element)
            elements.append(Value(self.compute, build.load(place, align=1, typ=self.vector(dtype)), dtype))
        results = kernel(elements, scalars, *constants)
        for pointer, result in zip(arguments[len(dtypes) :], results[:outs], strict=False):
            if isinstance(result, Counted):
                self.count(pointer, result)
            elif isinstance(result, Value):
                build.store(result.data, build.gep(pointer, [index], source_etype=result.data.type.element), align=1)
        sums = []
        for number, result in enumerate(results[outs:]):
            place = build.gep(reductions, [_I64(number * _SLOTS + LANES * (self.lanes == 1))], source_etype=_DOUBLE)
            if isinstance(result, Summed):
                sums.append((place, result.value.data))
            elif isinstance(result, Value):
                with build.if_then(self.any(result.data), likely=False):
                    build.store(_DOUBLE(1), build.gep(reductions, [_I64(number * _SLOTS)], source_etype=_DOUBLE))
        if sums:
            self.add_up(sums, before, body, following, stop)
        index.add_incoming(start, before)
        index.add_incoming(following, build.block)
        build.cbranch(build.icmp_signed("<", following, stop), body, after)
        build.position_at_end(after)
        return results[outs:]

    def any(self, condition: Any) -> Any:
        mask = ir.IntType(self.lanes)
        return self.build.icmp_unsigned("!=", self.build.bitcast(condition, mask), mask(0))

    def add_up(self, sums: list[tuple[Any, Any]], before: Any, body: Any, following: Any, stop: Any) -> None:
        """A group's sums are held in registers, and are added to those in memory at its end."""
        build, vector, here = self.build, self.vector(FLOAT64), self.build.block
        build.position_at_start(body)
        held = [build.phi(vector) for _ in sums]
        build.position_at_end(here)
        added = [build.fadd(own, value) for own, (_, value) in zip(held, sums, strict=True)]
        full = build.icmp_signed("==", build.and_(following, _I64(ROWS * LANES - 1)), _I64(0))
        with build.if_then(build.or_(full, build.icmp_signed("==", following, stop)), likely=False):
            for (place, _), own in zip(sums, added, strict=True):
                build.store(build.fadd(build.load(place, align=1, typ=vector), own), place, align=1)
            ended = build.block
        carried = [build.phi(vector) for _ in sums]
        for own, value, joined in zip(held, added, carried, strict=True):
            joined.add_incoming(value, here)
            joined.add_incoming(vector(None), ended)
            own.add_incoming(vector(None), before)
            own.add_incoming(joined, build.block)

    def count(self, table: Any, result: Counted) -> None:
        build, word = self.build, ir.IntType(32)

        def count_lane(lane: Any) -> None:
            place = build.gep(
                table, [build.zext(build.extract_element(result.place.data, lane), _I64)], source_etype=_I64
            )
            build.store(build.add(build.load(place, align=1, typ=_I64), _I64(1)), place, align=1)

        if result.condition is None:
            for lane in range(self.lanes):
                count_lane(word(lane))
            return
        mask = build.zext(build.bitcast(result.condition.data, ir.IntType(self.lanes)), word)
        before, body, after = build.block, build.append_basic_block(), build.append_basic_block()
        build.cbranch(self.any(result.condition.data), body, after)
        build.position_at_end(body)
        left = build.phi(word)  # the lanes that are still to count
        count_lane(build.cttz(left, ir.IntType(1)(1)))
        left.add_incoming(mask, before)
        left.add_incoming(rest := build.and_(left, build.sub(left, word(1))), body)
        build.cbranch(build.icmp_unsigned("!=", rest, word(0)), body, after)
        build.position_at_end(after)
