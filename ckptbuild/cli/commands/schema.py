"""`ckptbuild schema`."""

import argparse
import json

from ckptbuild.cli.reply import Reply
from ckptbuild.manifest import schema


def run(args: argparse.Namespace) -> Reply:
    return Reply(schema.load(), json.dumps(schema.load(), indent=2))
