"""A project's stored state, and the questions that it answers: which files did ckptbuild write, and from what?"""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache

from ckptbuild import environment
from ckptbuild.engine.ledger import Ledger, Provenance
from ckptbuild.engine.lock import Lock, Record
from ckptbuild.engine.target import Target
from ckptbuild.storage import digests, durable, trees
from ckptbuild.storage.entries import Entry, RealPaths, is_url, relative, resolve
from ckptbuild.storage.memo import Memo

FOLDER = ".ckptbuild"
CONTENT = "content"  # the memo's topic for the digest of a whole file or folder, read through any links
OUTPUT = "output"  # the same, with each link as its text
_COMPANION = re.compile(r"\.(bak\d*|state|state\.conflict)$")


class Home:
    """Where a project keeps its state."""

    def __init__(self, root: str, lock: str, name: str) -> None:
        self.root = root
        self.lock = lock
        self.folder = os.path.join(root, FOLDER)
        stem = os.path.join(self.folder, name)
        self.memo, self.mutex, self.receipt = f"{stem}.memo", f"{stem}.mutex", f"{stem}.valid"
        self.ledger = os.path.join(self.folder, "ledger")

    @contextmanager
    def exclusive(self, waiting: Callable[[], None]) -> Iterator[None]:
        """Hold the mutex. `waiting` is called once if another process has it."""
        durable.make_folder(self.folder)
        with durable.locked(self.mutex, waiting):
            if not os.path.exists(ignore := os.path.join(self.folder, ".gitignore")) or os.path.getsize(ignore) < 2:
                with open(ignore, "wb") as file:
                    file.write(b"*\n")
            for path in (self.lock, self.memo):
                durable.remove(durable.staging_for(path))
            yield


class Project:
    def __init__(
        self,
        home: Home,
        targets: Mapping[str, Target] = {},
        revive: Callable[[Record, Mapping[str, str]], Target | None] = lambda record, values: None,
    ) -> None:
        self.home, self.targets = home, targets
        self.revive = revive  # the rule that made a record, given the values that its paths had, if it is still known
        self.variables: Mapping[str, str] = {}  # all that it takes from the environment
        self.globbed: Collection[str] = ()  # the declarations whose targets depend on which runs are here


