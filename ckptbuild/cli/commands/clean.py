"""`ckptbuild clean`."""

import argparse

from ckptbuild.cli.commands import manifest_of
from ckptbuild.cli.display import Display
from ckptbuild.cli.reply import Reply
from ckptbuild.engine.clean import clean


def run(args: argparse.Namespace) -> Reply:
    manifest, display = manifest_of(args), Display(args)
    names = manifest.select(args.targets) if args.targets else []
    cleaned = clean(manifest, names, display.waiting, dry_run=args.dry_run)
    for path in cleaned.kept:
        display.note(f"kept {path}, which was edited by hand")
    for path in cleaned.irreplaceable:
        display.note(f"kept {path}, which cannot be made again; delete it yourself if you are sure")
    text = "\n".join(f"{'would remove' if args.dry_run else 'removed'}  {path}" for path in cleaned.removed)
    return Reply(cleaned._asdict(), "" if args.quiet else text or "nothing to remove")
