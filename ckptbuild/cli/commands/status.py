"""`ckptbuild status`."""

import argparse

from ckptbuild.api import builds
from ckptbuild.cli.commands import manifest_of
from ckptbuild.cli.display import Display
from ckptbuild.cli.reply import Reply
from ckptbuild.engine.build import compare_with_lock
from ckptbuild.engine.target import Settings

STALE = 3


def run(args: argparse.Namespace) -> Reply:
    manifest = manifest_of(args)
    display = Display(args, list(manifest.targets), fresh_too=True)
    if args.lock_only:
        outcomes = compare_with_lock(manifest, manifest.select(args.targets) if args.targets else None)
        for outcome in outcomes:
            display.finished(outcome)
    else:
        outcomes = builds.run(manifest, args.targets, Settings(dry_run=True), display)
    reply = display.reply(outcomes)
    stale = args.check and any(outcome.state == "stale" for outcome in outcomes)
    return reply._replace(code=reply.code or STALE * stale)
