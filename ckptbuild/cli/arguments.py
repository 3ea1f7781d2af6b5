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


class _NoChecks:
    def __getattr__(self, name: str) -> Callable[..., str]:
        return lambda *_, **__: ""


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(self.prog, message, f"see '{self.prog} --help'")

    def _get_validation_formatter(self) -> _NoChecks:
        """To try out each argument's help, argparse would import what colours and wraps it, at every start."""
        return _NoChecks()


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


class Subcommand(NamedTuple):
    module: str  # in `commands/`
    purpose: str
    arguments: Sequence[Callable[[Any], object]]  # each adds to a parser
    examples: Sequence[str]


def _argument(*names: str, **options: Any) -> Callable[[Any], object]:
    return lambda parser: parser.add_argument(*names, **options)


def _switch(*names: str, help: str) -> Callable[[Any], object]:
    return _argument(*names, action="store_true", help=help)


_folder = _checked("folder", str, os.path.isdir)
_count = _checked("count", int, lambda n: n > 0)
_seconds = _checked("seconds", float, lambda n: 0 < n < 1e6)
_size = _checked("size", size_in_bytes, bool)
_device = _checked("device", str, lambda text: re.match(schema.keys("average")["device"]["pattern"], text))

_COMMON = [
    _argument("-f", "--file", default=load.DEFAULT, help=f"the manifest (default: {load.DEFAULT})"),
    _argument("-C", "--directory", metavar="DIR", type=_folder, help="run in this folder"),
    _argument("--set", metavar="NAME=VALUE", type=_assignment, action="append", default=[], help="override a variable"),
    _switch("-q", "--quiet", help="print only errors"),
    _switch("-v", "--verbose", help="show fresh targets, children's output and tracebacks"),
    _switch("--json", help="print one JSON object"),
]
_TARGETS = _argument("targets", metavar="TARGET", nargs="*", help="default: all")
_SUMMARY = _argument("--summary", metavar="FILE", help="append a Markdown summary, as for a CI job's page")
_DRY_RUN = _switch("-n", "--dry-run", help="say what would be done, and change nothing")
_KEEP_GOING = _switch("-k", "--keep-going", help="build what does not depend on a failure")
_CACHE = _argument("--cache", metavar="DIR", help="a shared cache, in a folder or at a URL (or CKPTBUILD_CACHE)")
_OVERWRITE = _switch("--overwrite", help="replace files that ckptbuild did not write")
_BUILDING = [
    _switch("-B", "--force", help="hash and build again, whatever is recorded"),
    _OVERWRITE,
    _argument("--scheduler", metavar="ADDRESS", help="run averages and exports on this Dask cluster"),
    _CACHE,
]
_GRAPH_BUILDING = [
    _argument("-j", "--jobs", metavar="N", type=_count, help="targets to build at once"),
    _argument("--device", type=_device, help="cpu, cuda, cuda:N or auto, for every average"),
    *_BUILDING,
]
_CHECK = _switch("--check", help="exit with 3 if anything is stale")
_LOCK_ONLY = _switch("--lock-only", help="compare the lock with the recipes, and only the inputs that are here")
_POLL = _switch("--poll", help="use no file events, as on a network filesystem")
_INTERVAL = _argument("--interval", metavar="SECONDS", type=_seconds, default=2.0, help="between looks (default: 2)")
_PATH = _argument("path", metavar="PATH", help="a checkpoint, or a run")
_PAIR = [_argument("first", metavar="A"), _argument("second", metavar="B")]
_KEY = _argument("--key", help="the dotted path of the weights to compare")
_RUN = _argument(
    "run", metavar="RUN", nargs="?", help="the trainer's folder, or a mergekit config (default: look for one)"
)
_DRAWING = _argument("--format", choices=("tree", "dot", "mermaid"), default="tree")
_PAGE = _argument("-o", "--output", metavar="FILE", default="ckptbuild-report.html", help="default: %(default)s")
_PRUNE = _argument("action", choices=["prune"])
_MAX_SIZE = _argument("--max-size", metavar="SIZE", type=_size, required=True, help="such as 50GB")
_MARKDOWN = _switch("--markdown", help="print the reference of its keys instead")
_SHELL = _argument("shell", choices=("bash", "zsh", "targets"), help="'targets' lists names, for the scripts")

