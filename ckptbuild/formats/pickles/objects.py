"""The inert stand-ins for what a pickle would import and call."""

import pickle
from typing import Any


class Global:
    """A class or a function, by name."""

    __slots__ = ("module", "name", "path")

    def __init__(self, module: str, name: str) -> None:
        self.module = module
        self.name = name
        self.path = f"{module}.{name}"


class Call:
    """An object: the call that makes it, and what is then put into it."""

    __slots__ = ("appends", "args", "callee", "items", "keywords", "opcode", "state")

    def __init__(self, callee: Any, args: tuple[Any, ...], opcode: bytes = pickle.REDUCE, keywords: Any = None) -> None:
        self.callee = callee
        self.args = args
        self.opcode = opcode  # REDUCE, NEWOBJ or NEWOBJ_EX
        self.keywords = keywords
        self.state: Any = None
        self.items: dict[Any, Any] | None = None  # of a mapping, such as an OrderedDict
        self.appends: list[Any] | None = None

    @property
    def path(self) -> str:
        return self.callee.path if type(self.callee) is Global else ""


class Persistent:
    """A reference to something kept outside the pickle, such as a tensor's storage."""

    __slots__ = ("id",)

    def __init__(self, id: Any) -> None:
        self.id = id


class OldText(str):
    """A Python 2 string: bytes or text, as the loader will choose. Each character is one byte."""

    __slots__ = ()
