"""Optional dependencies, and the command that installs them.

The command names an extra's own packages. ckptbuild is in no index, so one that named it could fetch something else.
"""

import importlib.util
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from ckptbuild.errors import Error

_BELOW = re.compile(r"python_version < .3\.(\d+)")
# What an extra cannot list. The dependencies of tensorflowjs have no build for Python 3.13 or later.
WITHOUT_DEPENDENCIES = {"tfjs": "tensorflowjs==4.22.0"}


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        has_pip = importlib.util.find_spec("pip") is not None
        raise missing(error.name or module, extra, sys.executable, sys.version_info[:2], has_pip) from error
    except ImportError as error:
        if isinstance(error.__cause__, KeyboardInterrupt):  # as pybind11 reports a Ctrl-C
            raise error.__cause__ from None
        raise


def missing(module: str, extra: str, python: str, version: Sequence[int], has_pip: bool) -> Error:
    """The error for an interpreter that lacks a module. One that lacks pip too was most likely made by uv."""
    fact, stated = f"this needs {module}", _requirements(extra)
    if not stated:
        return Error(fact, f"install the packages that pyproject.toml lists for the extra '{extra}'")
    if (below := _BELOW.search(stated[0])) and version[1] >= int(below[1]):
        return Error(
            f"{fact}, which installs on no Python after 3.{int(below[1]) - 1}",
            "set 'python' on the target to an older interpreter",
        )
    installer = [python, "-m", "pip", "install"] if has_pip else ["uv", "pip", "install", "--python", python]
    packages = (f'"{line.partition(";")[0].strip()}"' for line in stated)  # cmd.exe knows only these quotes
    command = " ".join(installer) if sys.platform == "win32" else shlex.join(installer)
    then = f' && {command} --no-deps "{pin}"' if (pin := WITHOUT_DEPENDENCIES.get(extra)) else ""
    return Error(fact, f"run: {command} {' '.join(packages)}{then}")


def _requirements(extra: str) -> list[str]:
    """None in a checkout that was never installed."""
    from importlib import metadata

    stated = (line for found in metadata.distributions(name="ckptbuild") for line in found.requires or ())
    return list(dict.fromkeys(line for line in stated if re.search(f"extra == .{extra}.$", line)))
