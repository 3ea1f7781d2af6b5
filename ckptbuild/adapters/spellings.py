"""Finds the base's tensor for a name in an adapter.

An adapter names modules as they are in memory. transformers may store them under other names, and a model that was
saved without its head lacks the prefix that it has inside one.
"""

import re
from collections.abc import Collection, Iterable, Mapping

from ckptbuild.tensors import names

# Levels that transformers adds, drops and reorders, and the stored names of the modules that it renames.
_WRAPPERS = re.compile(r"(?<![^.])(model|language_model|module|_orig_mod)\.|(?<=vision_tower\.)vision_model\.")
_RENAMED = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"(?<=\d)\.w1\.": ".gate_proj.",
    r"(?<=\d)\.w2\.": ".down_proj.",
    r"(?<=\d)\.w3\.": ".up_proj.",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    r"^embed_out\.": "lm_head.",
    # ViT and its kin
    r"encoder\.layer\.": "layers.",
    r"attention\.(?:attention\.)?(?:(q)uery|(k)ey|(v)alue)\.": r"attention.\1\2\3_proj.",
    r"attention\.output\.dense\.": "attention.o_proj.",
    r"intermediate\.dense\.": "mlp.fc1.",
    r"(?<=\d\.)output\.dense\.": "mlp.fc2.",
}


def _plain(name: str) -> str:
    return _renamed(_WRAPPERS.sub("", name))


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


class Places:
    """Tries the exact name, then other spellings with one change of prefix for them all, and then `rename`."""

    def __init__(self, stored: Collection[str], wanted: Iterable[str], rename: Mapping[str, str]) -> None:
        self.stored, self.rename = stored, rename
        self.spelled: dict[str, list[str]] = {}
        self.dropped = self.added = ""
        if not (lost := {_plain(name) for name in wanted if name not in stored}):
            return
        for name in stored:
            self.spelled.setdefault(_plain(name), []).append(name)
        lost -= self.spelled.keys()
        changes = {(f"{name.partition('.')[0]}.", "") for name in lost if name.count(".") > 1}
        changes |= {("", f"{name.partition('.')[0]}.") for name in self.spelled}
        found = {change: sum(_changed(name, *change) in self.spelled for name in lost) for change in changes}
        best = [change for change, count in found.items() if count == max(found.values()) > 0]
        if len(best) == 1:
            self.dropped, self.added = best[0]

    def of(self, name: str) -> str | None:
        if name in self.stored:
            return name
        plain = _plain(name)
        found = self.spelled.get(plain) or self.spelled.get(_changed(plain, self.dropped, self.added), [])
        if len(found) == 1:
            return found[0]
        return renamed if (renamed := names.renamed(name, self.rename)) in self.stored else None


class InMemory:
    """The other way round: spells a stored name as the adapter would. `adapted` has the stored names for its own."""

    def __init__(self, adapted: Mapping[str, str]) -> None:
        self.renames = all(_renamed(name) == name for name in adapted)
        self.prefixes: dict[str, str] = {}
        for name, place in adapted.items():
            ours, theirs = name.split("."), (_renamed(place) if self.renames else place).split(".")
            while ours and ours[-1:] == theirs[-1:]:
                del ours[-1], theirs[-1]
            self.prefixes[".".join([*theirs, ""])] = ".".join([*ours, ""])

    def __call__(self, place: str) -> str:
        name = _renamed(place) if self.renames else place
        prefix = max(filter(name.startswith, self.prefixes), key=len, default="")
        return _changed(name, prefix, self.prefixes.get(prefix, ""))


def _changed(name: str, dropped: str, added: str) -> str:
    return added + name.removeprefix(dropped)
