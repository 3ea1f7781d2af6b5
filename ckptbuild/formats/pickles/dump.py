"""Writes inert objects back as a pickle, which loads as the original did."""

import pickle
from collections.abc import Callable, Container
from typing import Any

from ckptbuild import limits
from ckptbuild.formats.pickles.objects import Call, Global, OldText, Persistent

_TEXT = (str, OldText, bytes, bytearray)


def dump(value: Any, protocol: int, swap: Callable[[Any], Any] = lambda x: x, dropped: Container[int] = ()) -> bytes:
    """`swap` may replace each call or reference. Mappings lose the values whose ids are `dropped`."""
    writer = _Writer(max(protocol, 2), swap, dropped)
    writer.save(value)
    return bytes(writer.out + pickle.STOP)


class _Writer:
    """Keeps to protocol 2's opcodes where it can: `torch.load(weights_only=True)` knows no others."""

    def __init__(self, protocol: int, swap: Callable[[Any], Any], dropped: Container[int]) -> None:
        self.out = bytearray(pickle.PROTO + bytes([protocol]))
        self.swap = swap
        self.dropped = dropped
        self.memo: dict[int, tuple[bytes, Any]] = {}  # holds each object, so that its id stays its own

    def remember(self, value: Any) -> None:
        if id(value) in self.memo:  # it was reached again through its own parts
            self.out += pickle.POP + pickle.LONG_BINGET + self.memo[id(value)][0]
        else:
            slot = len(self.memo).to_bytes(4, "little")
            self.memo[id(value)] = slot, value
            self.out += pickle.LONG_BINPUT + slot

    def save(self, value: Any) -> None:
        kind = type(value)
        if id(value) in self.memo:
            self.out += pickle.LONG_BINGET + self.memo[id(value)][0]
        elif kind in _TEXT:
            self.save_text(value)
        elif kind is tuple:
            self.out += pickle.MARK
            self.save_all(value, pickle.TUPLE)
            if any(type(part) is not int for part in value) or len(value) > 32:
                self.remember(value)
        elif kind is list:
            self.out += pickle.EMPTY_LIST
            self.remember(value)
            self.save_appends(value)
        elif kind is dict:
            self.out += pickle.EMPTY_DICT
            self.remember(value)
            self.save_items(value)
        elif kind is Global:
            if "." in value.name:  # a nested class
                self.save_all((value.module, value.name), pickle.STACK_GLOBAL)
            else:
                self.out += pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
            self.remember(value)
        elif kind is Persistent:
            if type(swapped := self.swap(value)) is Persistent:
                self.save_all((swapped.id,), pickle.BINPERSID)
            else:
                self.save(swapped)
        elif kind is Call:
            self.save_call(value, self.swap(value))
        else:
            self.out += pickle.dumps(value, 2)[2:-1]  # None, a truth value or a number

    def save_all(self, values: Any, opcode: bytes) -> None:
        for value in values:
            self.save(value)
            if len(self.out) > limits.HEADER_BYTES:  # numbers and short texts are written out for each use
                raise limits.Exceeded(limits.HEADER_BYTES, "bytes in a pickle")
        self.out += opcode

    def save_text(self, value: Any) -> None:
        if type(value) is OldText:
            opcode, width = (pickle.SHORT_BINSTRING, 1) if len(value) < 256 else (pickle.BINSTRING, 4)
            data = value.encode("latin-1")
        elif type(value) is str:
            opcode, width, data = pickle.BINUNICODE, 4, value.encode("utf-8", "surrogatepass")
        else:
            opcode, width, data = (pickle.BINBYTES, 4, value) if type(value) is bytes else (pickle.BYTEARRAY8, 8, value)
        self.out += opcode + len(data).to_bytes(width, "little") + data
        if len(data) > 256:
            self.remember(value)

    def save_appends(self, values: list[Any] | None) -> None:
        if values:
            self.out += pickle.MARK
            self.save_all(values, pickle.APPENDS)

    def save_items(self, items: dict[Any, Any] | None) -> None:
        if items:
            self.out += pickle.MARK
            kept = (part for pair in items.items() if id(pair[1]) not in self.dropped for part in pair)
            self.save_all(kept, pickle.SETITEMS)

    def save_call(self, original: Call, call: Call) -> None:
        keywords = [call.keywords] if call.opcode == pickle.NEWOBJ_EX else []
        self.save_all((call.callee, call.args, *keywords), call.opcode)
        again = id(original) in self.memo
        self.remember(original)
        if not again:
            self.save_appends(call.appends)
            self.save_items(call.items)
            if call.state is not None:
                self.save_all((call.state,), pickle.BUILD)
