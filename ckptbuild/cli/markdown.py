"""A build's outcomes as GitHub's Markdown, for a CI job's page."""

import re
from collections.abc import Iterator, Sequence

from ckptbuild.cli.reply import URGENCY, clipped, measured, one_line, printable, ranking, size_text, tally
from ckptbuild.engine.outcome import Outcome
from ckptbuild.errors import listing

# GitHub drops a summary of over 1 MiB.
_ROWS, _CELL = 200, 300
_RANKED = 20
_ERRORS, _ERROR = 20, 4000
_PLAIN = re.compile(r"[A-Za-z0-9 ,.'()-]*")


def append(path: str, outcomes: Sequence[Outcome]) -> None:
    with open(path, "a", encoding="utf-8") as file:
        file.write("".join(f"{line}\n" for line in _lines(outcomes)))


def _lines(outcomes: Sequence[Outcome]) -> Iterator[str]:
    yield from ("", f"### ckptbuild: {tally(outcomes)}", "")
    ranked = sorted(outcomes, key=lambda outcome: URGENCY.index(outcome.state))
    if ranked:
        yield "| target | state | what | output | size | time | why |"
        yield "| --- | --- | --- | --- | ---: | ---: | --- |"
        yield from (f"| {' | '.join(_cells(outcome))} |" for outcome in ranked[:_ROWS])
    if ranked[_ROWS:]:
        yield from ("", f"Not listed: {tally(ranked[_ROWS:])}.")
    for outcome in [outcome for outcome in ranked if outcome.scores][:_ERRORS]:
        header, *rows = ranking(outcome, _RANKED)
        yield from ("", f"Scores of {_code(outcome.name)}:", "", f"| {' | '.join(map(_text, header))} |")
        yield from ("| --- " * len(header) + "|", *(f"| {' | '.join(map(_text, row))} |" for row in rows))
    said = [f"{one.name}: {text}" for one in ranked for text in (one.error, *one.notices) if text]
    for text in said[:_ERRORS]:
        fence = _fence(text := clipped(printable(text), _ERROR), 3)
        yield from ("", fence, text, fence)
    if said[_ERRORS:]:
        yield from ("", f"The log has {len(said) - _ERRORS} more messages.")


def _cells(outcome: Outcome) -> list[str]:
    what = ", ".join([outcome.summary, *measured(outcome)])
    return [
        _code(outcome.name),
        "**failed**" if outcome.state == "failed" else outcome.state,
        _text(what),
        _code(outcome.output) if outcome.output else "",
        "" if outcome.size is None else size_text(outcome.size),
        f"{outcome.seconds:.1f} s" if outcome.state in ("built", "restored") else "",
        _text(listing(outcome.reasons, 3)),
    ]


def _text(text: str) -> str:
    """GitHub finds mentions, emoji and links even in escaped text, so all but plain words are written as code."""
    return clipped(text, _CELL) if _PLAIN.fullmatch(text) and "www." not in text.lower() else _code(text)


def _code(text: str) -> str:
    text = clipped(one_line(text), _CELL).replace("|", "\\|")
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _fence(text: str, least: int) -> str:
    """More backticks than the text has in a row."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
