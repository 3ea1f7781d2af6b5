"""The reader of CSV and JSON Lines logs."""

import pytest

from ckptbuild import limits
from ckptbuild.errors import BadFile
from ckptbuild.runs.scores import tables
from ckptbuild.storage.entries import Entry


@pytest.fixture
def log(tmp_path):
    def write(text):
        (tmp_path / "log").write_bytes(text.encode() if isinstance(text, str) else text)
        return Entry(str(tmp_path / "log"), "log")

    return write


def test_columns_keep_their_case_and_order(log):
    entry = log(",Epoch, AUC ,auc,Val Loss\n0,1,0.5,0.25,2\n")
    assert tables.columns(entry) == ["Epoch", "AUC", "auc", "Val Loss"]
    assert tables.read(entry, "AUC") == [{"epoch": 1, "score": 0.5}]
    assert tables.read(entry, "auc") == [{"epoch": 1, "score": 0.25}]
    with pytest.raises(BadFile, match="no column 'val loss'; did you mean 'Val Loss'"):
        tables.read(entry, "val loss")


def test_a_row_gives_its_file_step_and_epoch(log):
    entry = log("ckpt,global_step,epoch,loss\na.pt,10.0,0.5,1\n,20,,2\n# 30, resumed, at, last, here\n,total,,3\n")
    assert tables.read(entry, "loss") == [
        {"file": "a.pt", "step": 10, "epoch": 0.5, "score": 1},
        {"step": 20, "score": 2},
    ]


@pytest.mark.parametrize(
    "text",
    [
        "step,loss\n1,0.5\n2,\n3,NA\n1,nan\n4,-inf\n",
        '{"step":1,"loss":0.5}\n{"step":2}\n{"step":3,"loss":null}\n{"step":1,"loss":NaN}\n{"step":4,"loss":1e999}\n',
    ],
)
def test_a_diverged_score_is_kept_and_a_blank_is_not(log, text):
    assert [(row["step"], row["score"]) for row in tables.read(log(text), "loss")] == [(1, 0.5), (1, None), (4, None)]


@pytest.mark.parametrize(
    "text",
    [
        "step,loss,lr\n1,0.5,0.01\n20,1.25e-05,0.01\n",
        "lr,loss,step\r\n0.01,0.5,1\r\n0.01,-0.25,200\r\n",
        'step,note,loss\n1,a,0.5\n20,"é, b",nan\n',
        '{"step": 1, "loss": 0.5}\n{"é": {"a": 1}, "step": 20, "loss": 0.25}\n',
    ],
)
def test_a_log_cut_at_any_byte_gives_no_unmarked_wrong_row(log, text):
    data = text.encode()
    whole = tables.read(log(data), "loss")
    assert len(whole) == 2
    for end in range(data.rindex(b"\n", 0, -1) + 1, len(data)):
        rows = tables.read(log(data[:end]), "loss")
        assert [row for row in rows if not row.get("unterminated")] in (whole[:1], whole)


@pytest.mark.parametrize(
    ("text", "last"),
    [
        ("step,loss,lr\n1,0.5,0.1\n2,0.", []),
        ("step,loss\n1,0.5\n2,0.25", [{"step": 2, "score": 0.25, "unterminated": True}]),
        ("step,loss,note\n1,0.5\n2,0.25", [{"step": 2, "score": 0.25, "unterminated": True}]),
        ('{"step": 1, "loss": 0.5}\n{"step": 2, "loss": 0.25}', [{"step": 2, "score": 0.25}]),
    ],
)
def test_a_last_row_without_a_newline(log, text, last):
    assert tables.read(log(text), "loss") == [{"step": 1, "score": 0.5}, *last]


def test_json_lines_may_nest_and_have_comments(log):
    entry = log('# run 3, step, loss\n{"step": 1, "val": {"loss": 2, "top": {"1": 3}}}\n// resumed\n')
    assert tables.columns(entry) == ["step", "val.loss", "val.top.1"]
    assert tables.read(entry, "val.top.1") == [{"step": 1, "score": 3}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('Run 3\n{"step": 1, "loss": 2}\n', "log:1: not a JSON object"),
        ('{"step": 1, "loss": 2}\n{"step": 2, "loss": .5}', "log:2: not a JSON object"),
        ("step,loss\n1,2\n2,O.5", "log:3: the score 'O.5' is not a number"),
        ('step,loss,note\n1,2,"first\n2,1,second\n', "log:2: a quote opens here and never closes"),
        ("step,loss,loss\n1,2,3\n", "two columns are called 'loss'"),
        ("step,loss\n500,2\n1k,1\n", "log:3: the step '1k' is not a number"),
        ('{"a":' * limits.METRIC_NAME + "1" + "}" * limits.METRIC_NAME + "\n", "log:1: "),
        ('{"' + "a" * limits.METRIC_NAME + '": {"b": 1}}\n', "log:1: past the limit of 1,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_row_is_never_lost_in_silence(log, text, message):
    with pytest.raises(BadFile, match=message):
        tables.read(log(text), "loss")


@pytest.mark.parametrize(("header", "row"), [("step,loss,late\n", "{},1,{}\n"), ("", '{{"step": {}, "late": "{}"}}\n')])
def test_a_long_log_gives_each_of_its_few_scores(log, header, row):
    scores = {step: step / 8 for step in (0, 49, 50, 51, 120, 199)}
    entry = log(header + "".join(row.format(step, scores.get(step, "")) for step in range(200)))
    assert tables.read(entry, "late") == [{"step": step, "score": score} for step, score in scores.items()]
