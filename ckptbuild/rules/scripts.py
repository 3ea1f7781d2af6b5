"""The project's files that a command runs: the scripts that it names, and what those run or import in turn.

Nothing is run to find them. A simple command runs its program, and its first argument that is one of the project's
source files, whatever launches it. Later arguments are that script's own, and may be its outputs.
"""

import glob
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, pairwise, product
from typing import Any

from ckptbuild import limits
from ckptbuild.errors import Error
from ckptbuild.rules import bash, imports
from ckptbuild.rules.shell import Script
from ckptbuild.storage.entries import Entry, Seen, relative
from ckptbuild.storage.memo import Memo

_SOURCE = re.compile(r"\.(?:py|sh|bash|zsh|[cm]?js|ts|pl|rb|R|jl|lua|awk|sbatch|slurm)$")
_OUTPUT_OPTION = re.compile(r"-o|--(?:out|save|dest)[\w-]*")
_DECLARING = {"export", "local", "readonly", "declare"}
# Programs that take a source file as data: they write each file that they name, or the last, or none.
_WRITE_ALL = {"tee", "touch", "rm", "mv", "truncate"}
_WRITE_LAST = {"cp", "ln", "install", "rsync", "scp"}
_READ = {"cat", "echo", "printf", "ls", "wc", "head", "tail", "grep", "sed", "diff", "cmp", "stat", "chmod", "mkdir"}
_READ |= {"tar", "zip", "curl", "wget", "git", "test", "[", "[[", ":", "sha256sum", "md5sum", "basename", "dirname"}
_REFERENCE = "\2"  # no file has this name; what a reference stands for is an input already
_READINGS = 1000  # of one command, whose variables may each have several values

# A command's subshell, assignments, arguments, the files that it writes, and the files and texts that it reads.
type Outline = list[list[str]]


def named_files(root: str, script: Script, memo: Memo) -> list[str]:
    """Sorted absolute paths."""

    def filled(word: str) -> list[str]:
        parts = bash.SLOT.split(word)
        between = " " if word.split() != [word] else "\0"  # within a program's text, a list is text too
        for place in range(1, len(parts), 2):
            piece = script.pieces[int(parts[place])]
            parts[place] = between.join(piece) if isinstance(piece, list) else _REFERENCE
        return "".join(parts).split("\0")

    commands = [
        [words and [part for word in words for part in (filled(word) if "\0" in word else [word])] for words in command]
        for command in _outlines(script.syntax)
    ]
    search = _ScriptSearch(root, memo)
    _Shell(search, root, [root]).run(commands)
    return sorted(search.found.difference(search.written))


@lru_cache(maxsize=16)  # the commands of a matrix share one
def _outlines(syntax: bash.Syntax) -> list[Outline]:
    found = []
    for command in syntax.commands:
        arguments, pipeline = command.arguments, command.pipeline
        reads = [word for one in pipeline for word in one.reads + one.words[1:] * (one.words[:1] == ["cat"])]
        texts = [text for one in pipeline for text in one.documents + one.strings]
        before = command.words[: len(command.words) - len(arguments)]
        found.append([[command.subshell], before, arguments, command.writes, reads, texts])
    return found


def _read(entry: Entry, language: str) -> dict[str, Any]:
    """A file's language, where what runs it does not tell, and its commands if it is a shell script."""
    source = os.fsdecode(imports.read_source(entry))
    if not language:
        first = re.match(r"#!(.*)", source)
        unmarked = "python" if entry.name.endswith(".py") else "" if "\0" in source else "shell"
        language = max(map(_language, first[1].split() or [""])) if first else unmarked
    try:
        commands = _outlines(bash.Syntax(source.replace("\0", ""))) if language == "shell" else []
    except Error as error:
        raise Error(entry, error, "") from None
    return {"language": language, "commands": commands}


@lru_cache(maxsize=256)
def _joined(folder: str, path: str) -> str:
    return os.path.normpath(os.path.join(folder, path))


def _language(program: str) -> str:
    name = os.path.basename(program)
    return "shell" if bash.SHELL.fullmatch(name) else "python" if bash.is_interpreter(name) and "py" in name else ""


class _ScriptSearch:
    def __init__(self, root: str, memo: Memo) -> None:
        self.root, self.memo = root, memo
        self.seen: Seen = memo.once("seen by commands", dict)
        self.found: set[str] = set()
        self.written: dict[str, tuple[list[str], list[str]]] = {}  # from which files and texts
        self.visited: set[tuple[str, ...]] = set()


