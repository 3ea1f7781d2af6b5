"""The report: one HTML page that has no script and loads nothing."""

from collections import Counter
from dataclasses import replace
from importlib import resources

from ckptbuild.api.survey import MOST_AVERAGES, MOST_CURVES, Survey, TargetState
from ckptbuild.cli.reply import URGENCY, counted, size_text
from ckptbuild.cli.report import averages, curves, evaluations, graph
from ckptbuild.cli.report.markup import Content, Markup, bar, long_table, render, tag

SIGNATURE = "<!doctype html>\n<!-- written by ckptbuild report -->\n"
_HEAD = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"""
_ROWS = 25
_NAME_OTHERS = "To see others, name their targets: ckptbuild report TARGET."


def page(survey: Survey) -> str:
    style = resources.files(__name__).joinpath("style.css").read_text(encoding="utf-8")
    head = tag("head", Markup(_HEAD), tag("title", f"{survey.title} · ckptbuild"), tag("style", Markup(style)))
    chosen = "What each target took from a source, and with which weight."
    if sum(node.kind == "source" for node in survey.nodes) > MOST_CURVES:
        chosen += f" Only the first {MOST_CURVES} sources are drawn. {_NAME_OTHERS}"
    distances = "How far each input lies from its average: the L2 distance, as a share of the average's norm."
    if len(survey.averages) == MOST_AVERAGES:
        distances += f" At most {MOST_AVERAGES} are measured. {_NAME_OTHERS}"
    cards = [tag("div.cards", map(averages.draw, survey.averages))] if survey.averages else []
    body = [
        _header(survey),
        _section("Graph", "", [tag("article", graph.draw(survey))] if survey.nodes else []),
        _section("Evaluations", "", list(map(evaluations.draw, survey.rankings))),
        _section("Checkpoints", chosen, [curves.draw(curve) for curve in survey.curves]),
        _section("Averages", distances, cards),
        _section("Artifacts", "", [tag("article.artifacts", _artifacts(survey))] if survey.targets else []),
    ]
    return SIGNATURE + render(tag("html", head, tag("body", tag("main", body)), lang="en")) + "\n"


def _header(survey: Survey) -> Markup:
    targets = survey.targets.values()
    counts = Counter(target.state for target in targets)
    size = sum(target.size or 0 for target in targets)
    facts = ["ckptbuild report", counted(len(targets), "target"), size_text(size) if size else ""]
    states = (tag(f"span.state.{state}", f"{counts[state]:,} {state}") for state in URGENCY if counts[state])
    return tag(
        "header", tag("div", tag("h1", survey.title), tag("p", " · ".join(filter(None, facts)))), tag("div", states)
    )


def _section(title: str, lead: str, parts: list[Markup]) -> Content:
    return (
        tag("section", tag("h2", title), tag("p", lead) if lead else None, parts, id=title.lower()) if parts else None
    )


def _artifacts(survey: Survey) -> Content:
    alike: dict[tuple[str, bool], list[TargetState]] = {}
    for one in survey.targets.values():  # a sweep's outputs that are not kept share a row, unless there is more to say
        folded = one.is_absent and one.state == "fresh" and not one.messages
        alike.setdefault((one.name.partition("@")[0] if folded else one.name, folded), []).append(one)
    targets = [
        replace(group[0], name=f"{name}@…", summary=counted(len(group), "target")) if group[1:] else group[0]
        for (name, _), group in alike.items()
    ]
    if len(targets) > _ROWS:  # what needs attention stays in sight
        targets.sort(key=lambda target: URGENCY.index(target.state))
    largest = max(target.size or 0 for target in targets) or 1
    rows = [_artifact(target, largest) for target in targets]
    return long_table(["target", "state", "what", "output", "size.number", ""], rows, _ROWS)


def _artifact(target: TargetState, largest: int) -> Markup:
    notes = []
    if target.quantization:
        error, tensor = target.quantization
        notes.append(f"worst quantisation error {error:.3g}, in {tensor}")
    if target.prediction_error is not None:
        notes.append(
            f"largest difference {target.prediction_error:.2g}, as a share of the original's largest prediction"
        )
    return tag(
        "tr",
        tag("td.name", target.name),
        tag("td", tag(f"span.state.{target.state}", target.state)),
        tag("td", target.summary, (tag("p.note", note) for note in (*notes, *target.messages))),
        tag("td.dim", "not kept") if target.is_absent else tag("td.path", target.output),
        tag("td.number", "" if target.size is None else size_text(target.size)),
        bar(target.size / largest) if target.size else tag("td"),
    )
