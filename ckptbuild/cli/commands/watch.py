"""`ckptbuild watch`."""

import argparse
import sys
from typing import NoReturn

from ckptbuild.api.watching import watch
from ckptbuild.cli.commands import manifest_of, settings_of
from ckptbuild.cli.display import Display
from ckptbuild.engine.outcome import Outcome
from ckptbuild.errors import TooFew


class _News(Display):
    """Says only what it has not said already."""

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        self.said: dict[str, object] = {}

    def is_news(self, subject: str, state: object) -> bool:
        before, self.said[subject] = self.said.get(subject), state
        return before != state

    def finished(self, outcome: Outcome) -> None:
        if self.bars:
            self.bars.drop(outcome.name)
        made = outcome.state in ("built", "restored")
        if not (self.is_news(outcome.name, (outcome.error, outcome.notices)) or made) or outcome.state == "skipped":
            return
        if isinstance(outcome.cause, TooFew):
            self.note(f"{outcome.name}: waiting: {str(outcome.cause).split(';')[0]}")
        else:
            super().finished(outcome)


def run(args: argparse.Namespace) -> NoReturn:
    manifest_of(args).select(args.targets)  # a mistake at the start ends it; a later one waits to be mended
    with _News(args) as news:
        news.note("watching; Ctrl-C stops")
        for result in watch(lambda: manifest_of(args), args.targets, settings_of(args), news, args.interval, args.poll):
            problem = None if isinstance(result, list) else str(result)
            if news.is_news("", problem) and problem:
                news.say(problem, sys.stderr)
    raise AssertionError("watching ends only by an interrupt")
