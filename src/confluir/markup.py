"""Self-contained HTML pages. Whatever is not `Markup` is escaped, so a user's names stay text."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --soft: #8881; --accent: #3b76d0; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1150px; margin: 2em auto; padding: 0 1em; }
h2 { margin-top: 1.8em; border-bottom: 1px solid var(--line); }
nav a { margin-right: 1.2em; }
a { color: var(--accent); }
table { border-collapse: collapse; margin: .6em 0; }
th, td { padding: .2em .7em; text-align: left; border-bottom: 1px solid var(--line); vertical-align: top; }
pre, code { font: 13px/1.4 ui-monospace, monospace; }
pre { background: var(--soft); padding: .7em; overflow: auto; max-height: 45em; margin: .4em 0; }
summary { cursor: pointer; padding: .15em 0; overflow-wrap: anywhere; }
:target { outline: 2px solid var(--accent); }
.note { opacity: .7; }
.track { position: relative; width: 18em; max-width: 35vw; height: 1.1em; background: var(--soft); }
.bar { position: absolute; height: 100%; min-width: 1px; background: var(--accent); }
"""


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """A child may be an iterable of children. `class_` is `class`, and None is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{_joined(children)}" + ("" if name in ("input", "meta") else f"</{name}>"))


def table(header: Sequence[Any], rows: Iterable[Any], **attributes: Any) -> Markup:
    """A row is a sequence of cells, or a finished `tr`."""
    body = (row if isinstance(row, Markup) else tag("tr", cells(row)) for row in rows)
    return tag("table", tag("thead", tag("tr", (tag("th", cell) for cell in header))), tag("tbody", body), **attributes)


def cells(row: Iterable[Any]) -> list[Markup]:
    return [tag("td", cell) for cell in row]


def bar(start: float, end: float, class_: str = "") -> Markup:
    """From one share of a track to another."""
    style = f"left: {start:.2%}; width: {end - start:.2%}"
    return tag("div", tag("div", class_=f"bar {class_}".strip(), style=style), class_="track")


def page(title: str, lead: Any, sections: dict[str, Any], style: str = "", script: str = "") -> str:
    """A section with no content is left out."""
    shown = {heading: content for heading, content in sections.items() if content}
    anchors = {heading: heading.lower().replace(" ", "-") for heading in shown}
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width"),
        tag("title", title),
        tag("style", Markup(_STYLE + style)),
    )
    body = tag(
        "body",
        tag("h1", title),
        lead,
        tag("nav", (tag("a", heading, href=f"#{anchor}") for heading, anchor in anchors.items())),
        (tag("section", tag("h2", heading, id=anchors[heading]), content) for heading, content in shown.items()),
        tag("script", Markup(script)) if script else None,
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _joined(content: Any) -> str:
    if content is None or isinstance(content, Markup):
        return content or ""
    if isinstance(content, Iterable) and not isinstance(content, str):
        return "".join(map(_joined, content))
    return escape(str(content))
