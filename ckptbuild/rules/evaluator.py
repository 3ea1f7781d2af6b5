"""Runs a user's evaluation command. Scores are remembered by content: in the lock, the memo and the cache."""

import json
import math
import re
from contextlib import suppress
from functools import cached_property

from ckptbuild.engine.target import Context
from ckptbuild.engine.workspace import CONTENT
from ckptbuild.errors import Error
from ckptbuild.rules.base import Rule
from ckptbuild.rules.command import Invocation
from ckptbuild.rules.needs import files_at
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry

type Scores = dict[str, float | None]  # None for a NaN or an infinity
SCORE = "score"  # the name of a number that is printed alone

_NUMBER = re.compile(r"(?<![\w.])([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|[-+]?inf)(?![\w.])\W*$", re.IGNORECASE)


class Evaluator:
    def __init__(self, rule: Rule, context: Context, key: str) -> None:
        self.context, self.option = context, key
        self.command = command = Invocation(rule, context, key)
        self.needs = [*command.needs, *command.scripts]
        # The same for every target that has this command, these scripts and this data.
        self.judge = digests.of_value(
            [command.script, sorted(str(need.digest) for need in self.needs), command.hidden()]
        )

    def content(self, entry: Entry) -> str:
        """The digest of a checkpoint, which for an output is the one in its record."""
        if entry.exists():
            return self.context.memo.recall(CONTENT, entry, digests.of_entry)
        return str(files_at(self.context, entry).digest)

    def key(self, content: object) -> str:
        return digests.of_value([self.judge, content])

    @cached_property
    def _locked(self) -> dict[str, Scores]:
        lock, found = self.context.workspace.lock, dict[str, Scores]()
        for record in () if self.context.settings.force else [*lock.targets.values(), *lock.retired.values()]:
            rows = (one for row in record["inputs"] for one in (row.get("earlier", {}), row))
            found |= {row["key"]: row["scores"] for row in rows if "scores" in row}
            found |= {trial["key"]: {SCORE: trial["score"]} for trial in record.get("details", {}).get("trials", [])}
        return found

    def known(self, key: str) -> Scores | None:
        settings = self.context.settings
        scores: Scores | None = self.context.memo.get(f"scores {key}") or self._locked.get(key)
        if scores is None and settings.cache and not settings.force:
            from ckptbuild.engine.cache import Cache

            if scores := Cache(settings.cache).scores(key):
                self.context.memo.put(f"scores {key}", scores, {})
        return scores

    def remember(self, key: str, scores: Scores) -> None:
        self.context.memo.put(f"scores {key}", scores, {})
        if location := self.context.settings.cache:
            from ckptbuild.engine.cache import Cache

            Cache(location).keep_scores(key, scores)

    def run(self, path: str) -> Scores:
        printed = self.command.run(path).strip()
        self.command.verify()
        # In "loss 0.3 at step 500" the last number is no score, but a soup's command has always been free to say more.
        if (scores := _parsed(printed.rpartition("\n")[2].strip(), alone=self.option == "run")) is None:
            shown = self.context.workspace.masked(printed).rpartition("\n")[2]  # before it is cut
            raise Error(
                f"'{self.option}' must print a score last, and it printed {shown[-80:]!r}",
                "print only a number on that line, or a JSON object of numbers",
            )
        return {name: float(value) if math.isfinite(value) else None for name, value in scores.items()}


def _parsed(line: str, *, alone: bool) -> dict[str, float] | None:
    if not line.startswith("{"):
        found = _NUMBER.search(line)
        return {SCORE: float(found[1])} if found and (found[1] == line or not alone) else None
    with suppress(ValueError, RecursionError):
        scores: dict[str, float] = json.loads(line, parse_int=float)
        if scores and all(type(value) is float for value in scores.values()):
            return scores
    return None
