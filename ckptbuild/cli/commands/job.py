"""`ckptbuild average` and `ckptbuild export`."""

import argparse

from ckptbuild.api import builds
from ckptbuild.cli import flags
from ckptbuild.cli.commands import settings_of
from ckptbuild.cli.display import Display
from ckptbuild.cli.reply import Reply
from ckptbuild.manifest import load


def run(args: argparse.Namespace) -> Reply:
    manifest = load.one_shot(args.command, args.paths, args.output, flags.keys_given(args))
    with Display(args, fresh_too=True) as display:
        return display.reply(builds.run(manifest, (), settings_of(args), display))._replace(text="")
