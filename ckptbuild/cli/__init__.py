"""The command line: arguments in, and outcomes drawn as text, JSON or HTML."""

import atexit
import importlib
import json
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import chdir, nullcontext
from typing import NoReturn

from ckptbuild.cli.arguments import parse
from ckptbuild.cli.reply import Reply, printable
from ckptbuild.errors import Error

INTERRUPTED = 130
_WINDING_DOWN_SECONDS = 5.0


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


def _stop_on_signals() -> None:
    """Children have sessions of their own, so we must stop them. A repeated Ctrl-C does not cut that short."""
    deaf_until = 0.0

    def interrupt(*_: object) -> None:
        nonlocal deaf_until
        if time.monotonic() >= deaf_until:
            deaf_until = time.monotonic() + _WINDING_DOWN_SECONDS
            raise KeyboardInterrupt

    for number in filter(None, (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", None))):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)


def run() -> NoReturn:
    """The program."""
    code = 1
    atexit.register(lambda: os._exit(code))  # it comes last, and spares the interpreter taking itself apart
    _stop_on_signals()
    try:
        code = main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # as in `ckptbuild inspect model.pt | head`
        os._exit(1)
    sys.stderr.flush()
    sys.exit(code)
