"""The scripts that a command runs, and the project's files that they import, are found without running anything."""

import os
import subprocess
import sys

import pytest

from ckptbuild.rules.scripts import named_files
from ckptbuild.rules.shell import Reference, Script
from ckptbuild.storage import memo as memos
from ckptbuild.storage.memo import Memo

FILES = {
    "x.py": "import os, net",
    "net.py": "",
    "other.py": "",
    "x.js": "",
    "data.csv": "",
    "x.sh": "# python other.py\npython x.py\n",
    "tool": "#!/usr/bin/env python3\nimport net",
    "wrap.sh": 'exec "$@"',
    "loop.sh": 'bash loop.sh more "$@"; A="eval \\$A"; eval $A',
    "env.sh": "export PYTHONPATH=lib:$PYTHONPATH",
    "lib/deep.py": "",
    "sub/x.py": "import near",
    "sub/near.py": "",
    "sub/run.sh": 'HERE="$(cd "$(dirname "$0")" && pwd)"\n"${PYTHON:-python}" "$HERE/x.py"',
    "sub/up.sh": 'cd "$(dirname "$0")/.."\npython x.py',
    "pkg/__init__.py": "",
    "pkg/__main__.py": "from . import cli",
    "pkg/cli.py": "",
    "pkg/unused.py": "",
    ".venv/pyvenv.cfg": "",
    ".venv/bin/python": "",
    ".venv/bin/activate": "",
    "vendor/site-packages/torch.py": "",
}
X, SUB, PKG = "x.py net.py", "sub/x.py sub/near.py", "pkg/__init__.py pkg/__main__.py pkg/cli.py"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755)


def found(root, *pieces, memo=None):
    paths = named_files(str(root), Script(pieces), memo or Memo())
    assert paths == sorted(paths)
    return {os.path.relpath(path, root) for path in paths}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("project"), FILES)
    return folder


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("python x.py data.csv other.py", X),
        ("A=1 python3.12 -u -W ignore 'x.py' > log 2>&1", X),
        (". .venv/bin/activate && .venv/bin/python x.py", X),
        ("uv run --with numpy x.py", X),
        ("torchrun --nproc-per-node 2 x.py other.py", X),
        ("accelerate launch --config_file ./data.csv x.py", X),
        ("launcher --config other.py x.py", f"other.py {X}"),
        ("python -m torch.distributed.run x.py", X),
        ("score=$(timeout 9 python x.py | tail -1)", X),
        ("if ! python - < x.py; then :; fi", X),
        ("S=x; python $S.py", X),
        ('CMD="python x.py"; $CMD', X),
        ("for s in x.py oth*.py; do python $s; done", f"other.py {X}"),
        ("bash -ec 'python x.py'", X),
        ("python -m pkg other.py", PKG),
        ("python -mpkg", PKG),
        ("torchrun -m pkg.cli", "pkg/__init__.py pkg/cli.py"),
        ("python pkg", PKG),
        ("bash x.sh", f"x.sh {X}"),
        ("bash -o pipefail x.sh", f"x.sh {X}"),
        ("source x.sh", f"x.sh {X}"),
        ("./x.sh", f"x.sh {X}"),
        ("./tool x.py", "tool net.py"),
        ("nice ./tool", "tool net.py"),
        ("python tool", "tool net.py"),
        ("node x.js", "x.js"),
        ("bash wrap.sh python -m pkg", f"wrap.sh {PKG}"),
        ("bash loop.sh", "loop.sh"),
        ("cd sub && python x.py", SUB),
        ("(cd sub; python x.py); python x.py", f"{SUB} {X}"),
        ("pushd sub; popd; python x.py", X),
        ("sub/run.sh", f"sub/run.sh {SUB}"),
        ("bash sub/up.sh", f"sub/up.sh {X}"),
        ("PYTHONPATH=lib:vendor/site-packages python -c 'import deep, torch'", "lib/deep.py"),
        ("env PYTHONPATH=$PWD/lib python -m deep", "lib/deep.py"),
        (". env.sh; python -m deep", "env.sh lib/deep.py"),
        ("python - other.py <<END\nimport x\nprint($N)\nEND", X),
        ("cat <<'END' | python\nimport x\nEND", X),
        ("cat > other.py <<END\nimport x\nEND\npython other.py", X),
        ("cp x.py other.py; python other.py", X),
        ("echo > net.py; python x.py", "x.py"),
        ("echo >> x.sh; bash x.sh", ""),
        ("generate -o other.py; echo | tee x.js; node x.js", ""),
        ("cat x.py data.csv; wc -l x.sh; sort ./data.csv # python x.py", ""),
        ("python missing.py other.py; python ../x.py; /bin/true", ""),
    ],
)
def test_what_a_command_runs(root, command, files):
    assert found(root, command) == set(files.split())


