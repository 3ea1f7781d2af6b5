"""`ckptbuild pull`."""

import argparse

from ckptbuild.api import builds
from ckptbuild.cli.commands import manifest_of, settings_of
from ckptbuild.cli.display import Display
from ckptbuild.cli.reply import Reply


def run(args: argparse.Namespace) -> Reply:
    manifest = manifest_of(args)
    with Display(args, list(manifest.targets)) as display:
        return display.reply(builds.restore(manifest, args.targets, settings_of(args), display))
