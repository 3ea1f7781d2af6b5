"""The project's files that some Python imports, found by reading it."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ckptbuild import limits
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.memo import Memo

_INSTALLED = {"site-packages", "dist-packages", "node_modules"}
_STATEMENT = re.compile(rb"(?:^|;)[ \t]*((?:from[ \t]+[\w.]+[ \t]+)?import[ \t]*(?:\([^()]*\)|[^;\n]*))", re.M)

# The modules that a source imports, relative ones with their leading dots, and the folders that it adds to sys.path.
type Parsed = list[list[str]]


def in_project(root: str, entry: Entry) -> bool:
    """Whether a path is below the root, and no part of an installed package or a virtual environment."""
    if not entry.path.startswith(os.path.join(root, "")):
        return False
    while len((entry := entry.parent).path) > len(root):
        if entry.name in _INSTALLED or (entry / "pyvenv.cfg").exists() or (entry / "conda-meta").exists():
            return False
    return True


def read_source(entry: Entry) -> bytes:
    file = entry.open()
    return file.read(0, min(file.size, limits.SCRIPT_BYTES))


def of_module(root: str, name: str, folders: Sequence[str], memo: Memo) -> list[str]:
    """What `python -m` runs."""
    return of_source(root, [[f"{name}.__main__"], []], folders, memo)


def of_code(root: str, code: str, folders: Sequence[str], memo: Memo) -> list[str]:
    source = os.fsencode(code)
    key = f"imports of code {_sha256(source)}"  # the code may hold a secret
    if (parsed := memo.get(key)) is None:
        memo.put(key, parsed := _parse(source), {})
    return of_source(root, parsed, folders, memo)


def of_source(root: str, start: str | Parsed, folders: Sequence[str], memo: Memo) -> list[str]:
    """`start` is a file's path, or what some code that is in no file imports."""

    def compute(top: Entry) -> list[str]:
        search = _ImportSearch(top, [*folders, root, os.path.join(root, "src")], memo)
        return search.run(start, None) if isinstance(start, str) else search.run(os.path.join(folders[0], "-"), start)

    where = "\0".join([str(start), *folders])
    return memo.once(where, lambda: memo.recall(f"imported {_sha256(os.fsencode(where))}", Entry(root), compute))


class _ImportSearch:
    """It looks only at names that a folder lists, so that its result rests on few stamps."""

    def __init__(self, root: Entry, folders: list[str], memo: Memo) -> None:
        self.root, self.folders, self.memo = root, folders, memo
        self.listings: dict[str, set[str]] = {}

    def entry(self, path: str) -> Entry:
        return Entry(path, seen=self.root.seen)

    def names(self, folder: str) -> set[str]:
        if folder not in self.listings:
            self.listings[folder] = set()
            with suppress(OSError):  # Python too passes over a folder that it cannot list
                self.listings[folder].update(self.entry(folder).names())
        return self.listings[folder]

    def run(self, start: str, parsed: Parsed | None) -> list[str]:
        found, waiting = set(), [start]
        while waiting:
            path = waiting.pop()
            if path in found:
                continue
            if not parsed:
                found.add(path)
                parsed = self.memo.recall("imports", self.entry(path), lambda file: _parse(read_source(file)))
            (modules, added), parsed = parsed, None
            above = _ancestors(path, self.root.path)
            self.folders += {os.path.normpath(os.path.join(a, b)) for a in above for b in added} - {*self.folders}
            for module in modules:
                name = module.lstrip(".")
                dots = len(module) - len(name)
                for folder in above[dots - 1 : dots] if dots else self.folders:
                    waiting += self.files(folder, name, relative=bool(dots))
        return sorted(found)

    def files(self, folder: str, name: str, *, relative: bool) -> Iterator[str]:
        """A module's file, and those of the packages above it. The name may go on to something inside the module."""
        wanted = [(folder, "__init__.py")] if relative else []
        for part in name.split("."):
            wanted.append((folder, f"{part}.py"))
            if part not in self.names(folder):
                break
            folder = os.path.join(folder, part)
            wanted.append((folder, "__init__.py"))
        for path in (os.path.join(*pair) for pair in wanted if pair[1] in self.names(pair[0])):
            if in_project(self.root.path, Entry(path)) and self.entry(path).is_file():
                yield path


def _ancestors(path: str, root: str) -> list[str]:
    found = [os.path.dirname(path)]
    while len(found[-1]) > len(root):
        found.append(os.path.dirname(found[-1]))
    return found


def _parse(source: bytes) -> Parsed:
    import ast

    def tree(text: bytes) -> ast.AST | None:
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
        return None

    def strings(node: ast.AST) -> list[str]:
        found = [inner for inner in ast.walk(node) if isinstance(inner, ast.Constant)]
        found.sort(key=lambda inner: (inner.lineno, inner.col_offset))
        return [inner.value for inner in found if isinstance(inner.value, str) and "\0" not in inner.value]

    # What is a syntax error here may be none to a newer Python, so its import statements are then read one by one.
    trees = [whole] if (whole := tree(source)) else filter(None, map(tree, _STATEMENT.findall(source)))
    modules: list[str] = []
    added: list[str] = []
    for node in (node for one in trees for node in ast.walk(one)):
        match node:
            case ast.Import():
                modules += [alias.name for alias in node.names]
            case ast.ImportFrom():
                package = "." * node.level + (f"{node.module}." if node.module else "")
                modules += [package + alias.name for alias in node.names]
            case ast.Assign(targets=[ast.Name("__all__")]):  # `import *` loads the modules that it lists
                modules += [f".{name}" for name in strings(node.value)]
            case ast.Call(ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"), [name, *_]):
                modules += strings(name) if isinstance(name, ast.Constant) else []
            case ast.Call(ast.Attribute(ast.Attribute(ast.Name("sys"), "path"), "insert" | "append")):
                added.append("/".join(strings(node)).lstrip("/"))
    return [sorted(set(modules)), added]


def _sha256(data: bytes) -> str:
    import hashlib  # slow to import, and most commands run no Python

    return hashlib.sha256(data).hexdigest()
