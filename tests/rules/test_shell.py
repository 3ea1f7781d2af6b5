"""Values are never code, in any corner of the shell's syntax. The judge is bash."""

import os
import random
import subprocess
import sys

import pytest

from ckptbuild.errors import Error
from ckptbuild.rules.shell import Reference, Script

AWKWARD = [
    *("it's", 'a "b"', "x; touch ran", "$(touch ran)", "`touch ran`", "a\\", "a\nEND\ntouch ran", "*", "a  b", ""),
    *("a[$(touch ran)]", "';touch ran;'", '";touch ran;"', "'+str(open('ran','w'))+'", "\udcc3", "\x01\x7f"),
]
FRAGMENTS = [*AWKWARD, *"'\"\\`$(){}[]<>|&;#!~?= \t\né", "$HOME", "${IFS}", "\nEND\n", ">ran", "$(>ran)"]

# Each prints its argument and nothing else.
WORDS = ["§", '"§"', "'§'", "$'§'", '$"§"', "''§\"\"", "${unset:-§}", '"${unset:-§}"', '"${unset:-"§"}"', "\\§"]
PRINTERS = [
    *(f"printf '<%s>' {word}" for word in WORDS),
    "printf %s '<§>'",
    'printf %s "<§>"',
    "v=§\nprintf '<%s>' \"$v\"",
    "a=(x §)\nprintf '<%s>' \"${a[1]}\"",
    "for f in §\ndo printf '<%s>' \"$f\"\ndone",
    "cat <<< '<'§'>' | head -c -1",
    "cat <<END | head -c -1\n<§>\nEND",
    "cat <<'END' | head -c -1\n<§>\nEND",
    'cat <<-"E D" | head -c -1\n\t<§>\n\tE D',
    "cat <<END | head -c -1\n$(printf '<%s>' §)\nEND",
    "printf %s \"`printf '<%s>' §`\"",
    'printf %s "`printf \'<%s>\' \\"§\\"`"',
    'bash -c \'printf "<%s>" "$1"\' bash §',
    "printf '%s\\0' § | xargs -0 sh -c 'printf \"<%s>\" \"$1\"' sh",
]
WRAPPERS = [
    "(# it's\n¶\n)",
    "{ ¶\n}",
    'printf %s "$( ¶\n)"',
    "cat <( ¶\n)",
    "f() { ¶\n}\nf",
    "if true; then ¶\nfi",
    'printf %s "$(case a in b) ;; a) ¶\n;; esac)"',
    "IFS=,\n¶",
    "set -u\n¶",
]
PRELUDES = [
    ": <<END\nit's here\nEND",
    ": <<-'END' # it's a comment\n\t\" (\n\tEND",
    ": <<A <<'B'\n'\nA\n`\nB",
    ": <<<word",
    ": 'a <<b' \"c <<d\"",
    "# <<END §",
    ":;# it's §",
    ": $'it\\'s' a#'b' $# ${#HOME} \\' \"${HOME:+it}'s\"",
    'eval "$(echo :)"',
]
# Each would run a value, or a part of one.
EVALUATORS = [
    *(
        "eval echo §",
        "eval 'echo §'",
        "bash -c 'echo §'",
        "sh -ec \"echo '§'\"",
        "env A=1 bash -o pipefail -c 'echo §'",
    ),
    *("trap 'echo §' EXIT", "bash <<END\necho §\nEND", "sh <<'END'\necho \"§\"\nEND", "cat <<END | sh\necho §\nEND"),
    *(
        "bash <<< 'echo §'",
        "echo echo § | bash",
        "{ echo echo §; } | bash",
        ". <(echo echo §)",
        'eval "$(echo echo §)"',
    ),
    *("echo § | xargs -I{} sh -c 'echo {}'", "echo | xargs sh -c 'echo §'", 'for f in §; do sh -c "echo $f"; done'),
    *(
        "cat > job <<END\necho §\nEND\nbash job",
        "echo echo § > job; . ./job",
        "f() { echo §; }; export -f f; bash -c f",
    ),
    *("echo $((§))", "((x = §)); echo $x", "echo $[§]", "[[ § -eq 7 ]] && echo 7", "let x=§; echo $x"),
    *("n=§; echo $((n))", "declare -i n=§; echo $n", "a[§]=1; echo ${!a[*]}", "a[7]=7; echo ${a[§]}"),
    *("x=01234567; echo ${x:§}", "echo {§..7}", "a=(1); unset 'a[§]'; echo 7", 'f() { eval "echo $1"; }; f §'),
    f"{sys.executable} -Sc \"print('§')\"",
    f"{sys.executable} -S - <<'END'\nprint('§')\nEND",
    "awk 'BEGIN {print \"§\"}'",
]


def script(template, value=Reference("v")):  # noqa: B008
    first, *rest = template.split("§")
    return Script([first, *(piece for text in rest for piece in (value, text))])


def run(folder, template, *words, check=True):
    command = script(template).render(lambda name: words)
    done = subprocess.run(["bash", "-ec", command], input=command.stdin, cwd=folder, capture_output=True)
    assert not (folder / "ran").exists(), (template, words)
    assert not (check and done.returncode), (template, words, done.stderr)
    return os.fsdecode(done.stdout)


def name(rng):
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 4)))


