"""`ckptbuild schema`."""

import argparse
import json

from ckptbuild.cli import reference
from ckptbuild.cli.reply import Reply
from ckptbuild.manifest import schema


def run(args: argparse.Namespace) -> Reply:
    if args.markdown:
        return Reply({"text": (text := reference.page())}, text)
    return Reply(schema.whole(), json.dumps(schema.whole(), indent=2))