def test_names_come_through_values_but_not_through_references(root):
    assert found(root, ["python", "-u"], " ", ["sub"], "/x.py ", Reference("output")) == set(SUB.split())
    assert found(root, "python ", Reference("made"), "/x.py") == set()
    assert found(root, "python -c 'import net; print(\"", Reference("a"), '", ', ["b", "c"], ")'") == {"net.py"}


def test_the_imports_are_those_that_python_loads(tmp_path):
    files = {
        "bin/main.py": "import near, a.b.c as c\nfrom a.star import *\ndef f():\n    import late\nf()\n"
        "import sys, pathlib, importlib\nsys.path.append(str(pathlib.Path(__file__).parents[1] / 'extra'))\n"
        "import added\nimportlib.import_module('space.named')\n'\\d'",
        "bin/near.py": "import near",
        "late.py": "",
        "extra/added.py": "",
        "space/named.py": "",
        "space/unused.py": "",
        "src/a/__init__.py": "",
        "src/a/up.py": "thing = 1",
        "src/a/late.py": "",
        "src/a/b/__init__.py": "",
        "src/a/b/c.py": "from ..up import thing\nfrom . import d",
        "src/a/b/d.py": "",
        "src/a/star/__init__.py": "__all__ = ['listed']",
        "src/a/star/listed.py": "",
    }
    files["bin/main.py"] += "\nfor m in list(sys.modules.values()): print(getattr(m, '__file__', ''))"
    write(tmp_path, files)
    environment = {"PYTHONPATH": f"{tmp_path}:{tmp_path}/src"}
    printed = subprocess.check_output([sys.executable, "-BS", tmp_path / "bin/main.py"], env=environment, text=True)
    loaded = {os.path.relpath(line, tmp_path) for line in printed.splitlines() if line.startswith(str(tmp_path))}
    assert found(tmp_path, "python bin/main.py") == loaded == set(files) - {"space/unused.py", "src/a/late.py"}


def test_a_file_with_a_syntax_error_counts_with_its_imports(tmp_path):
    write(tmp_path, {"x.py": "def (:\n    from a import (\n b)\n\0", "a/b.py": ""})
    assert found(tmp_path, "python x.py") == {"x.py", "a/b.py"}


def test_what_is_remembered_is_not_parsed_again_and_follows_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(memos, "SETTLING_NS", -(10**12))
    root, command = tmp_path / "project", "bash x.sh; python -c 'import later'"
    write(root, FILES)
    memo = Memo(str(tmp_path / "memo"))
    assert found(root, command, memo=memo) == {"x.sh", "x.py", "net.py"}
    memo.save()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "ast", None)
        memo = Memo(memo.path)
        assert found(root, command, memo=memo) == {"x.sh", "x.py", "net.py"}
    assert not memo.dirty
    write(root, {"later.py": "", "net.py": "import other"})
    assert found(root, command, memo=memo) == {"x.sh", "x.py", "net.py", "later.py", "other.py"}
