"""Makes what a command wrote in staging fit to be moved to its place."""

import os
import shutil
import stat

from ckptbuild.errors import Error, listing
from ckptbuild.storage import trees
from ckptbuild.storage.prefixes import is_within


def prepare(staged: str, output: str) -> None:
    folder, name = os.path.split(staged)
    if beside := sorted(set(os.listdir(folder)) - {name}):
        raise Error(
            f"the command wrote {listing(beside)} beside ${{output}}, and only ${{output}} is published",
            "make ${output} a folder and write everything in it, or remove what is not needed",
        )
    if not os.path.lexists(staged):
        raise Error("the command wrote nothing at ${output}", "have it write its file or folder there")
    for inner, status in list(trees.walk(staged)):
        path = trees.path_of(staged, inner)
        if stat.S_ISLNK(status.st_mode):
            _redirect(path, staged, output, inner)
        elif stat.S_ISREG(status.st_mode) and status.st_nlink > 1:  # it would change along with its other name
            os.replace(shutil.copy2(path, f"{staged}.copy"), path)
        elif not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            raise Error(f"{trees.path_of('${output}', inner)} is no file, folder or link", "have the command remove it")


def _redirect(link: str, staged: str, output: str, inner: str) -> None:
    """Have a link lead from its final place to where it leads now, unless it was written for that place."""
    text = os.readlink(link)
    here, there = (
        os.path.join(os.path.realpath(os.path.dirname(top)), os.path.basename(top)) for top in (staged, output)
    )
    final = os.path.dirname(trees.path_of(there, inner))
    goal = os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(link)), text))
    if not os.path.exists(link):
        goal = os.path.normpath(os.path.join(final, text))
        if not os.path.exists(here + goal.removeprefix(there) if is_within(goal, there) else goal):
            raise Error(f"{trees.path_of('${output}', inner)} is a link that leads nowhere", "make it with 'ln -sr'")
    elif not os.path.isabs(text) or is_within(goal, here):
        os.unlink(link)
        os.symlink(os.path.relpath(there + goal.removeprefix(here) if is_within(goal, here) else goal, final), link)
