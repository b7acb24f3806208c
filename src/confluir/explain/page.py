"""Lays out the page."""

import linecache
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from confluir.explain.memory_map import STYLE, memory_map
from confluir.explain.steps import Recording
from confluir.explain.timing import Profile
from confluir.markup import Markup, bar, cells, page, table, tag
from confluir.runtime.executable import Executable

_MAX_STEP_CHARACTERS = 2_000_000
_CONTEXT_LINES = 2
_STYLE = """
.listing { width: 100%; table-layout: fixed; }
.listing th:first-child { width: 3em; }
.listing th:nth-child(3) { width: 16em; }
.listing th:last-child { width: 5em; }
.listing td { border: 0; padding: 0 .7em; }
.listing code { white-space: pre-wrap; }
.listing a, .lines a { margin-right: .5em; }
.used { background: var(--soft); }
#kernels + table .track { width: 9em; }
"""

_Step = Mapping[str, Any]


def render(source: str, executable: Executable, recorded: Recording, profile: Profile) -> str:
    report, steps = executable.report, recorded.plan["steps"]
    steps = [step | _offloaded(executable, step) if step["role"] == "offloaded" else step for step in steps]
    seconds = _seconds(steps, profile)
    places = sorted({place for step in steps for place in _places(step)})
    anchors = {place: f"line-{number}" for number, place in enumerate(places) if _line(place)}
    facts = (
        f"{len(report.kernels)} kernels, {len(report.offloaded)} offloaded regions. A call takes"
        f" {profile.call * 1e3:.3f} ms with threads={executable._threads}. Prepared weights take"
        f" {report.prepared_bytes:,} bytes."
    )
    lead = [tag("p", tag("code", ", ".join(map(str, executable._signature.inputs)))), tag("p", facts)]
    declined = [(" + ".join(region.ops), region.location, region.reason) for region in report.declined]
    sections = {
        "Kernels": _kernels(steps, seconds, anchors),
        "Not offloaded": declined and table(["Ops", "Source", "Reason"], declined),
        "Source": _source(steps, seconds, anchors),
        "Memory": memory_map(recorded.plan["tensors"], len(steps), profile.sizes),
        "Steps": [_step_text(number, *step) for number, step in enumerate(recorded.steps)],
    }
    return page(f"Inside {source}", lead, sections, _STYLE + STYLE)


def _offloaded(executable: Executable, step: _Step) -> dict[str, Any]:
    region = executable.report.offloaded[step["site"]]
    return {"kind": f"{region.provider}: {region.title}", "shape": region.shape, "location": region.location}


def _seconds(steps: Sequence[_Step], profile: Profile) -> dict[int, float]:
    """By the step's number. Regions that follow each other are timed together, and the first gets their time."""
    seconds, launched, is_gap_taken = {}, 0, False
    for number, step in enumerate(steps):
        if step["role"] == "kernel":
            seconds[number], launched, is_gap_taken = profile.launches[launched], launched + 1, False
        elif step["role"] == "offloaded" and not is_gap_taken:
            seconds[number], is_gap_taken = profile.gaps[launched], True
    return seconds


def _places(step: _Step) -> list[str]:
    return list(dict.fromkeys([*step["fused"], step["location"], *(inner["location"] for inner in step["inside"])]))


def _line(place: str) -> tuple[str, int] | None:
    """The file and the number, if it can be read. A file may name any path, so only Python is shown."""
    file, _, number = place.rpartition(":")
    is_known = file.lower().endswith(".py") and number.isdecimal() and linecache.getline(file, int(number))
    return (file, int(number)) if is_known else None


def _kernels(steps: Sequence[_Step], seconds: Mapping[int, float], anchors: Mapping[str, str]) -> list[Any]:
    def link(place: str) -> list[Any]:
        short = place.rpartition("/")[2]
        return [tag("a", short, href=f"#{anchors[place]}", title=place) if place in anchors else place, " "]

    longest, total, rows = max(seconds.values(), default=0) or 1, sum(seconds.values()) or 1, []
    for number, step in enumerate(steps):
        if step["role"] == "check":
            continue
        timed: list[Any] = ["with the above", "", ""]
        if number in seconds:
            timed = [
                f"{seconds[number] * 1e6:,.1f}",
                f"{seconds[number] / total:.1%}",
                bar(0, seconds[number] / longest),
            ]
        lines = tag("span", map(link, _places(step)), class_="lines")
        described = [number, step["kind"], step["shape"], ", ".join(step["writes"]), lines]
        rows.append(tag("tr", cells([*described, *timed]), id=f"kernel-{number}"))
        for inner in step["inside"]:
            rows.append(
                tag("tr", cells(["", f"↳ {inner['kind']}", inner["shape"], "", link(inner["location"]), "", "", ""]))
            )
    note = (
        "Medians. Timing adds about a microsecond to each kernel. A loop's or a branch's time includes the kernels in"
        " it, and an offloaded region's is the time between the kernels around it."
    )
    return [table(["#", "Kernel", "Shape", "Writes", "Source", "µs", "Share", ""], rows), tag("p", note, class_="note")]


def _source(steps: Sequence[_Step], seconds: Mapping[int, float], anchors: Mapping[str, str]) -> list[Any]:
    users = defaultdict(list)
    for number, step in enumerate(steps):
        for place in _places(step) if step["role"] != "check" else ():
            users[place].append(number)
    content = []
    for file, lines in groupby(sorted(filter(None, map(_line, users))), lambda line: line[0]):
        near = {n for _, line in lines for n in range(line - _CONTEXT_LINES, line + _CONTEXT_LINES + 1)}
        rows: list[Any] = []
        for line in sorted(n for n in near if linecache.getline(file, n)):
            place, code = f"{file}:{line}", tag("code", linecache.getline(file, line).rstrip())
            numbers = users.get(place, [])
            links = [[tag("a", f"#{number}", href=f"#kernel-{number}"), " "] for number in numbers]
            spent = f"{sum(seconds.get(number, 0) for number in numbers) * 1e6:,.1f}" if numbers else ""
            rows += [["", "⋮", "", ""]] if rows and line - 1 not in near else []
            rows.append(
                tag("tr", cells([line, code, links, spent]), id=anchors.get(place), class_="used" if numbers else None)
            )
        content += [tag("h3", file), table(["Line", "", "Kernels", "Their µs"], rows, class_="listing")]
    return content


def _step_text(number: int, name: str, text: str) -> Markup:
    size = tag("span", f" {len(text.splitlines()):,} lines", class_="note")
    if len(text) > _MAX_STEP_CHARACTERS:
        text = f"{text[:_MAX_STEP_CHARACTERS]}\n... CONFLUIR_DUMP_DIR gives the rest."
    return tag("details", tag("summary", f"{number}. {name}", size), tag("pre", text))
