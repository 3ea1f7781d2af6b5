"""`ckptbuild completion`."""

import argparse
import re

import shtab

from ckptbuild.cli.arguments import whole
from ckptbuild.cli.commands import manifest_of
from ckptbuild.cli.reply import Reply

_ASK = "$(ckptbuild completion targets 2>/dev/null)"
_PREAMBLES = {
    "bash": f'_ckptbuild_targets() {{ compgen -W "{_ASK}" -- "$1"; }}',
    "zsh": f"_ckptbuild_targets() {{ compadd -- {_ASK} }}",
}
_BY_METAVAR = {"TARGET": dict.fromkeys(_PREAMBLES, "_ckptbuild_targets"), "DIR": shtab.DIRECTORY}
_BY_METAVAR |= dict.fromkeys(("FILE", "PATH", "OUT", "RUN", "A", "B", "METRICS", "META", "GIN", "NEEDS"), shtab.FILE)
_WORD = re.compile(r"[\w.@,=+-]+")  # a matrix's values may be anything, and the shell expands what it is given


def run(args: argparse.Namespace) -> Reply:
    if args.shell == "targets":
        names = list(filter(_WORD.fullmatch, manifest_of(args).groups))
        return Reply({"names": names}, "\n".join(names))
    script = shtab.complete(_marked(whole()), args.shell, preamble=_PREAMBLES[args.shell])
    if args.shell == "zsh":  # shtab's form completes only the first of several arguments
        script = re.sub(r'"\(\*\)::?', '"*:', script)
    return Reply({"script": script}, script)


def _marked(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Tell shtab which arguments are paths and targets."""
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                _marked(command)
        elif completer := _BY_METAVAR.get(str(action.metavar or action.dest).upper()):
            vars(action)["complete"] = completer
    return parser
