"""The command line: arguments in, and outcomes drawn as text, JSON or HTML."""

import importlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import chdir, nullcontext
from typing import NoReturn

from ckptbuild.cli.arguments import parse
from ckptbuild.cli.reply import Reply, printable
from ckptbuild.errors import Error

INTERRUPTED = 130


def main(argv: Sequence[str]) -> int:
    """Run one command, and return its exit code."""
    args = None
    try:
        args = parse(argv)
        command = importlib.import_module(f"{__name__}.commands.{args.module}")
        with chdir(args.directory) if args.directory else nullcontext():
            reply: Reply = command.run(args)
    except SystemExit as done:  # --help
        return int(done.code or 0)
    except BrokenPipeError:
        raise
    except (Exception, KeyboardInterrupt) as error:
        if args and args.verbose and isinstance(error, Exception):
            import traceback

            traceback.print_exc()
        reply = _failure(error)
        print(printable(reply.data["error"]), file=sys.stderr)
    if args.json if args else "--json" in argv:
        print(json.dumps(reply.data))
    elif reply.text:
        print(printable(reply.text))
    return reply.code


def _failure(error: BaseException) -> Reply:
    if isinstance(error, KeyboardInterrupt):
        message, code = "interrupted", INTERRUPTED
    elif isinstance(error, Error):
        message, code = str(error), error.exit_code
    elif isinstance(error, OSError):
        message, code = f"{error.filename or 'ckptbuild'}: {error.strerror or error}; put that right and try again", 1
    else:
        message, code = f"a fault in ckptbuild: {error!r}; -v shows where", 1
    return Reply({"targets": [], "error": message}, code=code)


def run() -> NoReturn:
    """The program."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        code = main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # as in `ckptbuild inspect model.pt | head`
        os._exit(1)
    sys.exit(code)