@pytest.mark.parametrize("seed", range(4))
def test_any_name_arrives_whole_in_any_script(tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(100):
        template, value = rng.choice(PRINTERS), name(rng)
        for wrapper in rng.sample(WRAPPERS, rng.randint(0, 3)):
            template = wrapper.replace("¶", rng.choice(["", rng.choice(PRELUDES) + "\n"]) + template)
        assert run(tmp_path, template, value) == f"<{value}>", template


@pytest.mark.parametrize("template", EVALUATORS)
def test_where_text_is_run_a_plain_value_works_and_no_other_runs(tmp_path, template):
    assert run(tmp_path, template, "7") == "7\n"
    rng = random.Random(template)
    for value in [*AWKWARD, *(name(rng) for _ in range(20))]:
        try:
            run(tmp_path, template, value, check=False)
        except Error as error:
            assert "which is not safe in" in str(error)


def test_a_script_that_is_misread_still_runs_no_value(tmp_path):
    rng = random.Random(0)
    noise = [
        *"'\"`\\(){}#;\n ",
        "$(",
        "$'",
        "${x:-",
        "<<E\n",
        "<<'E'\n",
        "\nE\n",
        "case a in a)",
        ";; esac",
        " : ",
        "§",
    ]
    for _ in range(300):
        template = ": " + "".join(rng.choices(noise, k=rng.randint(1, 8))) + " : § " + "".join(rng.choices(noise, k=2))
        try:
            run(tmp_path, template, "".join(rng.sample(AWKWARD, 6)), check=False)
        except Error as error:
            assert "which is not safe in" in str(error)


@pytest.mark.parametrize("word", ["§", '"§"', "'§'", "$'§'"])
def test_a_list_is_several_arguments(tmp_path, word):
    assert run(tmp_path, f"IFS=,; printf '<%s>' a{word}z", *AWKWARD) == "<a" + "><".join(AWKWARD) + "z>"


def test_a_list_is_one_text_where_there_are_no_arguments(tmp_path):
    assert run(tmp_path, "IFS=,; cat <<END\n§\nEND", "a", "b") == "a b\n"
    assert run(tmp_path, "sh -c 'echo §'", "a", "b") == "a b\n"
    assert run(tmp_path, "set -- §; echo $#") == "0\n"


def test_more_paths_than_a_command_line_holds(tmp_path):
    paths = [f"{'long/' * 50}step {step}" for step in range(10_000)]
    assert run(tmp_path, "printf '%s\\n' §", *paths).splitlines() == paths


def test_only_the_script_sees_the_values(tmp_path):
    printed = run(tmp_path, 'set -a; : §; echo $# $LINENO; cat; env; echo "$BASH_EXECUTION_STRING"', "unseen")
    assert printed.startswith("0 1\n")
    assert "unseen" not in printed


def test_the_rest_of_a_quoted_here_document_stays_as_typed(tmp_path):
    body = "$HOME `touch ran` $(touch ran) \\$ \\\\ \\§ \\\n"
    assert run(tmp_path, f"cat <<'A'; cat <<\\B\n{body}A\n{body}B\necho §", "v") == body.replace("§", "v") * 2 + "v\n"


@pytest.mark.parametrize(
    ("template", "value", "printed"),
    [
        ("sh -c 'echo \"§\"'", "my  run", "my  run"),
        (f"{sys.executable} -Sc 'print(\"§\")'", "model (1).pt", "model (1).pt"),
        ("echo eval ssh §", "a;b", "eval ssh a;b"),
        ("N=3; echo ${§}", "N", "3"),
        ("§=3 printenv N", "N", "3"),
        ("[[ -d . ]] && echo $((1<<2)) §", "`a` $(b)", "4 `a` $(b)"),
    ],
)
def test_what_is_safe_is_not_refused(tmp_path, template, value, printed):
    assert run(tmp_path, template, value) == printed + "\n"


@pytest.mark.parametrize("template", ["ssh host ls §", "timeout 9 ssh host 'ls §'", "sbatch --wrap='ls §'"])
def test_a_refusal_gives_the_line_and_a_remedy_but_not_the_value(template):
    with pytest.raises(Error, match=r"line 2 of the command: a path in \$\{v\} holds ';'.*; pass it as an") as caught:
        script(f"true\n{template}").render(lambda name: ["fine", "secret;"])
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("a § \"§\" '§'", "a 'x y' z \"\"'x y' z\"\" '''x y' z''"),
        ('"$(a §)" `a §` # §', "\"$(a 'x y' z)\" `a 'x y' z` # 'x y' z"),
        ('"${a:-§}" ${a:-§}', "\"${a:-\"'x y' z\"}\" ${a:-'x y' z}"),
        ("a <<'E'\n§\nE\n§", "a <<'E'\nx y z\nE\n'x y' z"),
    ],
)
def test_the_text_that_locks_hold(template, text):
    assert script(template, ["x y", "z"]) == text
    assert script(template) == template.replace("§", "${v}")


def test_the_variables_that_a_script_reads():
    text = "a $A \"${B:-$C}\" '$no' \\$no $1 $((D + 1)) `a $E` § ${#F} <<X <<'Y' # $no\n$G\nX\n$no\nY\n"
    assert script(text, ["$no"]).variables() == list("ABCDEFG")


@pytest.mark.parametrize(("text", "message"), [("a \0", "NUL"), ("$(" * 500 + "§", "nests past")])
def test_text_past_the_limits_is_refused(text, message):
    with pytest.raises(Error, match=message):
        script(text, ["v"])
