"""Values stay text in the corners of the shell's syntax. The judge is bash."""

import subprocess

import pytest

from ckptbuild.errors import Error
from ckptbuild.rules.shell import Reference, Script

AWKWARD = ["it's", 'a "b"', "x; touch ran", "$(touch ran)", "`touch ran`", "a\\", "a\nEND\ntouch ran"]


def printed(folder, template, value):
    before, after = template.split("@")
    command = Script([before, Reference("v"), after]).render(lambda name: [value])
    done = subprocess.run(["bash", "-ec", command], cwd=folder, capture_output=True, text=True, check=True)
    assert not list(folder.iterdir())
    return done.stdout


@pytest.mark.parametrize(
    "prelude",
    [
        ": <<END\nit's here\nEND\n",
        ": <<-'END' # it's a comment\n\t\" (\n\tEND\n",
        ": <<A <<'B'\n'\nA\n`\nB\n",
        ": $((1<<shift))\n",
        ": <<<word\n",
        ": 'a <<b' \"c <<d\"\n",
        "# <<END\n",
    ],
)
def test_a_value_after_a_here_document_or_a_look_alike(tmp_path, prelude):
    for value in AWKWARD:
        assert printed(tmp_path, prelude + "printf '[%s]' @", value) == f"[{value}]"


@pytest.mark.parametrize("delimiter", ["END", "'END'"])
def test_a_path_in_a_here_document_is_as_it_is(tmp_path, delimiter):
    template = f'cat <<{delimiter}\nopen("@")\nEND\n'
    assert printed(tmp_path, template, "my run/étape=1.pt") == 'open("my run/étape=1.pt")\n'
    for value in AWKWARD:
        with pytest.raises(Error, match="inside a here-document; set a shell variable"):
            printed(tmp_path, template, value)
        assert printed(tmp_path, "v=@; cat <<END\n$v\nEND\n", value) == f"{value}\n"


@pytest.mark.parametrize(("template", "value"), [("echo `echo @`", "`touch ran`"), ("# @", "\ntouch ran #")])
def test_a_value_that_would_break_out_is_refused(tmp_path, template, value):
    with pytest.raises(Error, match="cannot be quoted"):
        printed(tmp_path, template, value)
