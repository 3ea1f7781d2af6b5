"""The advice for a missing extra."""

import shlex
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from ckptbuild import extras

STATED = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.fixture
def stated(monkeypatch):
    monkeypatch.setattr(extras, "_requirements", STATED.get)


@pytest.mark.parametrize("extra", STATED)
@pytest.mark.parametrize(
    ("has_pip", "installer"),
    [(True, "'/a b/python' -m pip install "), (False, "uv pip install --python '/a b/python' ")],
)
def test_it_names_the_extras_own_packages_for_that_interpreter(extra, has_pip, installer, stated):
    before, _, packages = extras.missing("module", extra, "/a b/python", (3, 14), has_pip).remedy.partition(installer)
    assert before == "run: " and "ckptbuild" not in packages
    packages, _, then = packages.partition(" && ")
    assert then == (f'{installer}--no-deps "tensorflowjs==4.22.0"' if extra == "tfjs" else "")
    assert shlex.split(packages) == [line.partition(";")[0] for line in STATED[extra]]


def test_the_installed_metadata_gives_the_packages():
    assert {Requirement(line).name for line in extras._requirements("tfjs")} == {"tensorflow", "numpy"}


@pytest.mark.parametrize("extra", ["tensorflow", "tfjs", "onnx", "tflite"])
def test_a_python_that_is_too_new_gets_no_command_that_would_fail(extra, stated):
    assert extras.missing("module", extra, "python", (3, 14), True).remedy.startswith("run: ")
    assert "no Python after 3.14; set 'python'" in str(extras.missing("module", extra, "python", (3, 15), True))


@pytest.mark.parametrize("extra", ["tensorflow", "tfjs", "tflite"])
def test_tensorflow_gets_no_numpy_that_it_fails_with(extra):
    (numpy,) = (found for found in map(Requirement, STATED[extra]) if found.name == "numpy")
    assert "2.6.0" not in numpy.specifier


def test_an_interrupt_that_a_compiled_module_reports_as_a_failed_import_still_interrupts(tmp_path, monkeypatch):
    (tmp_path / "compiled.py").write_text("raise ImportError('initialization failed') from KeyboardInterrupt()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        extras.require("compiled", "orbax")
