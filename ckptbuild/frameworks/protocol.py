"""How a script in this folder is asked, and how it answers.

A script runs as `python -P SCRIPT REQUEST.json RESULT.json` in the project's folder, perhaps under an interpreter that
has no ckptbuild. It makes itself a package to import its neighbours, so that their names never hide a user's modules.
The result is `{"error": line}`, `{"missing": the arguments of extras.missing}`, or
`{"notices": [...], "inputs": [files that it read], "details": {...}}`.
"""

import importlib.util
import json
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

Fields = dict[str, Any]


class Failure(Exception):
    """An error for the user, in one line."""


class Missing(Failure):
    """Holds a module that this interpreter lacks, and the extra that has it."""

    def described(self) -> list[Any]:
        return [*self.args, sys.executable, sys.version_info[:2], bool(importlib.util.find_spec("pip"))]


def line(error: object) -> str:
    return " ".join(str(error).split())[:300]


def require(module: str, extra: str) -> None:
    if not importlib.util.find_spec(module):
        raise Missing(module, extra)


def answer(work: Callable[[Fields], Fields], explain: Callable[[BaseException], str]) -> None:
    """Do the work that was asked for. `explain` words any error that is not a `Failure`."""
    asked, answered = map(Path, sys.argv[1:])
    del sys.argv[1:]  # a user's module may parse them
    try:
        result = work(json.loads(asked.read_bytes()))
    except Missing as error:
        result = {"missing": error.described()}
    except Failure as error:
        if error.__cause__:
            traceback.print_exception(error.__cause__)
        result = {"error": str(error)}
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        result = {"error": explain(error)}
    answered.write_text(json.dumps(result))
