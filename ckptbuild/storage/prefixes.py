"""What paths, URLs or lists start with. Python 3.15 deprecates `os.path.commonprefix`."""

import os
from collections.abc import Sequence
from typing import Any, cast


def is_within(path: str, top: str) -> bool:
    """Whether a local path is `top`, or lies in it."""
    return f"{path}{os.sep}".startswith(top + os.sep)


def common_prefix[S: Sequence[Any]](items: Sequence[S]) -> S:
    """The longest start that all share, element by element. It is '' where there are none."""
    if not items:
        return cast(S, "")
    ordered: Sequence[Any] = items
    first, last = min(ordered), max(ordered)
    length = next((index for index, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    return cast(S, first[:length])
