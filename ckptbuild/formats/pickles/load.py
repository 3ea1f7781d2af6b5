"""The pickle machine, without the opcodes' power to import and call.

Python's own unpickler cannot be bounded: a few bytes make it allocate gigabytes or overflow the stack.
"""

import io
import pickle
import pickletools
import struct
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from ckptbuild import limits
from ckptbuild.formats.pickles.objects import Call, Global, OldText, Persistent

_unsigned = struct.Struct("<I").unpack_from
_signed = struct.Struct("<i").unpack_from
_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_LITERALS = {
    *("INT", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "UNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_SETS = {kind: Global("builtins", kind) for kind in ("set", "frozenset")}
_SINGLETONS = {"NONE": None, "NEWTRUE": True}


@dataclass(frozen=True, eq=False)
class Loaded:
    value: Any
    end: int  # the offset after it
    protocol: int
    references: list[Persistent]
    users: list[Call]  # the calls whose first argument is a persistent reference


def load(data: bytes, position: int = 0, *, scale: int = 1) -> Loaded:
    """The pickle that starts at `position`. Raises EOFError if `data` ends first. `scale` widens the limits."""
    machine = _Machine(data, scale)
    try:
        end = machine.run(position)
    except limits.Exceeded:
        raise
    except (IndexError, struct.error, ValueError) as error:
        if machine.stream.tell() >= len(data):
            raise EOFError("the pickle ends early") from error
        raise
    return Loaded(machine.stack[-1], end, machine.protocol, machine.references, machine.users)


class _Machine:
    def __init__(self, data: bytes, scale: int) -> None:
        self.data = data
        self.stream = io.BytesIO(data)
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.references: list[Persistent] = []
        self.users: list[Call] = []
        self.protocol = 0
        self.most_opcodes, self.most_parts = limits.OPCODES * scale, limits.NODES * scale
        self.parts = 0

    def run(self, at: int) -> int:
        """The opcodes that make up a tensor's record are inline, commonest first. `step` does the rest."""
        data, stack, memo, marks = self.data, self.stack, self.memo, self.marks
        push = stack.append
        try:
            for _ in repeat(None, self.most_opcodes):
                code = data[at]
                at += 1
                if code == 114:  # LONG_BINPUT
                    memo[_unsigned(data, at)[0]] = stack[-1]
                    at += 4
                elif code == 104:  # BINGET
                    push(memo[data[at]])
                    at += 1
                elif code == 75:  # BININT1
                    push(data[at])
                    at += 1
                elif code == 40:  # MARK
                    marks.append(len(stack))
                elif code == 116:  # TUPLE
                    mark = marks.pop()
                    stack[mark:] = [tuple(stack[mark:])]
                elif code == 82:  # REDUCE
                    args = stack.pop()
                    stack[-1] = self.call(stack[-1], args, pickle.REDUCE)
                elif code == 88:  # BINUNICODE
                    start = at + 4
                    at = start + _unsigned(data, at)[0]
                    push(data[start:at].decode("utf-8", "surrogatepass"))
                elif code == 77:  # BININT2
                    push(data[at] | data[at + 1] << 8)
                    at += 2
                elif code == 133:  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif code == 134:  # TUPLE2
                    stack[-2:] = [(stack[-2], stack[-1])]
                elif code == 81:  # BINPERSID
                    stack[-1] = Persistent(stack[-1])
                    self.references.append(stack[-1])
                elif code == 137:  # NEWFALSE
                    push(False)
                elif code == 41:  # EMPTY_TUPLE
                    push(())
                elif code == 113:  # BINPUT
                    memo[data[at]] = stack[-1]
                    at += 1
                elif code == 106:  # LONG_BINGET
                    push(memo[_unsigned(data, at)[0]])
                    at += 4
                elif code == 74:  # BININT
                    push(_signed(data, at)[0])
                    at += 4
                elif code == 46:  # STOP
                    return at
                else:
                    opcode = _OPCODES[code]
                    self.stream.seek(at)
                    argument = opcode.arg.reader(self.stream) if opcode.arg else None
                    at = self.stream.tell()
                    self.step(opcode.name, argument)
            raise limits.Exceeded(self.most_opcodes, "opcodes in a pickle")
        finally:
            if at + 4 > len(data):
                self.stream.seek(len(data))

    def charge(self, count: int) -> None:
        """One byte makes a container of a hundred, so these have a limit of their own."""
        self.parts += count
        if self.parts > self.most_parts:
            raise limits.Exceeded(self.most_parts, "parts")

    def call(self, callee: Any, args: Any, opcode: bytes, keywords: Any = None) -> Call:
        if type(args) is not tuple:
            raise ValueError("a call's arguments are not a tuple")
        self.charge(1)
        made = Call(callee, args, opcode, keywords)
        if args and type(args[0]) is Persistent:
            self.users.append(made)
        elif args and made.path == "collections.OrderedDict":  # Python 2 passed the items as an argument
            made.args = ()
            self.charge(len(args[0]))
            _set_items(made, [part for key, value in args[0] for part in (key, value)])
        return made

    def marked(self) -> list[Any]:
        mark = self.marks.pop()
        values = self.stack[mark:]
        del self.stack[mark:]
        return values

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        push, pop = stack.append, stack.pop
        match name:
            case _ if name in _LITERALS:
                push(argument)
            case "MEMOIZE" | "PUT":
                self.memo[len(self.memo) if argument is None else argument] = stack[-1]
            case "NONE" | "NEWTRUE":
                push(_SINGLETONS[name])
            case "TUPLE3":
                stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
            case "EMPTY_DICT" | "DICT":
                values = self.marked() if name == "DICT" else []
                self.charge(1)
                push({})
                _set_items(stack[-1], values)
            case "SETITEM" | "SETITEMS":
                values = self.marked() if name == "SETITEMS" else [pop(-2), pop()]
                _set_items(stack[-1], values)
            case "EMPTY_LIST" | "LIST":
                self.charge(1)
                push(self.marked() if name == "LIST" else [])
            case "APPEND" | "APPENDS":
                values = self.marked() if name == "APPENDS" else [pop()]
                target = stack[-1]
                if type(target) is Call:
                    target.appends = target.appends or []
                    target = target.appends
                target.extend(values)
            case "EMPTY_SET" | "FROZENSET":  # as calls, which keeps their order
                kind, values = ("set", []) if name == "EMPTY_SET" else ("frozenset", self.marked())
                push(self.call(_SETS[kind], (values,), pickle.REDUCE))
            case "ADDITEMS":
                values = self.marked()
                stack[-1].args[0].extend(values)
            case "GLOBAL":
                push(Global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                module, member = pop(-2), pop()
                if type(module) is not str or type(member) is not str:
                    raise ValueError("a global's name is not text")
                self.charge(1 + len(module + member) // 100)  # the text may be shared, but its path is a copy
                push(Global(module, member))
            case "NEWOBJ":
                push(self.call(pop(-2), pop(), pickle.NEWOBJ))
            case "NEWOBJ_EX":
                push(self.call(pop(-3), pop(-2), pickle.NEWOBJ_EX, pop()))
            case "OBJ" | "INST":  # Python 2's classic classes, made without __init__ as NEWOBJ does
                values = self.marked()
                callee = values.pop(0) if name == "OBJ" else Global(*argument.split(" ", 1))
                push(self.call(callee, tuple(values), pickle.REDUCE if values else pickle.NEWOBJ))
            case "BUILD":
                state = pop()
                stack[-1].state = state
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
                push(OldText(argument))
            case "GET":
                push(self.memo[argument])
            case "DUP":
                push(stack[-1])
            case "POP" if not (self.marks and self.marks[-1] == len(stack)):
                pop()
            case "POP" | "POP_MARK":
                self.marked()
            case "PROTO":
                self.protocol = argument
            case "FRAME":
                pass
            case _:
                raise ValueError(f"the pickle uses {name}, which no checkpoint needs")


def _set_items(target: Any, values: list[Any]) -> None:
    if type(target) is Call:
        target.items = target.items or {}
        target = target.items
    keys = values[::2]
    # Hashing a tuple visits all of it, with no guard on depth or on shared parts.
    for key in keys:
        if type(key) is tuple:
            parts = list(key)
            for part in parts:
                parts += part if type(part) is tuple else ()
                if len(parts) > limits.NESTING:
                    raise limits.Exceeded(limits.NESTING, "parts in a key")
    target.update(zip(keys, values[1::2], strict=True))
