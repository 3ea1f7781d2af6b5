"""The rule for an average whose method picks its inputs by trying them, as a greedy soup does."""

import math
from typing import Any

from ckptbuild import progress
from ckptbuild.engine.lock import Record
from ckptbuild.engine.target import Build, Context, Input, Rank, Result
from ckptbuild.errors import Error, listing
from ckptbuild.methods.base import Search
from ckptbuild.rules import bases
from ckptbuild.rules.average import Average
from ckptbuild.rules.evaluator import SCORE, Evaluator, Scores
from ckptbuild.runs.member import Member
from ckptbuild.runs.select import Selection
from ckptbuild.storage import digests, durable
from ckptbuild.storage.entries import Entry, verify

_NO_PART_OF_A_SCORE = {*Selection.fields, "from", "sources", "output", "mode", "files"}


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
        evaluator, memo = Evaluator(self, context, "evaluate"), context.memo
        needs, command = evaluator.needs, evaluator.command
        # The mean of one checkpoint is that checkpoint, unless a key changes it.
        plain = not self.options.given.keys() - {*_NO_PART_OF_A_SCORE, "method", "evaluate", "needs", "keep", "publish"}
        recipe = sorted((key, value) for key, value in self.recipe.items() if key not in _NO_PART_OF_A_SCORE)
        terms = [self.rule, recipe, self.environment, [need.digest for need in needs]]
        terms += filter(None, [command.hidden()])

        def action(staged: str) -> Result:
            trials: dict[tuple[int, ...], dict[str, Any]] = {}

            def write(soup: list[int]) -> dict[str, Any]:
                chosen = [*base, *(members[index] for index in soup)]
                return self.run(context, chosen, self.work(context, chosen, form), staged)

            def evaluate(soup: list[int], same: list[str]) -> Scores:
                """`same` gains the other keys under which these scores are known."""
                if plain and len(soup) == 1 and form.name == members[soup[0]].save.facts().format:
                    same.append(evaluator.key(evaluator.content(members[soup[0]].entry.afresh())))
                    if scores := evaluator.known(same[0]):
                        return scores
                write(soup)
                same.append(evaluator.key(digests.of_entry(Entry(staged))))
                scores = evaluator.known(same[-1]) or evaluator.run(staged)
                durable.remove(staged)
                verify(item.entry for item in (*first, *(inputs[index] for index in soup)))
                return scores

            def loss(soup: list[int]) -> float:
                used = (*first, *(inputs[index] for index in soup))
                key = digests.of_value([terms, [(item.topic, item.measured(memo)) for item in used]])
                same: list[str] = []
                if not (scores := evaluator.known(key)):
                    scores = evaluate(soup, same)
                    for other in (key, *same):
                        evaluator.remember(other, scores)
                if len(scores) > 1 and SCORE not in scores:
                    raise Error(f"'evaluate' printed {listing(scores)}", f"print one number, or call one '{SCORE}'")
                score = scores.get(SCORE, next(iter(scores.values())))
                paths = [members[index].entry.label for index in soup]
                trials[tuple(soup)] = {"inputs": paths, "score": score, "kept": False, "key": key}
                return math.inf if score is None else -self.sign * score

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
