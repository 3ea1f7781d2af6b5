"""Shell commands with values in them. Bash reads the values into an array, and the text only names its items."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from ckptbuild.errors import Error
from ckptbuild.rules.bash import SLOT, Slot, Syntax, slot

# On the script's first line, so that bash's line numbers hold. Arrays are never exported. In the C locale, a name that
# ends in half a character does not take the NUL after it.
_PRELUDE = (
    "_ckptbuild=(); while LC_ALL=C IFS= read -rd '' _ckptbuild_; do _ckptbuild+=(\"$_ckptbuild_\"); done 2>&-; "
    "unset _ckptbuild_; exec </dev/null; "
)

_parse = lru_cache(maxsize=8192)(Syntax)  # the commands of a matrix differ only in their values


class Reference(NamedTuple):
    """A path that is known only when the command runs."""

    name: str


type Piece = str | Reference | list[str]  # shell text as typed, a reference, or the words of a variable


class Rendered(str):
    """The argument of `bash -c`. It reads the values from its standard input."""

    stdin: bytes


class Script(str):
    """A command in pieces. As text it has its variables filled in and its references as typed, and is never run."""

    pieces: Sequence[Piece]
    references: list[str]
    template: str  # the text, with a slot for each other piece, numbered by its place in `pieces`

    def __new__(cls, pieces: Sequence[Piece]) -> Script:
        if any("\0" in "".join(piece) for piece in pieces):
            raise Error("a command holds a NUL character, which bash cannot take", "remove it")
        template = "".join([piece if isinstance(piece, str) else slot(index) for index, piece in enumerate(pieces)])

        def shown(match: re.Match[str]) -> str:
            if isinstance(piece := pieces[int(match[1])], Reference):
                return f"${{{piece.name}}}"
            place = _parse(template).slots[int(match[1])]
            quote = {"'": "'", "$'": "'", '"': '"', "{": '"'}.get(place.quote, "")
            return " ".join(piece) if place.in_document else quote + shlex.join(piece) + quote

        script = super().__new__(cls, SLOT.sub(shown, template))
        script.pieces, script.template = pieces, template
        script.references = list({piece.name: None for piece in pieces if isinstance(piece, Reference)})
        return script

    @property
    def syntax(self) -> Syntax:
        return _parse(self.template)

    def variables(self) -> list[str]:
        """The shell variables that its own text reads, whether or not it also sets them."""
        return sorted(self.syntax.variables)

    def render(self, paths: Callable[[str], Sequence[str]]) -> Rendered:
        from ckptbuild.rules.injection import Guard

        values: dict[int, list[str]] = {}
        for index, piece in enumerate(self.pieces):
            if isinstance(piece, Reference):
                values[index] = [f"./{path}" if path.startswith("-") else path for path in paths(piece.name)]
            elif not isinstance(piece, str):
                values[index] = piece
        guard = Guard(self.template, self.syntax, values)
        items: list[str] = []

        def expansion(match: re.Match[str]) -> str:
            index = int(match[1])
            if fault := guard.fault(index):
                piece, line = self.pieces[index], self.template.partition(match[0])[0].count("\n") + 1
                name = f"a path in ${{{piece.name}}}" if isinstance(piece, Reference) else "a variable's value"
                raise Error(f"line {line} of the command: {name} {fault}")
            place, words = self.syntax.slots[index], values[index]
            if index in guard.literal:
                return " ".join(words)
            if index in guard.code or place.quote in ("<<", "(("):
                words = [" ".join(words)]
            which = f"[{len(items)}]" if len(words) == 1 else f"[@]:{len(items)}:{len(words)}"
            items.extend(words)
            return _quoted(f"${{_ckptbuild{which}}}", place)

        text = self.template
        for start, stop, replacement in sorted(self.syntax.edits, reverse=True):
            text = text[:start] + replacement + text[stop:]
        rendered = Rendered(_PRELUDE + SLOT.sub(expansion, text))
        rendered.stdin = b"".join(os.fsencode(item) + b"\0" for item in items)
        return rendered


def _quoted(expansion: str, place: Slot) -> str:
    """Step out of any quotes that the user has opened, and back in."""
    # A backslash before the value stays where it is in quotes, and elsewhere becomes a line break that joins nothing.
    before = "" if not place.escaped else "\\" if place.quote else "\n"
    if place.quote in ("<<", "(("):
        return before + expansion
    quote = place.quote.strip("{")
    return f'{before}{quote[-1:]}"{expansion}"{quote}'
