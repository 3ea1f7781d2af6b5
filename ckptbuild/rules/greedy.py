"""The rule for a greedy soup: candidates in order of their own score, each kept only if the soup improves."""

import math
import re
from typing import Any

from ckptbuild import progress
from ckptbuild.engine.lock import Record
from ckptbuild.engine.target import Build, Context, Input, Rank, Result
from ckptbuild.errors import Error, listing
from ckptbuild.rules.average import Average
from ckptbuild.rules.command import Invocation
from ckptbuild.runs.member import Member
from ckptbuild.storage import digests, durable
from ckptbuild.storage.entries import verify

_SCORE = re.compile(r"(?<![\w.])([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|[-+]?inf)(?![\w.])\W*$", re.IGNORECASE)
_SELECTION = ("from", "sources", "steps", "every", "best", "last", "at_least", "output", "mode")


class Greedy(Average):
    def check(self) -> None:
        super().check()
        self.require("evaluate", "method greedy")
        self.require("mode", "method greedy")

    def reading(self, context: Context, member: Member, *, newest: bool) -> Input:
        return super().reading(context, member, newest=True)

    def rank(self, record: Record) -> Rank:
        kept = [trial["score"] for trial in record.get("details", {}).get("trials", []) if trial["kept"]]
        judge = [[row["digest"] for row in record.get("needs", [])], record.get("shell", "")]
        return Rank([(min if self.options["mode"] == "min" else max)(kept) * self.sign] if kept else [], judge)

    @property
    def sign(self) -> int:
        return -1 if self.options["mode"] == "min" else 1

    def plan(self, context: Context) -> Build:
        members = self.selection(context, ordered=False)
        output, written_as = self.destination(members[-1])
        inputs = [self.input(context, member, written_as, whole=True) for member in members]
        command = Invocation(self, context, "evaluate")

        def action(staged: str) -> Result:
            search = GreedySearch(self, context, members, inputs, command, written_as, staged)
            soup = search.run()
            search.write(soup)
            progress.notice(f"kept {len(soup)} of {len(members)}: {listing(members[i].entry.name for i in soup)}")
            progress.current().details["trials"] = search.trials
            unused = {"weight": 0.0, "unused": True}
            return Result([{"weight": 1 / len(soup)} if index in soup else unused for index in range(len(inputs))])

        summary, needs = f"greedy soup from {self.describe(members)}", [*command.needs, *command.scripts]
        return Build(output, summary, action, inputs, needs, hidden=command.hidden())


class GreedySearch:
    def __init__(
        self,
        rule: Greedy,
        context: Context,
        members: list[Member],
        inputs: list[Input],
        command: Invocation,
        written_as: str,
        staged: str,
    ) -> None:
        self.rule, self.context, self.members, self.inputs = rule, context, members, inputs
        self.written_as, self.staged, self.command = written_as, staged, command
        self.needs = needs = [*command.needs, *command.scripts]
        recipe = sorted((key, value) for key, value in rule.recipe.items() if key not in _SELECTION)
        self.terms = [
            rule.rule,
            recipe,
            rule.environment,
            [need.digest for need in needs],
            *filter(None, [command.hidden()]),
        ]
        earlier = (
            record.get("details", {}).get("trials", [])
            if (record := context.workspace.lock.targets.get(rule.name))
            else []
        )
        self.known = {} if context.settings.force else {trial["key"]: trial["score"] for trial in earlier}
        self.trials: list[dict[str, Any]] = []

    def run(self) -> list[int]:
        """The indices of the members to keep."""
        alone = [self.score([index]) for index in range(len(self.members))]
        first, *rest = sorted(range(len(alone)), key=lambda index: (alone[index], -index))
        if math.isinf(alone[first]):
            raise Error("'evaluate' gave no finite score for any checkpoint; run it by hand to see why")
        soup, best = [first], alone[first]
        self.trials[first]["kept"] = True
        for index in (index for index in rest if math.isfinite(alone[index])):
            if (loss := self.score(trial := sorted([*soup, index]))) < best:
                soup, best, self.trials[-1]["kept"] = trial, loss, True
        return soup

    def score(self, soup: list[int]) -> float:
        """The score of a soup, as a loss. Scores are remembered by content: in the lock, and in the memo till then."""
        memo = self.context.memo
        key = digests.of_value([self.terms, [(self.inputs[i].topic, self.inputs[i].measured(memo)) for i in soup]])
        if key not in self.known:
            (self.known[key],) = memo.get(f"score {key}") or [self.evaluate(soup)]
            memo.put(f"score {key}", [self.known[key]], {})
        score: float | None = self.known[key]
        paths = [self.members[index].entry.label for index in soup]
        self.trials.append({"inputs": paths, "score": score, "kept": False, "key": key})
        return math.inf if score is None else -self.rule.sign * score

    def write(self, soup: list[int]) -> None:
        members = [self.members[index] for index in soup]
        self.rule.run(self.context, members, self.rule.work(self.context, members, self.written_as), self.staged)

    def evaluate(self, soup: list[int]) -> float | None:
        self.write(soup)
        printed = self.command.run(self.staged).strip()
        durable.remove(self.staged)
        verify(item.entry for item in (*(self.inputs[index] for index in soup), *self.needs))
        last = printed.rpartition("\n")[2]
        if not (found := _SCORE.search(last)):
            shown = self.context.workspace.masked(printed).rpartition("\n")[2]  # before it is cut
            raise Error(f"'evaluate' must print a score last, and it printed {shown[-80:]!r}")
        return float(found[1]) if math.isfinite(float(found[1])) else None
