"""`ckptbuild cache prune`."""

import argparse

from ckptbuild.api.builds import cache_location
from ckptbuild.cli.reply import Reply, size_text
from ckptbuild.engine.cache import Cache
from ckptbuild.errors import UsageError


def run(args: argparse.Namespace) -> Reply:
    if not (location := cache_location(args.cache)):
        raise UsageError("no cache is named", "pass --cache DIR, or set CKPTBUILD_CACHE")
    pruned = Cache(location).prune(args.max_size)
    text = f"removed {pruned.removed} files ({size_text(pruned.freed)}); the cache holds {size_text(pruned.size)}"
    return Reply(pruned._asdict(), "" if args.quiet else text)
