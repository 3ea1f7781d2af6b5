"""What a command hands back, and the wording that commands share."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckptbuild.engine.outcome import Outcome

URGENCY = ("failed", "skipped", "stale", "built", "restored", "fresh")  # what a long list shows first
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Reply(NamedTuple):
    data: dict[str, Any]  # printed under --json
    text: str = ""  # printed otherwise
    code: int = 0


def printable(text: str) -> str:
    """Names come from users' files, and must not steer the terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def clipped(text: str, most: int) -> str:
    """Without its middle, since names tend to differ at the end."""
    return text if len(text) <= most else f"{text[: (most - 1) // 2]}…{text[-(most // 2) :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def measured(outcome: Outcome) -> list[str]:
    """How far a target's output is from its input, where the build measured that."""
    found = []
    if quantization := outcome.details.get("quantization"):
        found.append(f"worst error {quantization['worst_error']:.3g}")
    if (difference := outcome.details.get("prediction_error")) is not None:
        found.append(f"largest difference {difference:.2g}")
    return found


def tally(outcomes: Sequence[Outcome]) -> str:
    counts = Counter[str](outcome.state for outcome in outcomes)
    states = ("built", "restored", "stale", "fresh", "failed", "skipped")
    return ", ".join(f"{counts[state]} {state}" for state in states if counts[state]) or "no targets"


def ranking(outcome: Outcome, most: int | None) -> list[list[str]]:
    """An evaluation's best candidates under a header. The best plain checkpoint is among them, to compare with."""
    rows, plain = outcome.scores, {row["path"] for row in outcome.inputs}
    names = list(dict.fromkeys(name for row in rows for name in row))
    places = list(range(len(rows)))[:most]
    places += [place for place, row in enumerate(rows) if row["candidate"] in plain][:1]

    def cell(value: object) -> str:
        return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else one_line(str(value))

    body = [[str(place + 1), *(cell(rows[place].get(name)) for name in names)] for place in sorted(set(places))]
    return [["rank", *map(one_line, names)], *body]


def table(rows: Sequence[Sequence[str]]) -> str:
    """Rows of equal length, in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(w) for cell, w in zip(row, widths, strict=True) if w).rstrip() for row in rows
    )
