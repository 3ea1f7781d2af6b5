"""`ckptbuild report`."""

import argparse
import os
from pathlib import Path

from ckptbuild.api.survey import survey
from ckptbuild.cli.commands import manifest_of
from ckptbuild.cli.reply import Reply
from ckptbuild.cli.report import SIGNATURE, page
from ckptbuild.errors import UsageError
from ckptbuild.manifest.load import Manifest
from ckptbuild.storage import durable
from ckptbuild.storage.prefixes import is_within


def run(args: argparse.Namespace) -> Reply:
    manifest, path = manifest_of(args), os.path.realpath(args.output)
    _check_place(manifest, path, args.output)
    text = page(survey(manifest, args.targets))
    with durable.replacing(path) as staged:
        Path(staged).write_bytes(text.encode())
        _check_place(manifest, path, args.output)  # measuring may have taken minutes
    return Reply({"output": args.output}, "" if args.quiet else f"wrote {args.output}")


def _check_place(manifest: Manifest, path: str, label: str) -> None:
    for name, rule in manifest.targets.items():
        if any(is_within(path, os.path.realpath(output.path)) for output in rule.outputs):
            raise UsageError(label, f"this place belongs to the output of {name}", "name another file with -o")
    if os.path.lexists(path) and not _is_report(path):
        raise UsageError(label, "it exists, and is not an earlier report", "remove it, or name another file with -o")


def _is_report(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE
