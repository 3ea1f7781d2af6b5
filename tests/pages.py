"""What the tests of the report, the graph and the CI summary share: outside programs, and awkward names."""

import shutil

import pytest

# Each means something in HTML, DOT, Mermaid or Markdown.
AWKWARD = [
    "<img src=x onerror=alert(1)>",
    '"]; n0 -> n0 [label="x',
    "&lt; &amp; #35; #quot;",
    "`a` **b** _c_ ~~d~~ $$e$$",
    "back\\slash \\N \\| end\\",
    "a | b (c) {d} %% 'e' --> end",
    "@someone #1 :tada: www.example.invalid fa:fa-car",
    "two\nlines",
    "模型 é",
]


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH; scripts/setup-programs installs it")
