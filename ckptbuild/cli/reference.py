"""The reference of the manifest's keys, as Markdown."""

from collections.abc import Iterator, Mapping
from typing import Any

from ckptbuild import formats, methods
from ckptbuild.manifest import schema
from ckptbuild.rules.options import kinds

HEADER = ("| key | value | meaning |", "| --- | --- | --- |")
SHARED = {
    "Keys of every target": ("average", "export", "evaluation", "command"),
    "Keys of averages, exports and evaluations": ("average", "export", "evaluation"),
    "Keys of averages and exports": ("average", "export"),
}


def page() -> str:
    return "\n".join(_lines())


def _lines() -> Iterator[str]:
    about = {name: method.__doc__ for name, method in methods.METHODS.items()}
    about |= {one.name: one.about for one in formats.FORMATS}
    yield from (
        "# Reference",
        "",
        "These are all the keys of a manifest. `ckptbuild schema --markdown` prints this page.",
    )
    rows = {name: list(_rows(schema.keys(name))) for name in kinds()}
    for title, names in SHARED.items():
        common = [row for row in rows[names[0]] if all(row in rows[name] for name in names)]
        yield from ("", f"## {title}", "", *HEADER, *common)
        rows |= {name: [row for row in rows[name] if row not in common] for name in names}
    for name, kind in kinds().items():
        yield from ("", f"## {kind.section.title()}", "", kind.options.__doc__ or "", "")
        if links := [f"[{title.lower()}](#{_anchor(title)})" for title, names in SHARED.items() if name in names]:
            yield from (f"See also: {'; '.join(links)}.", "")
        yield from (*HEADER, *rows[name])
        if kind.choice:
            yield from ("", f"| `{kind.choice.key}` | what it gives |", "| --- | --- |")
            yield from (f"| `{value}` | {(about[value] or '').splitlines()[0]} |" for value in kind.choice.kinds)


def _anchor(title: str) -> str:
    return title.lower().replace(",", "").replace(" ", "-")


def _rows(keys: Mapping[str, Any], outer: str = "") -> Iterator[str]:
    for key, rule in keys.items():
        types = rule.get("type", [])
        values = [f"`{value}`" for value in rule.get("enum", ())] or [
            schema.TYPES[t] for t in ([types] if isinstance(types, str) else types)
        ]
        meaning = rule["description"].replace("<", "&lt;").replace("|", "\\|").replace("$", "\\$")
        yield f"| `{outer}{key}` | {', '.join(values)} | {meaning} |"
        yield from _rows(rule.get("properties", {}), f"{outer}{key}.")
