"""The Python under which a framework's script runs, and what is installed for it."""

import os
import sys
from collections.abc import Collection
from contextlib import suppress

from ckptbuild.formats.description import InChild
from ckptbuild.options import Options


def find(root: str, options: Options) -> str | None:
    import shutil  # slow to import, as it loads every compressor

    python = os.path.expanduser(options.view(InChild).python or sys.executable)
    return shutil.which(os.path.join(root, python) if os.path.dirname(python) else python)


def versions(root: str, options: Options, packages: Collection[str]) -> dict[str, str]:
    """Of those that are installed, without a build tag such as +cpu. A plan runs no program, so folders are listed."""
    folders = sys.path
    if options.view(InChild).python:
        import glob

        prefix = os.path.dirname(os.path.dirname(find(root, options) or ""))
        patterns = ("lib/python3*/site-packages", "Lib/site-packages") if prefix else ()
        folders = [folder for pattern in patterns for folder in glob.glob(os.path.join(glob.escape(prefix), pattern))]
    found: dict[str, str] = {}
    for folder in filter(None, folders):
        with suppress(OSError):
            for name in sorted(name for name in os.listdir(folder) if name.endswith(".dist-info")):
                package, _, version = name.removesuffix(".dist-info").lower().partition("-")
                if (package := package.removesuffix("_cpu").removesuffix("_gpu")) in packages:
                    found.setdefault(package, version.partition("+")[0])
    return found
