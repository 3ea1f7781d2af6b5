"""Enough of bash's syntax to list a script's simple commands, and to tell how each value in it is quoted.

The text has a slot where each value goes. Text that bash would refuse is read as far as it goes, and is no error here.
"""

import os
import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ckptbuild import limits
from ckptbuild.errors import Error

SLOT = re.compile(r"\0(\d+)\0")
# In a word, a variable is its name between two of these marks, and any other expansion is the two marks alone.
MARK = "\1"
COMPUTED = MARK + MARK
ALL_ARGUMENTS = "00"  # the name that stands for $@ and $*
EXPANSION = re.compile(r"\x01(\w*)\x01")
ASSIGNMENT = re.compile(r"([\w\0]+)(?:\[.*\])?\+?=(.*)", re.S)
SHELL = re.compile(r"(?:ba|da|z|k|a)?sh")
INTERPRETER = re.compile(r"(?:i?python|pypy)[\d.]*|node|perl|ruby|Rscript|julia")

_PREFIXES = {"!", "{", ")", "if", "then", "elif", "else", "while", "until", "do", "time", "builtin", "command", "exec"}
_REDIRECTION = re.compile(r"\d*(<<<|<<-?|&?>>|&>|[<>][&|>]?)(?!\()[ \t]*")
_VARIABLE = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!-]")
_PARAMETER = re.compile(r"[#!]?([\w\0]+|[@*#?$!-])?")
_PLAIN = re.compile(r"[\w./=-]+")  # these mean nothing special anywhere in a word
_PLAIN_WORDS = re.compile(rf"(?:(?!case|esac){_PLAIN.pattern}+(?:[ \t]+|(?=[\n;])|\Z))+")
_END = "_CKPTBUILD_END"
_compiled: Callable[[str], re.Pattern[str]] = cache(re.compile)  # quicker than the cache in `re`


def slot(number: int) -> str:
    return f"\0{number}\0"


class Slot(NamedTuple):
    quote: str  # the innermost of ', ", $', << (a here-document), (( (arithmetic) and { (as in "${a:-b}"), if any
    escaped: bool  # a backslash comes just before it
    in_document: bool  # at any depth
    literal: bool  # bash expands no variable here


class SimpleCommand:
    """A simple command. Its words have their quotes removed."""

    def __init__(self, pipeline: list[SimpleCommand]) -> None:
        self.pipeline = pipeline
        self.subshell = ""  # a name that begins with that of each subshell around it
        self.words: list[str] = []
        self.reads: list[str] = []
        self.writes: list[str] = []
        self.documents: list[str] = []
        self.strings: list[str] = []  # given with <<<

    @property
    def arguments(self) -> list[str]:
        """The program and what follows it."""
        for index, word in enumerate(self.words):
            named = "function" in self.words[:1] and index < 2
            if word not in _PREFIXES and not named and not ASSIGNMENT.match(word):
                return self.words[index:]
        return []


def program_source(name: str, arguments: list[str]) -> tuple[str, int]:
    """How an interpreter is given its program ("code", "module", "file" or "stdin"), and by which argument."""
    shell, python = SHELL.fullmatch(name), "py" in name
    code = r"-[a-z]*c[a-z]*" if shell else r"-[A-Za-z]*c" if python else r"-[a-z]*[eE]|--eval"
    valued = r"[-+][a-z]*[oO]|--rcfile" if shell else r"-[WX]" if python else r"-[rI]|--require|--import"
    kind = "file"
    for index, word in enumerate(arguments):
        if index and re.fullmatch(valued, arguments[index - 1]):
            continue
        if word in ("-", "/dev/stdin") or (shell and word == "-s"):
            break
        if re.fullmatch(code, word) or (name, word) == ("node", "-p"):
            kind = "code"
        elif python and re.fullmatch(r"-[A-Za-z]*m", word):
            kind = "module"
        elif not word.startswith(("-", "+")):
            return kind, index
    return "stdin", len(arguments)


def is_interpreter(word: str) -> bool:
    name = os.path.basename(word)
    return bool(SHELL.fullmatch(name) or INTERPRETER.fullmatch(name))