COMMANDS = {
    "build": Subcommand(
        "build",
        "build what is stale (the default)",
        [_TARGETS, _DRY_RUN, _KEEP_GOING, *_GRAPH_BUILDING, _SUMMARY],
        ["", "last5 --set dir=runs/exp2", "-k -j 4 --cache ~/.cache/ckptbuild"],
    ),
    "status": Subcommand(
        "status",
        "say what is stale and why",
        [_TARGETS, _CHECK, _LOCK_ONLY, _SUMMARY],
        ["status", "status --check --lock-only"],
    ),
    "pull": Subcommand(
        "pull",
        "restore the outputs that the lock names from the cache",
        [_TARGETS, _CACHE, _OVERWRITE, _SUMMARY],
        ["pull --cache s3://team/cache", "pull ship"],
    ),
    "watch": Subcommand(
        "watch",
        "build again as checkpoints arrive",
        [_TARGETS, _POLL, _INTERVAL, *_GRAPH_BUILDING],
        ["watch", "watch --poll --interval 30"],
    ),
    "average": Subcommand(
        "job",
        "average checkpoints, with no manifest",
        [flags.average, _DRY_RUN, *_BUILDING],
        [
            "average runs/exp1 --last 5 -o last5",
            "average a.pt b.pt --method weighted --weights 0.7,0.3 -o mix.pt",
            "average runs/exp1 --best count=3,metric=eval_loss,mode=min -o best3",
        ],
    ),
    "export": Subcommand(
        "job",
        "export one checkpoint, with no manifest",
        [flags.export, _DRY_RUN, *_BUILDING],
        [
            "export last.ckpt --dtype bfloat16 -o model.safetensors",
            "export train/ --format tfjs --quantize uint8 -o web",
        ],
    ),
    "inspect": Subcommand(
        "inspect",
        "show a checkpoint's tensors, or a run's checkpoints",
        [_PATH],
        ["inspect runs/exp1", "inspect model.pt"],
    ),
    "diff": Subcommand(
        "diff", "show how two checkpoints differ", [*_PAIR, _KEY], ["diff runs/exp1/checkpoint-600 build/last5"]
    ),
    "init": Subcommand("init", "write a first manifest for a run", [_RUN], ["init runs/exp1", "init merge.yml"]),
    "graph": Subcommand(
        "graph", "draw the graph", [_TARGETS, _DRAWING], ["graph", "graph --format dot | dot -Tsvg > graph.svg"]
    ),
    "report": Subcommand("report", "write one HTML page about the build", [_TARGETS, _PAGE], ["report -o report.html"]),
    "clean": Subcommand(
        "clean", "remove the outputs that ckptbuild wrote", [_TARGETS, _DRY_RUN], ["clean", "clean -n last5"]
    ),
    "cache": Subcommand(
        "cache",
        "prune the shared cache",
        [_PRUNE, _MAX_SIZE, _CACHE],
        ["cache prune --max-size 50GB --cache ~/.cache/ckptbuild"],
    ),
    "schema": Subcommand("schema", "print the manifest's JSON schema", [_MARKDOWN], ["schema > ckptbuild.schema.json"]),
    "completion": Subcommand(
        "completion", "print a shell's completion script", [_SHELL], ["completion bash >> ~/.bash_completion"]
    ),
}
_TAKE_VALUES = {"-f", "--file", "-C", "--directory", "--set"}
_TAKE_VALUES |= {"-j", "--jobs", "--device", "--cache", "--scheduler", "--summary"}


def _examples(lines: Sequence[str]) -> str:
    return "examples:" + "".join(f"\n  ckptbuild {line}".rstrip() for line in lines)


def _furnish(parser: Parser, name: str) -> Parser:
    command = COMMANDS[name]
    parser.description, parser.epilog = command.purpose, _examples(command.examples)
    for add in command.arguments:
        add(parser)
    common = parser.add_argument_group("options for every command")
    for add in _COMMON:
        add(common)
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
        argv = flags.unambiguous(name, argv)
    return _furnish(Parser(prog=f"ckptbuild {name}"), name).parse_intermixed_args(argv)
