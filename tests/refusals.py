"""Follows the advice of a refusal, as a user would."""

import re


def suggestions(message):
    """The manifest lines that it offers for the source `run`."""
    return re.findall(r"^ +(run: .*)", message, re.MULTILINE)


def paste(project, line):
    """Builds with this line in place of the source's own."""
    text = (project / "ckptbuild.yaml").read_text()
    project.manifest(re.sub(r"(?m)^  run: .*", lambda _: f"  {line}", text))
    return project.build()
