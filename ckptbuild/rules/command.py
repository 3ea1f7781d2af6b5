"""The rule for a shell command."""

import os
from collections.abc import Mapping, Sequence

from ckptbuild.engine.target import Context, Input, Plan
from ckptbuild.errors import Error
from ckptbuild.rules.base import Rule
from ckptbuild.rules.needs import needs_of
from ckptbuild.rules.shell import Script
from ckptbuild.runs.member import Source
from ckptbuild.storage.entries import relative

# The keys that hold a command, and the one reference that each supplies itself.
SCRIPTS = {"run": "output", "evaluate": "checkpoint"}


def mentioned(rule: Rule, key: str) -> list[str]:
    """The sources and targets that a command refers to, which it therefore needs."""
    script: Script = rule.options[key]
    return [name for name in script.references() if name != SCRIPTS[key]]


def render(rule: Rule, context: Context, key: str, own: Mapping[str, str], needs: Sequence[Input]) -> str:
    planned = {item.entry.label for item in needs}  # a checkpoint that has arrived since is not in the record

    def paths(name: str) -> list[str]:
        if name in own:
            return [own[name]]
        if isinstance(meaning := rule.names[name], Source):
            return [m.entry.label for m in rule.members(context, name, ordered=False) if m.entry.label in planned]
        return [relative(context.root, context.outputs[target]) for target in meaning]

    script: Script = rule.options[key]
    return script.render(paths)


class Command(Rule):
    kind = "command"

    def plan(self, context: Context) -> Plan:
        needs = needs_of(self, context, mentioned(self, "run"))

        def action(staged: str) -> None:
            from ckptbuild.rules import children

            children.shell(context, render(self, context, "run", {"output": relative(context.root, staged)}, needs))
            if not os.path.exists(staged):
                raise Error("the command wrote nothing at ${output}; have it write its file or folder there")

        return Plan(self.outputs[0], "command", action, needs)
