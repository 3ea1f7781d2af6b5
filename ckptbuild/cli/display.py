"""A build as it goes: a line for each target, and on a terminal a bar for each that is being built."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self, TextIO

from ckptbuild.cli.reply import Reply, measured, printable, ranking, size_text, table, tally
from ckptbuild.engine.outcome import Listener, Outcome
from ckptbuild.errors import listing
from ckptbuild.progress import Progress

if TYPE_CHECKING:
    from ckptbuild.cli.bars import Bars

_RANKED = 10  # candidates in an evaluation's table


def line(outcome: Outcome, width: int = 0) -> str:
    cells = [f"{outcome.state:5}", outcome.name.ljust(width), outcome.summary, outcome.output or ""]
    if outcome.state in ("built", "restored"):
        cells += [size_text(outcome.size or 0), f"{outcome.seconds:.1f} s"]
        cells += measured(outcome)
    if outcome.published:
        cells.append(f"published to {outcome.published}")
    if outcome.reasons:
        cells.append(f"({listing(outcome.reasons, 3)})")
    return "  ".join(filter(None, cells))


class Display(Listener):
    def __init__(self, args: argparse.Namespace, names: Sequence[str] = (), *, fresh_too: bool = False) -> None:
        self.args = args
        self.width = min(max(map(len, names), default=0), 24)
        self.fresh_too = fresh_too or args.verbose
        self.bars: Bars | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        if self.bars:
            self.bars.stop()

    def say(self, text: str, stream: TextIO) -> None:
        if self.bars:
            self.bars.stop()
        print(printable(text), file=stream, flush=True)
        if self.bars and self.bars.jobs:
            self.bars.start()

    def note(self, text: str) -> None:
        if not self.args.quiet:
            self.say(text, sys.stderr)

    def waiting(self) -> None:
        self.note("another build is running here; waiting for it")

    def started(self, name: str, progress: Progress) -> None:
        if sys.stderr.isatty() and not self.args.quiet:
            from ckptbuild.cli.bars import Bars

            self.bars = self.bars or Bars()
            self.bars.follow(name, progress)

    def notices(self, outcome: Outcome) -> None:
        for notice in outcome.notices:
            if self.args.verbose or notice not in outcome.recalled:
                self.note(f"{outcome.name}: {notice}")

    def finished(self, outcome: Outcome) -> None:
        if self.bars:
            self.bars.drop(outcome.name)
        self.notices(outcome)
        if outcome.error:
            self.say(f"{outcome.name}: {outcome.error}", sys.stderr)
        elif not self.args.quiet and (outcome.state != "fresh" or outcome.published or self.fresh_too):
            self.say(line(outcome, self.width), sys.stderr if self.args.json else sys.stdout)
        if outcome.scores and not self.args.quiet and (outcome.state != "fresh" or self.args.verbose):
            lines = table(ranking(outcome, None if self.args.verbose else _RANKED)).splitlines()
            self.say("\n".join(f"    {one}" for one in lines), sys.stderr if self.args.json else sys.stdout)

    def reply(self, outcomes: Sequence[Outcome]) -> Reply:
        if summary := getattr(self.args, "summary", None):
            from ckptbuild.cli import markdown

            markdown.append(summary, outcomes)
        failed = any(outcome.state == "failed" for outcome in outcomes)
        data = {"targets": [outcome.as_json() for outcome in outcomes if self.args.json]}
        return Reply(data, "" if self.args.quiet else tally(outcomes), int(failed))


@contextmanager
def noticing(args: argparse.Namespace) -> Iterator[list[str]]:
    """Gather the notices of a command that builds no target, and print them at the end."""
    progress = Progress()
    try:
        with progress.active():
            yield progress.notices
    finally:
        for notice in progress.notices:
            Display(args).note(notice)
