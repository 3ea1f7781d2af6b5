"""The notices of a command that builds no target."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from ckptbuild.cli.display import Display
from ckptbuild.progress import Progress


@contextmanager
def noticing(args: argparse.Namespace) -> Iterator[list[str]]:
    """Gather them, and print them at the end."""
    progress = Progress()
    try:
        with progress.active():
            yield progress.notices
    finally:
        for notice in progress.notices:
            Display(args).note(notice)