class Workspace:
    """The lock, the ledger and the memo, as they are now."""

    def __init__(self, project: Project, *, forgetful: bool = False) -> None:
        home = project.home
        self.project, self.root, self.targets = project, home.root, project.targets
        self.lock = Lock(Entry.at(home.root, home.lock))
        self.ledger = Ledger(home.ledger)
        self.memo = Memo(home.memo, forgetful=forgetful)
        self.real = RealPaths().of
        self.in_output = cache(self._in_output)
        # The target that may write at each real path.
        self.owners = {self.real(one.path): name for name, target in self.targets.items() for one in target.outputs}
        self.real_lock = self.real(home.lock)
        self.locked: dict[str, list[Record]] = {}  # by the output's real path, as the lock was when it was read
        self.final: set[str] = set()  # the targets that this build has found cannot be made again
        self.written: dict[str, set[str]] = {}
        for record in (*self.lock.targets.values(), *self.lock.retired.values()):
            self.locked.setdefault(path := self.real(self.entry(record["output"]).path), []).append(record)
            self.written.setdefault(path, set()).add(record["digest"])
        for label, digest in self.lock.former.items():
            self.written.setdefault(self.real(self.entry(label).path), set()).add(digest)
        self.spellings: dict[str, set[str]] = {}  # the ledger's names for each real path
        self.unnoted = dict(self.locked)  # the records that only the lock has
        for label, lines in self.ledger.lines.items():
            self.spellings.setdefault(path := self.real(resolve(self.root, label)), set()).add(label)
            self.written.setdefault(path, set()).update(noted := {digest for digest, _ in lines})
            self.unnoted[path] = [record for record in self.unnoted.get(path, ()) if record["digest"] not in noted]

    def entry(self, recorded: str) -> Entry:
        """What a path in a record stands for now."""
        return Entry.at(self.root, environment.expand(recorded) if "${" in recorded else recorded)

    def masked(self, text: str) -> str:
        return environment.masked(text, self.project.variables)

    def found(self, path: str, variables: Mapping[str, str]) -> Entry:
        """A file that the manifest does not spell out, such as an import, under a label that holds no value."""
        below = {name: value for name, value in variables.items() if not self.root.startswith(value.rstrip(os.sep))}
        typed = environment.masked(path, {name: value for name, value in below.items() if os.path.isabs(value)})
        return Entry(path, environment.masked(typed if typed[0] == "$" else relative(self.root, path), variables))

    def content(self, path: str) -> str | None:
        """The digest of what is at an output's path now."""
        entry = Entry.at(self.root, path)
        if os.path.islink(path):  # no stamp would tell that it now leads elsewhere
            digest = trees.digest(*trees.contents(entry))
        elif entry.exists():
            digest = self.memo.recall(OUTPUT, entry, lambda top: trees.digest(*trees.contents(top)))
        else:
            return None
        if digest.startswith(trees.LINKED) and digest not in self.wrote(path) and entry.exists():
            with suppress(OSError):  # its files may have been moved, and links left in their places
                if (followed := self.memo.recall(CONTENT, entry, digests.of_entry)) in self.wrote(path):
                    return followed
        return digest

    def wrote(self, path: str) -> set[str]:
        """The digests of what ckptbuild has put at a path."""
        return self.written.get(self.real(path), set())

    def provenances(self, path: str, digest: str | None) -> Iterator[Provenance]:
        """All that is known of what made these bytes at this path."""
        upstream: dict[str, list[str]] = {}
        for output in sorted(self.spellings.get(self.real(path), ())):
            for noted in self.ledger.provenances(output, digest or ""):
                upstream = noted.upstream | upstream
                yield noted
        for record in self.locked.get(self.real(path), ()):
            if record["digest"] == digest:  # the lock has only the latest of each output, so the ledger knows better
                locked = self._provenance(record, self._locked_digest)
                yield locked._replace(upstream=locked.upstream | upstream)

    def _locked_digest(self, output: str) -> str | None:
        return next((record["digest"] for record in self.locked.get(output, ())), None)

    def _provenance(self, record: Record, digest_at: Callable[[str], str | None]) -> Provenance:
        labels = "".join(row["path"] for row in record["inputs"])
        values = {name: os.environ[name] for name in environment.names(labels) if name in os.environ}
        upstream = {}
        for row in record["inputs"]:
            output = self.output_around(self.entry(row["path"]).path)
            if output and (digest := row.get("origin") or digest_at(output)):
                upstream[row["path"]] = [relative(self.root, output), digest]
        return Provenance(record, values, upstream)

    def output_around(self, path: str) -> str | None:
        """The output, past or present, that a path is or lies in."""
        path = "" if is_url(path) else self.real(path)
        while path not in self.written:
            path, name = os.path.split(path)
            if not name:
                return None
        return path

    def claim(self, path: str, record: Record) -> None:
        def own_content(output: str) -> str | None:
            return digest if (digest := self.content(output)) in self.wrote(output) else None

        # The lock is about to change, and would no longer tell which version of an output its followers were made from.
        unnoted, self.unnoted = self.unnoted, {}
        notes = [(place, self._provenance(old, self._locked_digest)) for place in unnoted for old in unnoted[place]]
        notes.append((self.real(path), self._provenance(record, own_content)))
        self.ledger.add(*((relative(self.root, place), provenance) for place, provenance in notes))
        for place, provenance in notes:
            self.spellings.setdefault(place, set()).add(relative(self.root, place))
            self.written.setdefault(place, set()).add(provenance.record["digest"])

    def holding(self, output: str) -> AbstractContextManager[None]:
        """The right to an output's staging folder. Another manifest here has its own mutex, and may share a path."""
        return durable.locked(os.path.join(self.root, FOLDER, f"{digests.of_value(self.real(output))[:16]}.mutex"))

    def sweep(self, output: str) -> None:
        """Remove what a killed build staged. Its children may still be writing there, so this may not succeed yet."""
        if os.path.lexists(litter := durable.staging_for(output)):
            with self.holding(output), suppress(OSError):
                durable.remove(litter)

    def is_own(self, entry: Entry, past: bool = True) -> bool:
        """Whether it is, or lies in, an output, a backup, a running sum, the lock or staging."""
        if is_url(entry.path):
            return False
        path = self.real(entry.path)
        return self._is_output(path, past) or self.in_output(os.path.dirname(path), past)

    def is_derived(self, entry: Entry, folder: str) -> bool:
        """Whether it is ours, and so no checkpoint of a folder. What an earlier job made from elsewhere is one."""
        if not self.is_own(entry):
            return False
        if not folder or self.is_current(entry) or not (output := self.output_around(entry.path)):
            return True
        records = [old.record for old in self.provenances(output, self.content(output))]
        paths = (self.real(self.entry(row["path"]).path) for record in records for row in record["inputs"])
        return not records or any(path.startswith(self.real(folder + os.sep)) for path in paths)

    def is_current(self, entry: Entry) -> bool:
        """The same, leaving aside former outputs and those of other manifests and jobs."""
        return self.is_own(entry, past=False)

    def _in_output(self, folder: str, past: bool) -> bool:
        parent = os.path.dirname(folder)
        return parent != folder and (self._is_output(folder, past) or self.in_output(parent, past))

    def _is_output(self, path: str, past: bool) -> bool:
        if path in self.owners or path == self.real_lock or os.path.basename(path).startswith(FOLDER):
            return True
        if past and path in self.written:  # a trainer may since have taken the name
            return self.content(path) in self.written[path]
        companion = _COMPANION.search(path)
        stem = path[: companion.start()] if companion else ""
        return stem in self.owners or stem in self.written or stem == self.real_lock

    def save(self) -> None:
        # A clone with none of the runs has none of their targets, and must not drop them from the lock.
        absent = {*self.project.globbed} - {name.partition("@")[0] for name in self.targets}
        for name in self.lock.targets.keys() - self.targets.keys():
            if name.partition("@")[0] not in absent:
                self.lock.set(name, None)
        if self.lock.dirty:
            self.lock.forget(lambda output: not os.path.lexists(self.entry(output).path))
        self.lock.save()
        self.memo.save()
        self.ledger.compact()
