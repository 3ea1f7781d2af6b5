"""`ckptbuild init`."""

import argparse
import shlex

from ckptbuild.api import init
from ckptbuild.cli.display import noticing
from ckptbuild.cli.reply import Reply
from ckptbuild.manifest import load


def run(args: argparse.Namespace) -> Reply:
    with noticing(args) as notices:
        text = init.init(args.file, args.run)
    command = "ckptbuild" if args.file == load.DEFAULT else f"ckptbuild -f {shlex.quote(args.file)}"
    data = {"manifest": args.file, "text": text, "notices": notices}
    return Reply(data, "" if args.quiet else f"wrote {args.file}; to build it, run: {command}")
