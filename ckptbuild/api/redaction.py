"""Takes out of a text what should not leave this machine: values from the environment, credentials, and its folder."""

import os
import re
from collections.abc import Iterable

from ckptbuild.rules.base import Rule
from ckptbuild.storage.entries import Entry

_SHORTEST = 4  # a shorter value is no secret, and would be found inside other words and numbers
_URL = re.compile(r"(\w://)(?:[^/\s]*@)?([^\s?]*)(?:\?\S*[^\s:;,])?")


class Redaction:
    """`Rule.public` does this for one path. A message may hold several, and those of other targets."""

    def __init__(self, root: str, rules: Iterable[Rule]) -> None:
        self.stand_ins = {root + os.sep: ""} if root.strip(os.sep) else {}
        for name, value in sorted({pair for rule in rules for pair in rule.variables.items()}):
            spellings = (value.rstrip("/"), Entry.at(root, value).label)
            self.stand_ins |= {spelling: f"${{env.{name}}}" for spelling in spellings if len(spelling) >= _SHORTEST}
        longest_first = sorted(self.stand_ins, key=len, reverse=True)
        self.pattern = re.compile("|".join([r"\$\{env\.\w+\}", *map(re.escape, longest_first)]))

    def __call__(self, text: str) -> str:
        return _URL.sub(r"\1\2", self.pattern.sub(lambda found: self.stand_ins.get(found[0], found[0]), text))
