"""`ckptbuild completion`."""

import argparse

import shtab

from ckptbuild.cli.arguments import whole
from ckptbuild.cli.reply import Reply


def run(args: argparse.Namespace) -> Reply:
    script = shtab.complete(whole(), args.shell)
    return Reply({"script": script}, script)
