"""Shell commands with values put into them. A value is always one argument, whatever it holds."""

import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Reference(NamedTuple):
    """A path that is known only when the command runs."""

    name: str


Piece = str | Reference | list[str]  # shell text as typed, a reference, or the words of a variable


class Script(str):
    """A command in pieces. As text it has its variables filled in, and its references as typed."""

    pieces: Sequence[Piece]

    def __new__(cls, pieces: Sequence[Piece]) -> "Script":
        shown = [f"${{{piece.name}}}" if isinstance(piece, Reference) else piece for piece in pieces]
        script = super().__new__(cls, _join(shown))
        script.pieces = pieces
        return script

    def references(self) -> list[str]:
        return list(dict.fromkeys(piece.name for piece in self.pieces if isinstance(piece, Reference)))

    def render(self, paths: Callable[[str], Sequence[str]]) -> str:
        def words(name: str) -> list[str]:
            return [f"./{path}" if path.startswith("-") else path for path in paths(name)]

        return _join([words(piece.name) if isinstance(piece, Reference) else piece for piece in self.pieces])


def _join(pieces: Sequence[str | list[str]]) -> str:
    text = ""
    for piece in pieces:
        if isinstance(piece, str):
            text += piece
        else:  # step out of any quotes that the user has opened, and back in
            quote = _open_quote(text)
            text += quote + " ".join(map(shlex.quote, piece)) + quote
    return text


def _open_quote(text: str) -> str:
    """The quote that is open at the end of some shell text, if any."""
    nest = [""]
    characters = enumerate(text)
    for index, character in characters:
        inside = nest[-1]
        if inside in ("'", "#"):
            if character == {"'": "'", "#": "\n"}[inside]:
                nest.pop()
        elif character == "\\":
            next(characters, None)
        elif character == {"(": ")", '"': '"', "`": "`"}.get(inside):
            nest.pop()
        elif (
            character == "`"
            or (character == "(" and (inside != '"' or text[index - 1] == "$"))
            or (inside != '"' and (character in "'\"" or (character == "#" and not text[index - 1 : index].strip())))
        ):
            nest.append(character)
    return nest[-1] if nest[-1] in ("'", '"') else ""