class Syntax:
    def __init__(self, text: str) -> None:
        self.commands: list[SimpleCommand] = []
        self.slots: dict[int, Slot] = {}
        self.variables: set[str] = set()
        self.edits: list[tuple[int, int, str]] = []  # that let variables expand in quoted here-documents
        _Reader(self, text).commands()


class _Reader:
    def __init__(self, found: Syntax, text: str, outer: _Reader | None = None, *, document: bool = False) -> None:
        self.found, self.text, self.at = found, text, 0
        self.nested = outer is not None  # the text is not the script's own, so it cannot be edited
        self.in_document: bool = document or bool(outer and outer.in_document)
        self.subshell: str = outer.subshell if outer else ""
        self.depth: int = outer.depth if outer else 0
        self.pending: list[tuple[SimpleCommand, str, bool, int, int]] = []  # here-documents that begin on the next line

    def take(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        if match := (_compiled(pattern) if isinstance(pattern, str) else pattern).match(self.text, self.at):
            self.at = match.end()
        return match

    def descend(self, levels: int) -> None:
        self.depth += levels
        if self.depth > 2 * limits.NESTING:
            raise Error(f"a shell script nests past {limits.NESTING} levels, the limit", "simplify it")

    def commands(self, *, bracketed: bool = False) -> None:
        self.descend(1)
        command, cases, outer = SimpleCommand([]), 0, self.subshell
        if bracketed or self.nested:
            self.subshell += f"{len(self.found.commands)}/"
        while self.at < len(self.text):
            if plain := self.take(_PLAIN_WORDS):
                command.words += plain[0].split()
            elif self.take(r"(?:[ \t]|\\\n)+"):
                continue
            elif comment := self.take(r"#.*"):
                self.note(comment[0], "")
            elif redirection := self.take(_REDIRECTION):
                self.redirect(command, redirection[1])
            elif self.is_arithmetic():
                self.arithmetic()
            elif end := self.take(r"&&|\|\||\|&?|[;&()\n]"):
                piped = end[0] in ("|", "|&") or (end[0] in "\n(" and not command.words)
                self.finish(command)
                command = SimpleCommand(command.pipeline if piped else [])
                if end[0] == "\n":
                    self.documents()
                elif end[0] == "(":
                    self.commands(bracketed=True)
                    command.words.append(")")  # which takes the group's redirections and its place in a pipeline
                elif end[0] == ")" and bracketed and not cases:  # within `case` it ends a pattern
                    break
            else:
                command.words.append(self.word())
                if command.words[-1] in ("case", "esac") and len(command.arguments) == 1:
                    cases += 1 if command.words[-1] == "case" else -1
        self.finish(command)
        self.subshell = outer
        self.descend(-1)

    def finish(self, command: SimpleCommand) -> None:
        if command.words or command.writes or command.reads:
            command.subshell = self.subshell
            command.pipeline.append(command)
            self.found.commands.append(command)

    def redirect(self, command: SimpleCommand, operator: str) -> None:
        start, word = self.at, self.word()
        if operator in ("<<", "<<-"):
            self.note(word, "", literal=True)
            self.pending.append((command, word, operator == "<<-", start, self.at))
        else:
            {"<<<": command.strings, "<": command.reads, "<&": []}.get(operator, command.writes).append(word)

    def documents(self) -> None:
        pending, self.pending = self.pending, []
        for command, delimiter, indented, start, stop in pending:
            indent = r"\t*" if indented else ""
            end = re.compile(rf"^{indent}{re.escape(delimiter)}$|\Z", re.M).search(self.text, self.at)
            assert end
            body = self.text[self.at : end.start()]
            reader = _Reader(self.found, body, self, document=True)
            if not re.search(r"""['"\\]""", self.text[start:stop]):
                body = reader.until("", "<<")
            elif reader.note(body, "<<", literal=self.nested) and not self.nested:
                escaped = re.sub(r"[\\$`]", r"\\\g<0>", body)
                self.found.edits += [(start, stop, _END), (self.at, end.end(), escaped + (end[0] and _END))]
            command.documents.append(re.sub(rf"(?m)^{indent}", "", body))
            self.at = min(end.end() + 1, len(self.text))

    def note(self, text: str, quote: str, *, escaped: bool = False, literal: bool = False) -> bool:
        """Record the slots in some text, and say whether there are any."""
        for number in SLOT.findall(text):
            self.found.slots[int(number)] = Slot(quote, escaped, self.in_document, literal)
        return "\0" in text

    def word(self) -> str:
        return self.substitution() if self.take(r"[<>]\(") else self.until(" \t\n;&|()<>", "")

    def until(self, stops: str, quote: str, *, singles: bool = True) -> str:
        """Read up to one of the characters in `stops`. `singles` is whether single quotes act here."""
        self.descend(1)
        word = ""
        while self.at < len(self.text) and self.text[self.at] not in stops:
            if plain := self.take(_PLAIN):
                word += plain[0]
            elif value := self.take(r"(\\?)(\0\d+\0)"):
                self.note(value[2], quote or ("" if singles else "{"), escaped=bool(value[1]))
                word += value[2]
            elif escape := self.take({'"': r'\\([$`"\\\n])', "<<": r"\\([$`\\\n])"}.get(quote, r"(?s)\\(.)")):
                word += escape[1].strip("\n")
            elif quote == "$'":
                word += self.character()
            elif not quote and singles and (single := self.take(r"'([^']*)'?")):
                self.note(single[1], "'")
                word += single[1]
            elif not quote and singles and self.take(r"\$'"):
                word += self.enclosed("'", "$'")
            elif quote not in ('"', "<<") and self.take(r'\$?"'):
                word += self.enclosed('"', quote or '"')
            elif backticks := self.take(r"(?s)`((?:[^`\\]|\\.)*)`?"):
                inner = re.sub(r'\\([$`\\"])' if quote == '"' else r"\\([$`\\])", r"\1", backticks[1])
                _Reader(self.found, inner, self).commands()
                word += _computed(inner)
            elif self.take(r"\$"):
                word += self.expansion(singles and not quote)
            else:
                word += self.character()
        self.descend(-1)
        return word

    def character(self) -> str:
        self.at += 1
        return self.text[self.at - 1]

    def enclosed(self, closer: str, quote: str, *, singles: bool = True) -> str:
        word = self.until(closer, quote, singles=singles)
        self.take(re.escape(closer))
        return word

    def expansion(self, unquoted: bool) -> str:
        """What follows a dollar sign."""
        start = self.at
        if self.is_arithmetic():
            self.arithmetic()
        elif self.take(r"\["):
            self.enclosed("]", "((")
        elif self.take(r"\("):
            return self.substitution()
        elif self.take(r"\{"):
            name = (self.take(_PARAMETER) or ["", ""])[1] or ""
            self.note(name, "", literal=True)
            if self.take(r"\["):
                self.enclosed("]", "((")
            rest = self.enclosed("}", "((" if self.take(r":(?![-=?+])") else "", singles=unquoted)
            return self.variable(name) + _computed(rest) * ("\0" in rest)
        else:
            return self.variable(match[0]) if (match := self.take(_VARIABLE)) else "$"
        return _computed(self.text[start : self.at])

    def variable(self, name: str) -> str:
        if name.isidentifier():
            self.found.variables.add(name)
        return MARK + (ALL_ARGUMENTS if name in ("@", "*") else name if re.fullmatch(r"\w+", name) else "") + MARK

    def substitution(self) -> str:
        start = self.at
        self.commands(bracketed=True)
        return _computed(self.text[start : self.at])

    def is_arithmetic(self) -> bool:
        """Whether `((` is next and closes as `))`. Otherwise it opens two subshells."""
        if not self.text.startswith("((", self.at):
            return False
        depth = 0
        for bracket in re.compile(r"[()]").finditer(self.text, self.at + 1):
            depth += 1 if bracket[0] == "(" else -1
            if not depth:
                return self.text.startswith("))", bracket.start())
        return False

    def arithmetic(self) -> None:
        depth = 0
        while bracket := self.take(r"[()]"):
            depth += 1 if bracket[0] == "(" else -1
            if not depth:
                break
            names = EXPANSION.sub(" ", self.until("()", "(("))
            self.found.variables.update(re.findall(r"(?<![\w#])[A-Za-z_]\w*", names))


def _computed(text: str) -> str:
    """What stands in a word for the result of some shell text. The values in that text may come out in it."""
    return "".join(match[0] for match in SLOT.finditer(text)) + COMPUTED
