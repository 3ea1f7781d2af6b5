"""`publish`: copies an output to a bucket, so that no part is taken for the whole and nothing foreign is replaced.

A bucket cannot rename. So all that changes is first deleted, and the file that a loader opens first is the last to
return. A receipt beside the copy lists the digests of what ckptbuild put there, or was about to.
"""

import os
from collections.abc import Iterable
from typing import Any

from ckptbuild import progress
from ckptbuild.engine.lock import Record
from ckptbuild.engine.target import Target
from ckptbuild.engine.workspace import Workspace
from ckptbuild.errors import Error, InputChanged, listing
from ckptbuild.storage import digests, durable, entries, trees
from ckptbuild.storage.entries import Entry, store_of

RECEIPT, VERSION = ".ckptbuild-receipt", 1


def upload(workspace: Workspace, target: Target, record: Record, *, overwrite: bool) -> Entry:
    """Returns where the copy is. What is already there is not sent again."""
    output = workspace.entry(record["output"])
    place = _place(workspace, target, output)
    local = _files(output)
    wanted = {name: digests.of_file(file.open()) for name, file in local.items()}
    if workspace.content(output.path) != record["digest"]:
        raise InputChanged(output.label)
    entries.refresh()
    receipt, there = _receipt(place), _files(place)
    unfinished = there.pop(durable.UNFINISHED, None)
    found = {name: _digest(file, receipt, name, wanted) for name, file in there.items()}
    ours = {name for name in there if found[name] in (wanted.get(name, ""), *receipt["digests"].get(name, ()))}
    _check_foreign(target, place, local, there.keys() - ours, overwrite)

    changed = {name for name in local if found.get(name) != wanted[name]}
    going = ours - local.keys()
    if changed or going:
        changed.add(_in_order(target, local)[-1])
        known = {name: [found[name]] for name in ours}
        pending = {name: [*known.pop(name, ()), digest] for name, digest in wanted.items()} | known
        entries.upload_json(place.plus(RECEIPT), receipt | {"digests": pending, "whole": False})
        _replace(target, place, local, there, changed, going)
    if "" not in local and (changed or unfinished):
        store_of(place.path).remove((place / durable.UNFINISHED).path)
    entries.verify([output])
    there = _files(place.afresh())
    if lost := [name for name, file in local.items() if name not in there or _size(there[name]) != _size(file)]:
        raise Error(
            place, f"{listing(lost) or 'it'} changed during the upload", "let one build at a time publish there"
        )
    versions = {name: [_version(there[name]), digest] for name, digest in wanted.items()}
    final = {"digests": {name: [digest] for name, digest in wanted.items()}, "versions": versions, "whole": True}
    if receipt != receipt | final:
        entries.upload_json(place.plus(RECEIPT), receipt | final)
    return place


def is_needed_again(workspace: Workspace, target: Target, record: Record) -> bool:
    """For an output that the lock calls published, and that was just made again.

    An upload of another version may have been killed since. A whole one stays, for this checkout may only be behind.
    """
    if record["digest"].startswith(trees.LINKED):  # the digest does not cover what the links lead to
        return True
    place = _place(workspace, target, workspace.entry(record["output"]))
    try:
        entries.refresh()
        receipt = _receipt(place)
    except (Error, OSError) as error:  # not everyone who builds has the keys
        progress.notice(f"the copy at {place} was not checked ({error})", passing=True)
        return False
    if not receipt.get("whole"):
        return True
    if trees.digest({name: known[-1] for name, known in receipt["digests"].items()}, {}) != record["digest"]:
        progress.notice(f"{place} has since been given another version; -B publishes this one again", passing=True)
    return False


def _place(workspace: Workspace, target: Target, output: Entry) -> Entry:
    url, into = Entry.at(workspace.root, target.publish), target.publish.endswith("/") and output.is_file()
    place = url / output.name if into else url
    for other in (other for other in workspace.targets.values() if other.publish and other is not target):
        within = [other.publish + one.name for one in other.outputs] if other.publish.endswith("/") else []
        if place.path in (other.publish.rstrip("/"), *within):
            raise Error(f"{other.name} is also published to {place}", "give each its own 'publish'")
    return place


def _files(top: Entry) -> dict[str, Entry]:
    return {"": top} if top.is_file() else top.files(lambda entry: entry.name == RECEIPT)


def _receipt(place: Entry) -> dict[str, Any]:
    if not (entry := place.plus(RECEIPT)).exists():
        return {"version": VERSION, "digests": {}, "versions": {}}
    receipt = entry.json()
    if not (type(receipt) is dict and receipt.get("version") == VERSION and receipt.keys() >= {"digests", "versions"}):
        raise Error(entry, f"not a receipt of format version {VERSION}", "upgrade ckptbuild, or delete it")
    return receipt


def _digest(file: Entry, receipt: dict[str, Any], name: str, wanted: dict[str, str]) -> str | None:
    """An object is read only if it may be ours, and is not the version that the receipt describes."""
    version, digest = receipt["versions"].get(name, (None, None))
    if version == _version(file):
        return str(digest)
    return digests.of_file(file.open()) if name in wanted or name in receipt["digests"] else None


def _check_foreign(target: Target, place: Entry, local: dict[str, Entry], foreign: set[str], overwrite: bool) -> None:
    """Others' files may stay beside ours, unless a loader could take them for the weights."""
    if not local:
        raise Error("its output holds no file, so there is nothing to publish", "remove 'publish'")
    suffix = os.path.splitext(max(local, key=lambda name: (not name.endswith(target.indexes), _size(local[name]))))[1]
    if ("" in local and foreign - {""}) or ("" not in local and "" in foreign):
        raise Error(place, "only one of it and the output is a folder", "change 'publish'")
    rivals = sorted(name for name in foreign if name in local or (suffix and name.endswith(suffix) and "/" not in name))
    if rivals and not overwrite:
        taken = listing((str(place / name if name else place) for name in rivals), 3)
        raise Error(f"{taken} is there already, and ckptbuild did not put it there", "move it, or pass --overwrite")
    if others := sorted(foreign - local.keys()):
        progress.notice(f"{place} also holds {listing(others, 3)}, which ckptbuild did not put there", passing=True)


def _replace(
    target: Target, place: Entry, local: dict[str, Entry], there: dict[str, Entry], changed: set[str], going: set[str]
) -> None:
    store, job = store_of(place.path), progress.current()
    if "" in going:  # a file, where a folder is to be
        store.remove(place.path)
    if "" not in local:
        entries.upload_json(place / durable.UNFINISHED, "ckptbuild has not finished copying this folder.")
    for name in reversed(_in_order(target, (going | changed) & there.keys() - {""})):
        store.remove(there[name].path)
    job.total += sum(_size(local[name]) for name in changed)
    for name in _in_order(target, changed):
        store.upload(local[name].path, (place / name if name else place).path)
        job.advance(_size(local[name]))


def _in_order(target: Target, names: Iterable[str]) -> list[str]:
    """The later a loader opens a file, the sooner it is sent."""

    def rank(name: str) -> tuple[bool, bool, bool, int, bool, str]:
        first, exact = target.opened_first, os.path.basename(name) in target.opened_first
        return name.endswith(first), name.endswith(target.indexes), name in first, -name.count("/"), exact, name

    return sorted(names, key=rank)


def _size(file: Entry) -> int:
    return file.stamp.size if file.stamp else 0


def _version(file: Entry) -> str:
    return str(file.stamp and file.stamp.identity)
