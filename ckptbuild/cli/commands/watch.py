"""`ckptbuild watch`."""

import argparse
import sys
from collections.abc import Mapping
from typing import NoReturn

from ckptbuild import environment
from ckptbuild.api.watching import watch
from ckptbuild.cli.commands import manifest_of, settings_of
from ckptbuild.cli.display import Display
from ckptbuild.engine.outcome import Outcome
from ckptbuild.errors import TooFew
from ckptbuild.manifest.load import Manifest


class _News(Display):
    """Says only what it has not said already."""

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        self.variables: Mapping[str, str] = {}
        self.said: dict[str, object] = {}
        self.noticed: set[tuple[str, str]] = set()

    def is_news(self, subject: str, state: object) -> bool:
        before, self.said[subject] = self.said.get(subject), state
        return before != state

    def finished(self, outcome: Outcome) -> None:
        if self.bars:
            self.bars.drop(outcome.name)
        made = outcome.state in ("built", "restored")
        outcome.notices = [text for text in outcome.notices if (outcome.name, text) not in self.noticed]
        self.noticed.update((outcome.name, text) for text in outcome.notices)
        if not (self.is_news(outcome.name, outcome.error) or made) or outcome.state == "skipped":
            self.notices(outcome)
        elif isinstance(outcome.cause, TooFew):
            self.note(f"{outcome.name}: waiting: {environment.masked(outcome.cause.problem, self.variables)}")
        else:
            super().finished(outcome)


def run(args: argparse.Namespace) -> NoReturn:
    manifest_of(args).select(args.targets)  # a mistake at the start ends it; a later one waits to be mended
    with _News(args) as news:

        def read() -> Manifest:
            news.variables = (manifest := manifest_of(args)).variables
            return manifest

        news.note("watching; Ctrl-C stops")
        for problem in watch(read, args.targets, settings_of(args), news, args.interval, args.poll):
            if news.is_news("", problem) and problem:
                news.say(problem, sys.stderr)
    raise AssertionError("watching ends only by an interrupt")
