"""The rule for an average whose method picks its inputs by trying them, as a greedy soup does."""

import math
import re
from typing import Any

from ckptbuild import progress
from ckptbuild.engine.lock import Record
from ckptbuild.engine.target import Build, Context, Input, Rank, Result
from ckptbuild.errors import Error, listing
from ckptbuild.methods.base import Search
from ckptbuild.rules import bases
from ckptbuild.rules.average import Average
from ckptbuild.rules.command import Invocation
from ckptbuild.runs.member import Member
from ckptbuild.runs.select import Selection
from ckptbuild.storage import digests, durable
from ckptbuild.storage.entries import verify

_SCORE = re.compile(r"(?<![\w.])([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|[-+]?inf)(?![\w.])\W*$", re.IGNORECASE)
_NO_PART_OF_A_SCORE = {*Selection.fields, "from", "sources", "output", "mode"}


class Searching(Average):
    method: Search

    def reading(self, context: Context, member: Member, *, newest: bool) -> Input:
        return super().reading(context, member, newest=True)

    def rank(self, record: Record) -> Rank:
        kept = [self.sign * trial["score"] for trial in record.get("details", {}).get("trials", []) if trial["kept"]]
        return Rank(
            [max(kept)] if kept else [], [[row["digest"] for row in record.get("needs", [])], record.get("shell", "")]
        )

    @property
    def sign(self) -> int:
        return -1 if self.method.mode == "min" else 1

    def plan(self, context: Context) -> Build:
        members = self.selection(context, ordered=False)
        base = bases.find(self, context, members)
        output, form = self.destination((base or members)[-1])
        first = [self.input(context, member, form, whole=True, base=True) for member in base]
        inputs = [self.input(context, member, form, whole=True) for member in members]
        command = Invocation(self, context, "evaluate")
        needs, memo = [*command.needs, *command.scripts], context.memo
        recipe = sorted((key, value) for key, value in self.recipe.items() if key not in _NO_PART_OF_A_SCORE)
        terms = [
            self.rule,
            recipe,
            self.environment,
            [need.digest for need in needs],
            *filter(None, [command.hidden()]),
        ]

        def action(staged: str) -> Result:
            record = None if context.settings.force else context.workspace.lock.targets.get(self.name)
            earlier = record.get("details", {}).get("trials", []) if record else []
            known = {trial["key"]: trial["score"] for trial in earlier}
            trials: dict[tuple[int, ...], dict[str, Any]] = {}

            def write(soup: list[int]) -> dict[str, Any]:
                chosen = [*base, *(members[index] for index in soup)]
                return self.run(context, chosen, self.work(context, chosen, form), staged)

            def evaluate(soup: list[int]) -> float | None:
                write(soup)
                printed = command.run(staged).strip()
                durable.remove(staged)
                verify(item.entry for item in (*first, *(inputs[index] for index in soup), *needs))
                if not (found := _SCORE.search(printed.rpartition("\n")[2])):
                    shown = context.workspace.masked(printed).rpartition("\n")[2]  # before it is cut
                    raise Error(f"'evaluate' must print a score last, and it printed {shown[-80:]!r}")
                return float(found[1]) if math.isfinite(float(found[1])) else None

            def loss(soup: list[int]) -> float:
                """Scores are remembered by content: in the lock, and in the memo till then."""
                used = (*first, *(inputs[index] for index in soup))
                key = digests.of_value([terms, [(item.topic, item.measured(memo)) for item in used]])
                if key not in known:
                    (known[key],) = memo.get(f"score {key}") or [evaluate(soup)]
                    memo.put(f"score {key}", [known[key]], {})
                paths = [members[index].entry.label for index in soup]
                trials[tuple(soup)] = {"inputs": paths, "score": known[key], "kept": False, "key": key}
                return math.inf if known[key] is None else -self.sign * known[key]

            kept: list[list[int]] = []
            self.method.search(len(members), loss, kept.append)
            for soup in kept:
                trials[tuple(soup)]["kept"] = True
            progress.notice(f"kept {len(soup)} of {len(members)}: {listing(members[i].entry.name for i in soup)}")
            unused = {"weight": 0.0, "unused": True}
            notes = [{"weight": 1 / len(soup)} if index in soup else unused for index in range(len(inputs))]
            return Result(write(soup) | {"trials": list(trials.values())}, [{}] * len(first) + notes)

        summary = f"{self.recipe['method']} soup from {self.describe(members)}"
        return Build(output, summary, action, [*first, *inputs], needs, hidden=command.hidden())
