"""The places where a script reads a value again as code, and the values that would act there."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ckptbuild.rules.bash import (
    ASSIGNMENT,
    COMPUTED,
    EXPANSION,
    SHELL,
    SLOT,
    SimpleCommand,
    Syntax,
    is_interpreter,
    program_source,
)


class Hazard(NamedTuple):
    acting: str  # a regular expression for the part of a value that would act
    place: str
    remedy: str


_PLAIN = r"[^\w@%+=:,./-]"
_SPACED = r"[^\w@%+=:,./ -]"
_ARGUMENT = """pass it as an argument, as in bash -c 'cat "$1"' bash ${name}"""
_SHELL = Hazard(_PLAIN, "text that a shell runs", _ARGUMENT)
_QUOTED_SHELL = _SHELL._replace(acting=_SPACED)
_PROGRAM = Hazard(r"""['"`\\$\n\r{;(]""", "a program's text", "pass it as an argument, after the program")
_QUOTED_PROGRAM = _PROGRAM._replace(acting=r"""['"`\\$\n\r{]""")
_DOCUMENT = Hazard(_SPACED, "a here-document that a program may run", "pass it as an argument of that program")
_COMPUTED = Hazard(_SPACED, "a script that runs text which it puts together", _ARGUMENT)
_NUMBER = Hazard(r"[^\w.+-]", "arithmetic", "give a number")
_SUBSCRIPT = Hazard(r"(?s)\[.*(?:\$[({]|`)", "a script that evaluates variables", "rename it, or move that to a file")
_SUBSTITUTION = _SUBSCRIPT._replace(acting=r"\$[({]|`")
_NAME = Hazard(r"[^\w.+-]", "a name or a range", "use only letters, digits and '_'")
_FUNCTION = Hazard(_PLAIN, "an exported function", "pass it as an argument of the function")

# Bash expands a subscript wherever it reads a number or a variable's name, however the value came there.
_EVALUATES = re.compile(
    r"\(\(|\$\[|\[\[|\$\{(?:!|\w+:(?![-=?+]))|(?:\[|\btest|\bprintf)\s.*-v\b|\b(?:RANDOM|OPTIND|SECONDS)="
    r"|\b(?:let|declare|typeset|local|export|readonly|unset|read|wait)\s"
)
_EXPANDS = re.compile(r"[\w(]\[[^\]\n]*[$\0]|@P\}|\bPS4=|\bcompgen\s")
_EXPORTED_FUNCTIONS = re.compile(r"(?s)(?:\(\s*\)\s*[{(]|\bfunction\s).*\b(?:export|declare|typeset)\s+-[a-z]*f")
_RANGE = re.compile(r"\{[\w\0-]+(?:\.\.[\w\0-]+){1,2}\}")
_COMPARISONS = {"-eq", "-ne", "-lt", "-le", "-gt", "-ge"}
# Programs that join their arguments into a script, those that start another program, and those that read only data.
_JOINING = {"eval", "trap", "alias", "ssh", "watch", "parallel", "tmux"}
_WRAPPERS = {"sudo", "env", "timeout", "nohup", "nice", "xargs", "srun", "sshpass", "setsid", "stdbuf"}
_DATA = {":", "cat", "tee", "read", "mapfile", "readarray", "done", "head", "tail", "sort", "tr", "cut", "wc", "grep"}
_CODE_OPTIONS = {"su": "-c", "runuser": "-c", "flock": "-c", "script": "-c", "env": "-S", "sbatch": "--wrap"}


class Guard:
    """Values are known by the numbers of their slots."""

    def __init__(self, text: str, syntax: Syntax, values: Mapping[int, Sequence[str]]) -> None:
        self.text, self.syntax, self.values = text, syntax, values
        self.hazards: dict[int, list[Hazard]] = {index: [] for index in values}
        self.code: set[int] = set()  # the values that are part of one argument, which is a program's text
        self.literal: set[int] = set()  # those that no variable can stand for; they are plain, and go in the text
        for index, place in syntax.slots.items():
            if place.literal:
                self.literal.add(index)
                self.hazards[index].append(_FUNCTION._replace(place="a place where bash expands no variable"))
            if place.quote == "((":
                self.hazards[index].append(_NUMBER)
        for pattern, hazard in ((_EVALUATES, _SUBSCRIPT), (_EXPANDS, _SUBSTITUTION)):
            if pattern.search(text):
                self._mark([text], hazard)
        self.literal.update(self._mark(_RANGE.findall(text), _NAME))
        self.literal.update(self._mark(_EXPORTED_FUNCTIONS.findall(text), _FUNCTION))
        for command in syntax.commands:
            self._examine(command)

    def fault(self, index: int) -> str | None:
        """Why a value is refused. It may be a secret, so only one character of it is shown."""
        for hazard in self.hazards[index]:
            for word in self.values[index]:
                if match := re.search(hazard.acting, word):
                    return f"holds {match[0][-1]!r}, which is not safe in {hazard.place}; {hazard.remedy}"
        return None

    def _mark(self, texts: Iterable[str], hazard: Hazard) -> list[int]:
        found = [int(number) for text in texts for number in SLOT.findall(text)]
        for index in found:
            self.hazards[index].append(hazard)
        return found

    def _name(self, word: str) -> str:
        name = os.path.basename(SLOT.sub(lambda match: "".join(self.values[int(match[1])][:1]), word))
        if variable := EXPANSION.fullmatch(name):
            return {"SHELL": "sh", "BASH": "sh", "PYTHON": "python"}.get(variable[1], "")
        return name

    def _examine(self, command: SimpleCommand) -> None:
        arguments = command.arguments
        for word in command.words[: len(command.words) - len(arguments)]:
            if assignment := ASSIGNMENT.match(word):
                self.literal.update(self._mark([assignment[1]], _NAME))
        if not all(self._name("".join(one.arguments[:1])) in _DATA for one in command.pipeline):
            self._mark(command.documents, _DOCUMENT)
        if not arguments:
            return
        names = [self._name(word) for word in arguments]
        self._file(arguments[0], shell=True)
        for index, name in enumerate(names):
            rest = arguments[index + 1 :]
            if name in _COMPARISONS and "[[" in self.text:
                self._mark([arguments[index - 1], *rest[:1]], _NUMBER)
            elif is_interpreter(name) or (index == 0 and name in ("source", ".")):
                name = name if is_interpreter(name) else "sh"
                self._interpreter(command, name, rest, names[:index])
                if program_source(name, rest)[0] == "code":
                    break
            elif index and names[0] not in _WRAPPERS:
                continue
            elif name in _JOINING:
                self._joined(command, name, rest)
            elif name == "let":
                self._mark(rest, _NUMBER)
            elif name.endswith("awk"):
                self._code([word for word in rest if "{" in word][:1], shell=False)
            elif option := _CODE_OPTIONS.get(name):
                pairs = zip(arguments[index:], rest, strict=False)
                self._code([word for before, word in pairs if option in (before, word.partition("=")[0])], shell=True)

    def _joined(self, command: SimpleCommand, name: str, rest: list[str]) -> None:
        rest = rest[: rest.index(":::")] if ":::" in rest else rest  # parallel quotes what follows
        pairs = zip([name, *rest], rest, strict=False)
        self._code([word for before, word in pairs if name != "ssh" or before not in ("-i", "-F")], shell=True)
        if name == "ssh":
            self._code(command.documents + command.strings, shell=True)

    def _interpreter(self, command: SimpleCommand, name: str, rest: list[str], launchers: list[str]) -> None:
        kind, index = program_source(name, rest)
        shell = bool(SHELL.fullmatch(name))
        upstream = command.pipeline[: command.pipeline.index(command)]
        if kind == "code":
            self._code([rest[index]], shell=shell)
            if COMPUTED not in rest[index]:  # in "$(ls ${run})" the words stay apart
                self.code.update(map(int, SLOT.findall(rest[index])))
            replacing = "xargs" in launchers and any(re.match("-[Ii]|--replace", word) for word in launchers)
            # These put names into the program's text.
            if replacing or ("find" in launchers and "{}" in rest[index]):
                self._mark([self.text], _COMPUTED)
        elif kind == "file" and rest[index].endswith(COMPUTED):  # as in `source <(...)`
            self._code([rest[index]], shell=shell)
        elif kind == "file":
            self._file(rest[index], shell=shell)
        elif kind == "stdin" and (not launchers or launchers[0] not in _DATA):
            self._written([*upstream, command] if upstream or command.documents or command.strings else [], shell)
            for word in command.reads:
                self._file(word, shell=shell)
                self._code([word] * word.endswith(COMPUTED), shell=shell)

    def _file(self, word: str, *, shell: bool) -> None:
        """A file is run, which the script may have written itself."""

        def same(words: list[str]) -> bool:
            return any(self._name(other) == self._name(word) != "" or other == word for other in words)

        for command in self.syntax.commands:
            if same(command.writes) or (command.arguments[:1] == ["tee"] and same(command.arguments[1:])):
                self._written(command.pipeline, shell)

    def _written(self, commands: list[SimpleCommand], shell: bool) -> None:
        """What these commands print is run."""
        for command in commands:
            program, *rest = command.arguments or [""]
            self._code(command.documents + command.strings + rest * (program in ("echo", "printf")), shell=shell)
            if program in ("", "}", "done", "fi", "esac", "ls", "find"):
                self._mark([self.text], _COMPUTED)

    def _code(self, texts: Sequence[str], *, shell: bool) -> None:
        for text in texts:
            for match in SLOT.finditer(text):
                before = text[: match.start()].rpartition("\n")[2]
                quoted = before.count('"') % 2 or before.count("'") % 2
                hazards = (_SHELL, _QUOTED_SHELL) if shell else (_PROGRAM, _QUOTED_PROGRAM)
                self.hazards[int(match[1])].append(hazards[quoted])
            # A variable that the script sets may hold any of the values.
            for name in filter(None, EXPANSION.findall(text)):
                sets = rf"\b{name}(?:\[.*\])?\+?=|\b(?:for|read|mapfile|readarray|printf -v)\s[^;\n$]*\b{name}\b"
                if name.isdigit() or name == "REPLY" or re.search(sets, self.text):
                    self._mark([self.text], _COMPUTED)