class _Shell:
    """Follows a script's variables and its folder, as far as its text tells them."""

    def __init__(self, search: _ScriptSearch, home: str, folders: list[str], callers: tuple[str, ...] = ()) -> None:
        self.search = search
        self.home = home  # the folder of the script's file
        self.folders = folders  # the present one, and then earlier ones, in case a `cd` was not reached
        self.callers = callers  # the files and texts that are being followed, as one may run itself
        self.variables: dict[str, list[str]] = {}

    def run(self, commands: list[Outline]) -> None:
        subshells = {"": self.folders}
        for (subshell,), before, arguments, writes, reads, texts in commands:
            self.folders = subshells.get(subshell) or subshells[max(filter(subshell.startswith, subshells), key=len)]
            self.assign(before)
            if arguments[:1] == ["for"] and len(arguments) > 3:
                self.variables[arguments[1]] = [name for word in arguments[3:] for name in self.matches(word)]
            elif arguments[:1] and arguments[0] in _DECLARING:
                self.assign(arguments)
            elif bash.MARK not in "".join(arguments):
                self.command(arguments, reads, texts)
            else:
                for reading in islice(product(*map(self.readings, arguments)), _READINGS):
                    self.command([word for words in reading for word in words], reads, texts)
            self.write(writes, reads, texts)
            subshells[subshell] = self.folders
        self.folders = subshells[""]

    def assign(self, words: list[str]) -> None:
        for assignment in filter(None, map(bash.ASSIGNMENT.match, words)):
            self.variables[assignment[1]] = self.expand(assignment[2])

    def values(self, name: str) -> list[str]:
        if name in self.variables:
            return self.variables[name]
        return [self.folders[0] if name == "PWD" else os.environ.get(name, bash.COMPUTED)]

    def expand(self, word: str) -> list[str]:
        if bash.MARK not in word:
            return [word]
        parts = [self.values(part) if i % 2 else [part] for i, part in enumerate(bash.EXPANSION.split(word))]
        return ["".join(reading)[:4096] for reading in islice(product(*parts), _READINGS)]

    def readings(self, word: str) -> list[list[str]]:
        """A word that is one variable may hold a path with spaces, or several words."""
        several = bash.EXPANSION.fullmatch(word)
        return [text.split() if several and not self.file(text) else [text] for text in self.expand(word)] or [[]]

    def matches(self, word: str) -> Iterator[str]:
        for text in (text for reading in self.readings(word) for text in reading):
            sources = "*" in text and _SOURCE.search(text)
            yield from sorted(glob.glob(self.paths(text)[0])) if sources else [text]

    def paths(self, word: str) -> list[str]:
        """Where a word may lead, likeliest first. An unknown start is most often the script's folder, or the root."""
        _, unknown, rest = word.rpartition(bash.COMPUTED)
        folders = [self.home, *self.folders, self.search.root] if unknown else self.folders
        rest = rest.lstrip("/") if unknown else os.path.expanduser(rest)
        return [_joined(folder, rest) for folder in folders]

    def file(self, word: str) -> str | None:
        for path in self.paths(word):
            entry = Entry(path, seen=self.search.seen)
            if path in self.search.written or (imports.in_project(self.search.root, entry) and entry.is_file()):
                return path
        return None

    def write(self, words: list[str], files: list[str], texts: list[str]) -> None:
        for name in [text for word in words for text in self.expand(word)]:
            self.search.written[self.paths(name)[0]] = [path for file in files if (path := self.file(file))], texts

    def command(self, words: list[str], reads: list[str], texts: list[str]) -> None:
        name, operands = os.path.basename("".join(words[:1])), [word for word in words[1:] if word[:1] != "-"]
        if name == "popd" or words == ["cd", "-"]:
            self.folders = self.folders[1:] or self.folders
        elif name in ("cd", "pushd") and operands:
            self.folders = [self.paths(operands[0])[0], *self.folders[:9]]
        elif name in ("source", ".") and operands:
            self.script(self.file(operands[0]), "shell", operands[1:], sourced=True)
        elif name == "eval":
            self.code(" ".join(words[1:]), "shell")
        elif words and "/" in words[0] and self.script(self.file(words[0]), "", words[1:]):
            pass
        elif name in _WRITE_ALL:
            self.write(operands, reads, texts)
        elif name in _WRITE_LAST or (name == "sed" and any(word.startswith(("-i", "--in-place")) for word in words)):
            self.write(operands[-1:], operands[:-1], [])
        elif name not in _READ:
            self.launch(words, reads, texts)

    def launch(self, words: list[str], reads: list[str], texts: list[str]) -> None:
        self.write([word for before, word in pairwise(words) if _OUTPUT_OPTION.fullmatch(before)], [], [])
        for index, word in enumerate(words):
            before, rest = words[index - 1] if index else "", words[index + 1 :]
            if bash.ASSIGNMENT.match(word):
                self.assign([word])
            elif before in ("-m", "--module") or (word.startswith("-m") and _language(before) == "python"):
                if self.module(word.removeprefix("-m")):
                    return
            elif bash.is_interpreter(word) or (not index and bash.COMPUTED in word):
                name = os.path.basename(word) if bash.is_interpreter(word) else "python"
                if self.interpreter(name, rest, reads, texts):
                    return
            elif _SOURCE.search(word) or word.startswith(("./", "../")):
                path = self.file(word)
                if not _SOURCE.search(word) and not (path and os.access(path, os.X_OK) and "." not in word[3:]):
                    continue
                # One that follows an option may be that option's value, with the script yet to come.
                if self.script(path, "", rest) and not before.startswith("--"):
                    return

    def interpreter(self, name: str, rest: list[str], reads: list[str], texts: list[str]) -> bool:
        """Whether the arguments that follow its program are that program's own."""
        (kind, index), language = bash.program_source(name, rest), _language(name)
        if kind == "file":
            path = self.file(rest[index]) or self.file(os.path.join(rest[index], "__main__.py"))
            return self.script(path, language, rest[index + 1 :]) or bool(_SOURCE.search(rest[index]))
        if kind == "code":
            self.code(rest[index], language, rest[index + 2 :])
        elif kind == "stdin":
            self.stream([path for word in reads if (path := self.file(word))], texts, language)
        return kind == "code" or "-" in rest

    def stream(self, files: list[str], texts: list[str], language: str) -> None:
        for path in files:
            self.script(path, language, [])
        for text in texts:
            self.code(text, language)

    def python_path(self, first: str) -> list[str]:
        words = (word for value in self.values("PYTHONPATH") for word in value.split(os.pathsep))
        return [first, *(self.paths(word)[0] for word in words if word != bash.COMPUTED)]

    def module(self, name: str) -> bool:
        found = imports.of_module(self.search.root, name, self.python_path(self.folders[0]), self.search.memo)
        self.search.found.update(found)
        return bool(found)

    def code(self, text: str, language: str, arguments: list[str] | None = None) -> None:
        if language == "shell" and text not in self.callers and len(self.callers) < limits.NESTING // 4:
            self.child(text, self.home, arguments or []).run(_outlines(bash.Syntax(text)))
        elif language == "python" and "import" in text:
            text = bash.EXPANSION.sub("_", text).replace(_REFERENCE, "_")
            folders = self.python_path(self.folders[0])
            self.search.found.update(imports.of_code(self.search.root, text, folders, self.search.memo))

    def script(self, path: str | None, language: str, arguments: list[str], *, sourced: bool = False) -> bool:
        """Follow a file that is run, and say whether there is one."""
        search, visit = self.search, (path or "", self.folders[0], *self.values("PYTHONPATH"), *arguments)
        if not path or path in self.callers or visit in search.visited:
            return bool(path)
        search.visited.add(visit)
        if path in search.written:
            self.stream(*search.written[path], language or ("python" if path.endswith(".py") else "shell"))
            return True
        search.found.add(path)
        entry = Entry(path, relative(search.root, path), search.seen)
        read = search.memo.recall(f"script {language}", entry, lambda file: _read(file, language))
        if read["language"] == "python":
            folders = self.python_path(os.path.dirname(path))
            search.found.update(imports.of_source(search.root, path, folders, search.memo))
        child = self.child(path, os.path.dirname(path), arguments)
        child.run(read["commands"])
        if sourced:
            self.folders = child.folders
            self.variables |= {name: value for name, value in child.variables.items() if not name.isdigit()}
        return True

    def child(self, caller: str, home: str, arguments: list[str]) -> _Shell:
        child = _Shell(self.search, home, self.folders, (*self.callers, caller))
        child.variables = {name: value for name, value in self.variables.items() if not name.isdigit()}
        child.variables |= {str(number): [word] for number, word in enumerate(arguments, 1)}
        child.variables[bash.ALL_ARGUMENTS] = [" ".join(arguments)]
        return child
