"""Only `formats/` names a format, and only `methods/` a method. The other layers ask what each can do."""

import ast
from pathlib import Path

import pytest

import ckptbuild
from ckptbuild.formats import FORMATS
from ckptbuild.methods import METHODS

PACKAGE = Path(ckptbuild.__file__).parent
# No user's checkpoint is in these: one is ckptbuild's own state, and the other stands for what is not read.
KNOWN = [form for form in FORMATS if form.name not in ("running_sum", "unusable")]
MODULES = {form.module.removeprefix("ckptbuild.formats.").partition(".")[0] for form in KNOWN if form.module}
NAMES = {
    "formats": {text for form in KNOWN for text in (form.name, *form.suffixes, *form.own_suffixes)}
    | {f"ckptbuild.formats.{module}" for module in MODULES},
    "methods": {text for name in METHODS for text in (name, f"ckptbuild.methods.{name}")},
}
FILES = {name for form in FORMATS for name in form.opened_first if "." in name}
# These know other programs: trainers' files, frameworks' loaders, and the manifests that `init` writes for the user.
EXEMPT = ("runs/", "frameworks/", "api/init.py", "api/mergekit.py")
# The same word, for something else.
HOMONYMS = {
    ("extras.py", "tfjs"),
    ("tensors/kernels/pytorch.py", "torch"),
    ("tensors/distance.py", "parts"),
    ("rules/actions/cluster.py", "parts"),
    ("formats/orbax/roles.py", "ema"),
}


def mentioned(path):
    """Its texts, and the modules that it imports, down to the third level."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.Import | ast.ImportFrom):
            start = [node.module or ""] if isinstance(node, ast.ImportFrom) else []
            imported = (".".join([*start, alias.name]).split(".") for alias in node.names)
            yield from (".".join(parts[:3]) for parts in imported if parts[0] == "ckptbuild")


def found(names, within):
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    return {(name, text) for name, path in files.items() if within(name) for text in names & set(mentioned(path))}


@pytest.mark.parametrize("layer", NAMES)
def test_no_other_layer_names_one(layer):
    assert found(NAMES[layer], lambda name: name.startswith(f"{layer}/"))
    assert not found(NAMES[layer], lambda name: not name.startswith((f"{layer}/", *EXEMPT))) - HOMONYMS


def test_the_layers_below_the_formats_know_none_of_their_files():
    assert not found(FILES, lambda name: name.startswith(("engine/", "storage/", "tensors/")))
