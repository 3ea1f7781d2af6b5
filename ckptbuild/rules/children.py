"""Child processes: users' commands, and the scripts that need a framework. They stop when the build does."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

import ckptbuild
from ckptbuild import extras, progress
from ckptbuild.engine.target import Context, Result
from ckptbuild.errors import Error
from ckptbuild.formats.description import InChild
from ckptbuild.options import Options
from ckptbuild.rules import interpreters
from ckptbuild.rules.shell import Rendered

_TAIL_LINES, _TAIL_BYTES = 20, 1 << 16
_GRACE_SECONDS = 2.0
# A child may want the whole GPU, so only `-j` lets several run at once.
_alone = threading.Lock()


def shell(context: Context, command: Rendered) -> str:
    """Run a user's command in the project's folder. Returns the end of what it printed."""
    bash = shutil.which("bash")
    if not bash:
        raise Error("commands need bash, which is not on the PATH", "install it")
    with tempfile.TemporaryFile() as values:
        values.write(command.stdin)
        values.seek(0)
        code, printed, log = _run(context, [bash, "-e", "-o", "pipefail", "-c", command], values)
    if code:
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        raise Error(f"the command {how}" + (log and f":{log}"))
    return printed


def framework(context: Context, script: str, options: Options, **request: Any) -> Result:
    """Run one of the scripts in `frameworks/`."""
    if not (python := interpreters.find(context.root, options)):
        named = options.view(InChild).python
        raise Error(f"python: there is no interpreter '{named}'", "give its path, relative to the manifest")
    path = os.path.join(os.path.dirname(ckptbuild.__file__), "frameworks", f"{script}.py")
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = (os.path.join(folder, name) for name in ("request.json", "result.json"))
        with open(asked, "w", encoding="utf-8") as file:
            json.dump({"options": dict(options.given), **request}, file)
        code, _, log = _run(context, [python, "-P", path, asked, answered])
        result: dict[str, Any] = {"error": f"{os.path.basename(python)} ended with code {code}"}
        with suppress(FileNotFoundError, ValueError), open(answered, "rb") as answer:
            result = json.load(answer)
    if "missing" in result:
        raise extras.missing(*result["missing"])
    if "error" in result:
        raise Error(result["error"] + log)
    if "no_runtime" in result:
        remedy = extras.missing(*result["no_runtime"])
        progress.notice(f"the converted model was not checked: {remedy.fact}")
        progress.notice(f"to check it, {remedy.remedy}", passing=True)  # this machine's paths stay out of the lock
    for text in result.get("notices", []):
        progress.notice(text)
    return Result(result.get("details", {}), discovered=result.get("inputs", []))


def _run(
    context: Context, arguments: Sequence[str], stdin: IO[bytes] | int = subprocess.DEVNULL
) -> tuple[int, str, str]:
    """The exit code, the end of stdout, and the end of both streams as lines to follow a message."""
    job = progress.current()
    with _turn(context), tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        child = subprocess.Popen(
            arguments, cwd=context.root, stdin=stdin, stdout=out, stderr=err, start_new_session=True
        )
        try:
            waiter = threading.Thread(target=child.wait)
            waiter.start()
            while waiter.is_alive():
                job.advance(0)
                waiter.join(0.05)
        except BaseException:
            _stop(child)
            raise
        printed, complained = _tail(out), _tail(err)
    lines = context.workspace.masked(printed + complained).splitlines()
    if context.settings.verbose and lines:
        progress.notice("it printed:" + "".join(f"\n    {line}" for line in lines), passing=True)
    shown = [] if context.settings.verbose else lines[-_TAIL_LINES:]
    return child.returncode, printed, "".join(f"\n    {line}" for line in shown)


@contextmanager
def _turn(context: Context) -> Iterator[None]:
    if context.settings.jobs:
        yield
        return
    with _alone:
        progress.current().advance(0)
        yield


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Ask its whole process group to end, and then insist."""
    if sys.platform == "win32":
        child.kill()
    else:
        for request in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(child.pid, request)
                child.wait(_GRACE_SECONDS)


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
    text = file.read().decode(errors="replace")
    return text if text.endswith("\n") or not text else text + "\n"
