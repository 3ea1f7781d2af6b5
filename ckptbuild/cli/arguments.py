"""The commands and their flags."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from ckptbuild.cli import flags
from ckptbuild.errors import UsageError
from ckptbuild.manifest import load, schema
from ckptbuild.manifest.document import Document, scalar
from ckptbuild.options import size_in_bytes
from ckptbuild.version import __version__


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(self.prog, message, f"see '{self.prog} --help'")


def _checked(name: str, convert: Callable[[str], Any], valid: Callable[[Any], object]) -> Callable[[str], Any]:
    def check(text: str) -> Any:
        if not valid(value := convert(text)):
            raise ValueError
        return value

    check.__name__ = name  # argparse says "invalid NAME value"
    return check


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=VALUE")
    if value[:1] + value[-1:] in ("[]", "{}", "''", '""'):
        return name, Document(f"--set {name}", value).value
    return name, value if scalar(value) is None else scalar(value)


def _common(parser: Parser) -> None:
    add = parser.add_argument_group("options for every command").add_argument
    add("-f", "--file", default=load.DEFAULT, help=f"the manifest (default: {load.DEFAULT})")
    add("-C", "--directory", metavar="DIR", type=_checked("folder", str, os.path.isdir), help="run in this folder")
    add("--set", metavar="NAME=VALUE", type=_assignment, action="append", default=[], help="override a variable")
    add("-q", "--quiet", action="store_true", help="print only errors")
    add("-v", "--verbose", action="store_true", help="show fresh targets, children's output and tracebacks")
    add("--json", action="store_true", help="print one JSON object")


def _targets(parser: Parser) -> None:
    parser.add_argument("targets", metavar="TARGET", nargs="*", help="default: all")


def _summary(parser: Parser) -> None:
    parser.add_argument("--summary", metavar="FILE", help="append a Markdown summary, as for a CI job's page")


def _dry_run(parser: Parser) -> None:
    parser.add_argument("-n", "--dry-run", action="store_true", help="say what would be done, and change nothing")


def _cache(parser: Parser) -> None:
    parser.add_argument("--cache", metavar="DIR", help="a shared cache, in a folder or at a URL (or CKPTBUILD_CACHE)")


def _building(parser: Parser) -> None:
    add = parser.add_argument
    add("-B", "--force", action="store_true", help="hash and build again, whatever is recorded")
    add("--overwrite", action="store_true", help="replace files that ckptbuild did not write")
    add("--scheduler", metavar="ADDRESS", help="run averages and exports on this Dask cluster")
    _cache(parser)


def _graph_building(parser: Parser) -> None:
    device = _checked("device", str, lambda text: re.match(schema.keys("average")["device"]["pattern"], text))
    add = parser.add_argument
    add("-j", "--jobs", metavar="N", type=_checked("count", int, lambda n: n > 0), help="targets to build at once")
    add("--device", type=device, help="cpu, cuda, cuda:N or auto, for every average")


def _build(parser: Parser) -> None:
    parser.add_argument("-k", "--keep-going", action="store_true", help="build what does not depend on a failure")


def _status(parser: Parser) -> None:
    parser.add_argument("--check", action="store_true", help="exit with 3 if anything is stale")
    parser.add_argument("--lock-only", action="store_true", help="compare only the recipes with the lock")


def _watch(parser: Parser) -> None:
    seconds = _checked("seconds", float, lambda n: 0 < n < 1e6)
    parser.add_argument("--poll", action="store_true", help="use no file events, as on a network filesystem")
    parser.add_argument("--interval", metavar="SECONDS", type=seconds, default=2.0, help="between looks (default: 2)")


def _inspect(parser: Parser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint, or a run")


def _diff(parser: Parser) -> None:
    parser.add_argument("first", metavar="A")
    parser.add_argument("second", metavar="B")
    parser.add_argument("--key", help="the dotted path of the weights to compare")


def _init(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="?", help="the trainer's folder (default: look for one)")


def _graph(parser: Parser) -> None:
    parser.add_argument("--format", choices=("tree", "dot", "mermaid"), default="tree")


def _report(parser: Parser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", default="ckptbuild-report.html", help="default: %(default)s")


def _prune(parser: Parser) -> None:
    parser.add_argument("action", choices=["prune"])
    parser.add_argument(
        "--max-size", metavar="SIZE", type=_checked("size", size_in_bytes, bool), required=True, help="such as 50GB"
    )


def _schema(parser: Parser) -> None:
    parser.add_argument("--markdown", action="store_true", help="print the reference of its keys instead")


def _completion(parser: Parser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "targets"), help="'targets' lists names, for the scripts")


class Subcommand(NamedTuple):
    module: str  # in `commands/`
    purpose: str
    arguments: Sequence[Callable[[Parser], None]]
    examples: Sequence[str]


COMMANDS = {
    "build": Subcommand(
        "build",
        "build what is stale (the default)",
        [_targets, _dry_run, _build, _graph_building, _building, _summary],
        ["", "last5 --set dir=runs/exp2", "-k -j 4 --cache ~/.cache/ckptbuild"],
    ),
    "status": Subcommand(
        "status", "say what is stale and why", [_targets, _status, _summary], ["status", "status --check --lock-only"]
    ),
    "watch": Subcommand(
        "watch",
        "build again as checkpoints arrive",
        [_targets, _watch, _graph_building, _building],
        ["watch", "watch --poll --interval 30"],
    ),
    "average": Subcommand(
        "job",
        "average checkpoints, with no manifest",
        [flags.average, _dry_run, _building],
        [
            "average runs/exp1 --last 5 -o last5",
            "average a.pt b.pt --method weighted --weights 0.7,0.3 -o mix.pt",
            "average runs/exp1 --best count=3,metric=eval_loss,mode=min -o best3",
        ],
    ),
    "export": Subcommand(
        "job",
        "export one checkpoint, with no manifest",
        [flags.export, _dry_run, _building],
        [
            "export last.ckpt --dtype bfloat16 -o model.safetensors",
            "export train/ --format tfjs --quantize uint8 -o web",
        ],
    ),
    "inspect": Subcommand(
        "inspect",
        "show a checkpoint's tensors, or a run's checkpoints",
        [_inspect],
        ["inspect runs/exp1", "inspect model.pt"],
    ),
    "diff": Subcommand(
        "diff", "show how two checkpoints differ", [_diff], ["diff runs/exp1/checkpoint-600 build/last5"]
    ),
    "init": Subcommand("init", "write a first manifest for a run", [_init], ["init runs/exp1"]),
    "graph": Subcommand(
        "graph", "draw the graph", [_targets, _graph], ["graph", "graph --format dot | dot -Tsvg > graph.svg"]
    ),
    "report": Subcommand(
        "report", "write one HTML page about the build", [_targets, _report], ["report -o report.html"]
    ),
    "clean": Subcommand(
        "clean", "remove the outputs that ckptbuild wrote", [_targets, _dry_run], ["clean", "clean -n last5"]
    ),
    "cache": Subcommand(
        "cache", "prune the shared cache", [_prune, _cache], ["cache prune --max-size 50GB --cache ~/.cache/ckptbuild"]
    ),
    "schema": Subcommand("schema", "print the manifest's JSON schema", [_schema], ["schema > ckptbuild.schema.json"]),
    "completion": Subcommand(
        "completion", "print a shell's completion script", [_completion], ["completion bash >> ~/.bash_completion"]
    ),
}
_TAKE_VALUES = (
    "-f",
    "--file",
    "-C",
    "--directory",
    "--set",
    "-j",
    "--jobs",
    "--device",
    "--cache",
    "--scheduler",
    "--summary",
)


def _examples(lines: Sequence[str]) -> str:
    return "examples:" + "".join(f"\n  ckptbuild {line}".rstrip() for line in lines)


def _furnish(parser: Parser, name: str) -> Parser:
    command = COMMANDS[name]
    parser.description, parser.epilog = command.purpose, _examples(command.examples)
    for add in (*command.arguments, _common):
        add(parser)
    parser.set_defaults(command=name, module=command.module)
    return parser


def whole() -> Parser:
    """The parser of every command, for help and completion. A run makes only the one that it needs."""
    examples = _examples(["init runs/exp1", "", "average runs/exp1 --last 5 -o last5", "build --help"])
    parser = Parser(prog="ckptbuild", description="Make for model checkpoints.", epilog=examples)
    parser.add_argument("--version", action="version", version=f"ckptbuild {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, command in COMMANDS.items():
        _furnish(commands.add_parser(name, help=command.purpose), name)
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The command may follow flags, and is `build` if the first word is no command's name."""
    words = (
        index
        for index, word in enumerate(argv)
        if word[:1] != "-" and (not index or argv[index - 1] not in _TAKE_VALUES)
    )
    first = next(words, None)
    if first is not None and argv[first] in COMMANDS:
        name, argv = argv[first], [*argv[:first], *argv[first + 1 :]]
    else:
        name = "build"
        if asked := {"-h", "--help", "--version"}.intersection(argv):
            whole().parse_args(sorted(asked))
    if COMMANDS[name].module == "job":
        argv = list(flags.unambiguous(name, argv))
    return _furnish(Parser(prog=f"ckptbuild {name}"), name).parse_intermixed_args(argv)
