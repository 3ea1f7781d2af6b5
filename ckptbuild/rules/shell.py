"""Shell commands with values put into them. A value is always one argument, whatever it holds."""

import re
import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ckptbuild.errors import Error

_HERE = re.compile(r"""(?<!<)<<-?[ \t]*['"\\]?([^\s'"<>;&|()]+)""")
# The places where quotes do not protect a value, and the characters that would act there.
_EXPOSED = {
    "<<": ("a here-document", re.compile(r"[^\w@%+=:,./ -]")),
    "`": ("backticks", re.compile(r"[`\\]")),
    "#": ("a comment", re.compile(r"\n")),
}


class Reference(NamedTuple):
    """A path that is known only when the command runs."""

    name: str


Piece = str | Reference | list[str]  # shell text as typed, a reference, or the words of a variable


class Script(str):
    """A command in pieces. As text it has its variables filled in, and its references as typed."""

    pieces: Sequence[Piece]

    def __new__(cls, pieces: Sequence[Piece]) -> "Script":
        shown = [f"${{{piece.name}}}" if isinstance(piece, Reference) else piece for piece in pieces]
        script = super().__new__(cls, _join(shown, checked=False))
        script.pieces = pieces
        return script

    def references(self) -> list[str]:
        return list(dict.fromkeys(piece.name for piece in self.pieces if isinstance(piece, Reference)))

    def render(self, paths: Callable[[str], Sequence[str]]) -> str:
        def words(name: str) -> list[str]:
            return [f"./{path}" if path.startswith("-") else path for path in paths(name)]

        return _join([words(piece.name) if isinstance(piece, Reference) else piece for piece in self.pieces])


def _join(pieces: Sequence[str | list[str]], *, checked: bool = True) -> str:
    text = ""
    for piece in pieces:
        if isinstance(piece, str):
            text += piece
            continue
        nest, value = _open_at_end(text), " ".join(piece)
        for place, acting in (_EXPOSED[opener] for opener in nest if checked and opener in _EXPOSED):
            if acting.search(value):
                raise Error(
                    f"{value!r} cannot be quoted inside {place}; set a shell variable to it first, and use that"
                )
        quote = nest[-1] if nest[-1] in ("'", '"') else ""  # step out of any that the user has opened, and back in
        text += value if nest[-1] == "<<" else quote + " ".join(map(shlex.quote, piece)) + quote
    return text


def _open_at_end(text: str) -> list[str]:
    """The quotes, brackets, comment or here-document that are open at the end of some shell text, outermost first."""
    nest = [""]
    delimiters: list[str] = []  # of the here-documents that begin on the next line
    resume = 0
    for index, character in enumerate(text):
        if index < resume:
            continue
        if nest[-1] == "#" and character == "\n":
            nest.pop()
        inside = nest[-1]
        if inside in ("'", "#"):
            if character == inside == "'":
                nest.pop()
        elif character == "\\":
            resume = index + 2
        elif character == {"(": ")", '"': '"', "`": "`"}.get(inside):
            nest.pop()
        elif character == "`" or (character == "(" and (inside != '"' or text[index - 1] == "$")):
            nest.append(character)
        elif inside == '"':
            pass
        elif character in "'\"" or (character == "#" and not text[index - 1 : index].strip()):
            nest.append(character)
        elif (here := _HERE.match(text, index)) and nest[-2:] != ["(", "("]:  # in arithmetic it is a shift
            delimiters.append(here[1])
        elif character == "\n":
            resume = index + 1
            while delimiters:
                if not (end := re.compile(rf"^\t*{re.escape(delimiters.pop(0))}\n", re.M).search(text, resume)):
                    return [*nest, "<<"]
                resume = end.end()
    return nest
