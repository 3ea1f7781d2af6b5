import ast
import contextlib
import importlib.util
import io
import itertools
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

# The judges run on the CPU, quietly, and never ask a cloud's metadata service for credentials.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["NO_GCE_CHECK"] = "true"
os.environ.pop("CKPTBUILD_CACHE", None)
# The Hub's client overflows on a timeout of more than 24 days, which is how some mirrors are told to wait.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

_buckets = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the files that import what is not installed")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and collection_path.match("test_*.py") and not has_its_imports(collection_path):
        return True


def has_its_imports(path):
    """Whether all that a file imports, at any depth and through the helpers, is installed."""
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    for name in {name.partition(".")[0] for name in names} - {"conftest"}:
        helper = Path(__file__).with_name(f"{name}.py")
        if not (has_its_imports(helper) if helper.exists() else importlib.util.find_spec(name)):
            return False
    return True


def as_from_a_terminal():
    """A job in the background inherits these signals as ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Project:
    """A folder with a manifest, driven through the real command line."""

    def __init__(self, root):
        self.root = Path(root)
        self.root.mkdir(parents=True, exist_ok=True)

    def __truediv__(self, name):
        return self.root / name

    def path(self, name):
        """A path whose folder exists."""
        (self / name).parent.mkdir(parents=True, exist_ok=True)
        return self / name

    def write(self, name, text):
        self.path(name).write_text(textwrap.dedent(text), encoding="utf-8")

    def manifest(self, text):
        self.write("ckptbuild.yaml", text)

    def run(self, *args, code=0):
        """Run `ckptbuild ARGS` in this process, and check its exit code."""
        from ckptbuild.cli import main

        out, err = io.StringIO(), io.StringIO()
        with contextlib.chdir(self.root), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            outcome = Outcome(main([str(arg) for arg in args]), out.getvalue(), err.getvalue())
        assert code is None or outcome.code == code, outcome.out + outcome.err
        return outcome

    def spawn(self, *args, **options):
        """Start `ckptbuild ARGS` as a process of its own."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        options.setdefault("preexec_fn", as_from_a_terminal)
        return subprocess.Popen([sys.executable, "-m", "ckptbuild", *map(str, args)], cwd=self.root, **options)

    def targets(self, *args, code=0):
        """The JSON of a command's targets, by name."""
        return {target["name"]: target for target in self.run(*args, "--json", code=code).json["targets"]}

    def build(self, *args, code=0):
        return self.targets("build", *args, code=code)

    def states(self, *args, code=0):
        return {name: target["state"] for name, target in self.build(*args, code=code).items()}

    def failure(self, *args):
        """The message of the one target that fails."""
        (error,) = (target["error"] for target in self.build(*args, code=1).values() if target["state"] == "failed")
        return error


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture(scope="module")
def browser():
    from pages import program

    path = program("chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def page(browser):
    """An offline tab. The test fails if it loads anything but a page, opens a dialog, or logs an error."""
    tab, events = browser.new_page(offline=True, viewport={"width": 1100, "height": 800}), []
    tab.on("request", lambda request: request.is_navigation_request() or events.append(request.url))
    tab.on("console", lambda message: message.type != "error" or events.append(message.text))
    tab.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    yield tab
    tab.close()
    assert not events


@pytest.fixture(scope="module")
def server():
    from object_store import moto

    with moto() as running:
        yield running


@pytest.fixture
def proxy(server, monkeypatch, tmp_path):
    """Every provider's endpoint is the proxy, and none has a setting of the user's."""
    from object_store import KEY, SECRET, Proxy

    from ckptbuild.storage import remote
    from ckptbuild.storage.remote import buckets, faults

    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "HF_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(remote, "_stores", {})
    monkeypatch.setattr(faults, "PAUSES", (0.01,) * len(faults.PAUSES))
    monkeypatch.setitem(buckets.RETRY, "max_retries", 0)
    with Proxy(server[0]) as proxy:
        settings = {
            **dict.fromkeys(
                ("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT", "HF_ENDPOINT"), proxy.url
            ),
            **dict.fromkeys(("AWS_EC2_METADATA_DISABLED", "GOOGLE_SKIP_SIGNATURE", "AZURE_SKIP_SIGNATURE"), "true"),
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_CONFIG_FILE": tmp_path / "config",
            "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials",
            "HF_HOME": tmp_path / "hf",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        yield proxy


@pytest.fixture
def bucket(server):
    from object_store import Bucket

    return Bucket(server[1], f"bucket{next(_buckets)}")
