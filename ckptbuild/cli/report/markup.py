"""HTML and SVG in which every plain string is text, and the small parts that the page's sections share."""

import html
from collections.abc import Iterable, Sequence

from ckptbuild.cli.reply import printable
from ckptbuild.storage.prefixes import common_prefix


class Markup(str):
    """What `tag` made, and so needs no escaping."""


type Content = str | Iterable[Content] | None


def render(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else html.escape(printable(content))
    return "".join(map(render, content or ()))


def tag(name: str, *children: Content, **attributes: str | float | None) -> Markup:
    """`name` may end in classes, as in `td.number.dim`. An underscore in an attribute's name is a hyphen."""
    name, *classes = name.split(".")
    written = (
        f' {key.replace("_", "-")}="{html.escape(printable(value)) if isinstance(value, str) else round(value, 1)}"'
        for key, value in {"class": " ".join(filter(None, classes)) or None, **attributes}.items()
        if value is not None
    )
    return Markup(f"<{name}{''.join(written)}>{render(children)}</{name}>")


def drawing(kind: str, width: float, height: float, description: str, *children: Content) -> Markup:
    box = f"0 0 {width:.0f} {height:.0f}"
    return tag(f"svg.{kind}", children, viewBox=box, width=width, height=height, role="group", aria_label=description)


def card(title: str, subtitle: str, *children: Content) -> Markup:
    return tag("article", tag("h3", title, " ", tag("small", subtitle)), children)


def table(headings: Sequence[str], rows: Iterable[Content]) -> Markup:
    """A heading that ends in `.number` stands over numbers."""
    cells = (tag("th.number" if h.endswith(".number") else "th", h.removesuffix(".number")) for h in headings)
    return tag("div.scroll", tag("table", tag("thead", tag("tr", cells)), tag("tbody", rows)))


def long_table(headings: Sequence[str], rows: Sequence[Content], most: int) -> Content:
    """The rows past `most` are folded away."""
    rest = tag("details", tag("summary", f"{len(rows) - most:,} more"), table(headings, rows[most:]))
    return [table(headings, rows[:most]), rest if rows[most:] else None]


def bar(share: float, kind: str = "") -> Markup:
    return tag("td.bar", tag(f"i.{kind}", style=f"width:{share:.1%}"))


def short_names(paths: Sequence[str]) -> dict[str, str]:
    """Each path without the folders that all of them share."""
    shared = common_prefix(list(paths)).rfind("/") + 1
    return {path: path[shared:] for path in paths}


def percent(share: float) -> str:
    return f"{share * 100:.3g}%" if abs(share) < 9.99 else f"{share:,.0%}"
