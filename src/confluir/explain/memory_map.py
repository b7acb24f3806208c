"""Draws the arena: each tensor is a box, from the kernel that writes it to the last that reads it."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from confluir.formula import Size, Symbol, parse
from confluir.markup import Markup, table, tag

STYLE = """
.arena { width: 100%; height: 22em; background: var(--soft); }
.arena rect { fill: var(--accent); fill-opacity: .55; stroke: Canvas; vector-effect: non-scaling-stroke; }
.arena rect:hover { fill-opacity: 1; }
"""

_Tensor = Mapping[str, Any]


def memory_map(tensors: Sequence[_Tensor], steps: int, sizes: Mapping[Symbol, Size]) -> list[Any]:
    if not tensors:
        return [tag("p", "No tensor needs a place in the arena.")]
    values = {symbol.name: value for symbol, value in sizes.items()}
    placed = [{**item, **{key: int(parse(item[key], values)) for key in ("offset", "bytes")}} for item in tensors]
    at = f" with {', '.join(f'{name} = {value}' for name, value in values.items())}" if values else ""
    content = []
    for _, group in groupby(placed, lambda item: item["arena"]):  # there is one more after each measured size
        own = list(group)
        extent, total = max(item["offset"] + item["bytes"] for item in own), sum(item["bytes"] for item in own)
        content.append(tag("p", f"{len(own)} tensors of {total:,} bytes share {extent:,} bytes{at}."))
        content.append(_drawing(own, steps, extent or 1))
    rows = [
        (x["name"], x["type"], f"{x['offset']:,}", f"{x['bytes']:,}", f"#{x['first']} to #{x['last']}", x["location"])
        for x in placed
    ]
    listing = table(["Tensor", "Type", "Offset", "Bytes", "Lives", "Source"], rows)
    note = tag(
        "p", "Kernels run from left to right, and offsets grow downwards. A box links to its writer.", class_="note"
    )
    return [*content, note, tag("details", tag("summary", "Every tensor"), listing)]


def _drawing(tensors: Sequence[_Tensor], steps: int, extent: int) -> Markup:
    def box(item: _Tensor) -> Markup:
        title = tag("title", f"{item['name']}: {item['type']}, {item['bytes']:,} bytes, {item['location']}")
        across = {"x": item["first"], "width": item["last"] - item["first"] + 1}
        down = {"y": f"{100 * item['offset'] / extent:.3f}", "height": f"{100 * item['bytes'] / extent:.3f}"}
        return tag("a", tag("rect", title, **across, **down), href=f"#kernel-{item['first']}")

    return tag("svg", map(box, tensors), viewBox=f"0 0 {steps} 100", preserveAspectRatio="none", class_="arena")
