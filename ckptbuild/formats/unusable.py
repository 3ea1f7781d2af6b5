"""Files that stand where a checkpoint should, and hold none."""

from typing import NoReturn

from ckptbuild.errors import BadFile
from ckptbuild.storage.entries import Entry


def recognise(entry: Entry, head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs")


def read(entry: Entry) -> NoReturn:
    raise BadFile(f"{entry}: a Git LFS pointer, not the file itself; fetch it with 'git lfs pull'")
