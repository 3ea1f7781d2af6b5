"""Writes inert objects back as a pickle, which loads as the original did."""

import pickle
import struct
from collections.abc import Container, Iterable
from itertools import chain
from typing import Any

from ckptbuild import limits
from ckptbuild.formats.pickles.objects import Call, Global, OldText, Persistent

_TEXT = (str, OldText, bytes, bytearray)
_slot = struct.Struct("<cI").pack


def dump(value: Any, protocol: int) -> bytes:
    return Pickler(protocol).dump(value)


def opcodes(*values: Any) -> bytes:
    """Those that push numbers, short texts or shapes, none of which takes a slot."""
    pickler = Pickler(2)
    pickler.save_all(values, b"")
    assert not pickler.slots
    return bytes(pickler.out[2:])


class Pickler:
    """Keeps to protocol 2's opcodes where it can: `torch.load(weights_only=True)` knows no others."""

    def __init__(self, protocol: int, dropped: Container[int] = ()) -> None:
        """Mappings lose the values whose ids are `dropped`."""
        self.out = bytearray(pickle.PROTO + bytes([max(protocol, 2)]))
        self.dropped = dropped
        self.memo: dict[int, int] = {}  # each object's slot, by its id. So all that is saved must outlive the dump.
        self.slots = 0

    def dump(self, value: Any) -> bytes:
        self.save(value)
        self.memo.clear()
        self.out += pickle.STOP
        data, self.out = bytes(self.out), bytearray()
        return data

    def put(self) -> None:
        """Give a slot to the object that was just written."""
        self.out += _slot(pickle.LONG_BINPUT, self.slots)
        self.slots += 1

    def remember(self, value: Any) -> bool:
        """False if it was reached again through its own parts, and so has been written."""
        if (slot := self.memo.setdefault(id(value), self.slots)) != self.slots:
            self.out += pickle.POP + _slot(pickle.LONG_BINGET, slot)
            return False
        self.put()
        return True

    def save(self, value: Any) -> None:
        kind = type(value)
        if (slot := self.memo.get(id(value))) is not None:
            self.out += _slot(pickle.LONG_BINGET, slot)
        elif kind is Call:
            self.save_call(value)
        elif kind in _TEXT:
            self.save_text(value)
        elif kind is bool:
            self.out += pickle.NEWTRUE if value else pickle.NEWFALSE
        elif kind is tuple:
            self.out += pickle.MARK
            self.save_all(value, pickle.TUPLE)
            if value and (len(value) > 32 or any(type(part) is not int for part in value)):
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
            self.save_reference(value)
        else:
            self.out += pickle.dumps(value, 2)[2:-1]  # None or a number

    def save_all(self, values: Iterable[Any], opcode: bytes) -> None:
        for value in values:
            self.save(value)
            if len(self.out) > limits.HEADER_BYTES:  # numbers and short texts are written out for each use
                raise limits.Exceeded(limits.HEADER_BYTES, "bytes in a pickle")
        self.out += opcode

    def save_text(self, value: Any) -> None:
        if type(value) is str:
            opcode, width, data = pickle.BINUNICODE, 4, value.encode("utf-8", "surrogatepass")
        elif type(value) is OldText:
            opcode, width = (pickle.SHORT_BINSTRING, 1) if len(value) < 256 else (pickle.BINSTRING, 4)
            data = value.encode("latin-1")
        else:
            opcode, width, data = (pickle.BINBYTES, 4, value) if type(value) is bytes else (pickle.BYTEARRAY8, 8, value)
        self.out += opcode + len(data).to_bytes(width, "little") + data
        if len(data) > 256:
            self.remember(value)

    def save_appends(self, values: list[Any]) -> None:
        if values:
            self.out += pickle.MARK
            self.save_all(values, pickle.APPENDS)

    def save_items(self, items: dict[Any, Any]) -> None:
        if items:
            self.out += pickle.MARK
            kept = (pair for pair in items.items() if id(pair[1]) not in self.dropped)
            self.save_all(chain.from_iterable(kept), pickle.SETITEMS)

    def save_reference(self, reference: Persistent) -> None:
        self.save_all((reference.id,), pickle.BINPERSID)

    def save_call(self, call: Call) -> None:
        keywords = [call.keywords] if call.opcode == pickle.NEWOBJ_EX else []
        self.save_all((call.callee, call.args, *keywords), call.opcode)
        if self.remember(call):
            if call.appends:
                self.save_appends(call.appends)
            if call.items:
                self.save_items(call.items)
            if call.state is not None:
                self.save_all((call.state,), pickle.BUILD)
