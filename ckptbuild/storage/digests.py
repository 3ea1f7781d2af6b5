"""Content digests (XXH3-128) of values, files and folders."""

import json
from collections.abc import Iterable
from typing import Any

from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from ckptbuild import progress
from ckptbuild.storage.base import File
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.threads import Scratch, spread

LEAF = 1 << 20
_RUN = 8  # leaves to a task


def of_bytes(data: bytes) -> str:
    return xxh3_128_hexdigest(data)


def of_value(value: Any) -> str:
    """The digest of anything that JSON can hold."""
    return of_bytes(json.dumps(value).encode())


def of_leaves(hashes: Iterable[bytes]) -> str:
    """A file's digest is the hash of the hashes of each MiB, so that all cores can work on one file."""
    return xxh3_128_hexdigest(b"".join(hashes))


def of_file(file: File) -> str:
    leaves = [b""] * -(-file.size // LEAF)
    job = progress.current()

    def hash_run(first: int, scratch: Scratch) -> None:
        buffer = scratch.take(LEAF)
        for offset in range(first, min(first + _RUN * LEAF, file.size), LEAF):
            leaf = buffer[: file.size - offset]
            file.read_into(leaf, offset)
            leaves[offset // LEAF] = xxh3_128_digest(leaf)
        job.advance(0)

    file.expect(0, file.size)
    runs = range(0, file.size, _RUN * LEAF)
    spread(runs, hash_run, len(runs))
    return of_leaves(leaves)


def of_files(entry: Entry) -> dict[str, str]:
    """The digest of each file in a folder by its name there, or of a single file under ''."""
    files = entry.files() if entry.is_folder() else {"": entry}
    return {name: of_file(file.open()) for name, file in files.items()}


def of_listing(files: dict[str, str]) -> str:
    return files.get("") or of_value(sorted(files.items()))


def of_entry(entry: Entry) -> str:
    """The digest of a file, or of the names and contents of a folder's files."""
    return of_listing(of_files(entry))
