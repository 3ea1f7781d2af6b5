"""`ckptbuild graph`, judged by Graphviz and by Mermaid in Chromium."""

import json
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from pages import AWKWARD, program

MERMAID = Path(__file__).parents[1] / "node_modules/@mermaid-js/tiny/dist/mermaid.tiny.js"
MANIFEST = """
    sources: {run: 'runs/*', other: {path: [a.pt, b.pt]}}
    averages:
      last: {from: run, matrix: {n: [2, 3]}, last: '${n}'}
      mix: {from: [last@2, other]}
    exports:
      web: {from: mix, format: tfjs}
    commands:
      score: {run: 'cat ${last@3} > ${output}'}
"""
EDGES = {("run", "last@2"), ("run", "last@3"), ("last@2", "mix"), ("other", "mix"), ("mix", "web"), ("last@3", "score")}


def test_the_tree_needs_only_the_manifest(project):
    project.manifest(MANIFEST)
    assert project.run("graph").out.splitlines() == [
        "run  (source: runs/*)",
        "├── last@2  (average)",
        "│   └── mix  (average)",
        "│       └── web  (export)",
        "└── last@3  (average)",
        "    └── score  (command)",
        "other  (source: a.pt, b.pt)",
        "└── mix  (see above)",
    ]
    assert [path.name for path in project.root.iterdir()] == ["ckptbuild.yaml"]


def test_named_targets_bring_what_they_are_made_from(project):
    project.manifest(MANIFEST)
    nodes = project.run("graph", "score", "--json").json["nodes"]
    assert [(node["name"], node["inputs"]) for node in nodes] == [
        ("run", []),
        ("last@3", ["run"]),
        ("score", ["last@3"]),
    ]
    assert "did you mean 'score'" in project.run("graph", "scor", code=2).err


def test_an_empty_manifest(project):
    project.manifest("")
    assert project.run("graph").out == "no targets\n"


def test_secrets_are_left_out(project, monkeypatch):
    monkeypatch.setenv("RUNS", "dummy-folder")
    project.manifest("""
        sources: {run: ['${env.RUNS}/a.pt', 'http://127.0.0.1:1/b.pt?token=dummy-token']}
        averages: {mean: {from: run}}
    """)
    printed = project.run("graph", "--json").out
    assert "${env.RUNS}/a.pt" in printed and "b.pt" in printed and "dummy" not in printed


def awkward(project):
    """The labels that a drawing must show."""
    sources = {f"s{index}": text for index, text in enumerate(AWKWARD)}
    names = [text for text in AWKWARD if not {"/", "\\"} & set(text)]
    average = {"from": list(sources), "matrix": {"n": names}}
    project.manifest(json.dumps({"sources": sources, "averages": {"mean": average}}, ensure_ascii=False))
    labels = [[name, f"source: {text}"] for name, text in sources.items()] + [[f"mean@{n}", "average"] for n in names]
    return sorted([line.replace("\n", "\\n") for line in label] for label in labels)


def in_graphviz(project):
    dot = project.run("graph", "--format", "dot").out
    svg = ElementTree.fromstring(subprocess.check_output([program("dot"), "-Tsvg"], input=dot.encode()))

    def groups(kind):
        return [(g.findtext("{*}title"), g) for g in svg.iterfind(f".//{{*}}g[@class='{kind}']")]

    labels = {title: [text.text for text in node.iterfind("{*}text")] for title, node in groups("node")}
    return labels, [title.split("->") for title, _ in groups("edge")]


def test_graphviz_draws_the_edges(project):
    project.manifest(MANIFEST)
    labels, edges = in_graphviz(project)
    assert {(labels[start][0], labels[end][0]) for start, end in edges} == EDGES


def test_names_stay_text_in_graphviz(project):
    expected = awkward(project)
    assert sorted(in_graphviz(project)[0].values()) == expected


def in_mermaid(project, page):
    if not MERMAID.exists():
        pytest.skip("Mermaid is not installed; run scripts/setup-tfjs")
    page.add_script_tag(path=MERMAID)
    # The loose setting lets through whatever markup a label has.
    page.evaluate(
        """async text => {
            mermaid.initialize({securityLevel: "loose"});
            document.body.innerHTML = (await mermaid.render("drawn", text)).svg;
        }""",
        project.run("graph", "--format", "mermaid").out,
    )
    labels = page.locator("g.node .nodeLabel").all_inner_texts()
    return sorted(label.replace("\N{WORD JOINER}", "").strip().split("\n") for label in labels)


def test_mermaid_draws_the_graph(project, page):
    project.manifest(MANIFEST)
    assert {label[0] for label in in_mermaid(project, page)} == {name for edge in EDGES for name in edge}
    assert page.locator("path.flowchart-link").count() == len(EDGES)


def test_names_stay_text_in_mermaid(project, page):
    expected = awkward(project)
    assert in_mermaid(project, page) == expected
    assert page.locator(".nodeLabel :not(p, br)").count() == 0
