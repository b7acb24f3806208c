"""One page that needs no other file: totals, failures by cause, speed, and each op by dtype."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from confluir.conformance.reports.summary import by_cause, details, pass_rate, totals
from confluir.conformance.results import Report, Result, Status
from confluir.markup import Markup, bar, page, table, tag

_STYLE = """
.status { display: inline-block; padding: 0 .5em; border-radius: 3px; font-size: 13px; white-space: nowrap;
          color: #fff; background: #c0362c; text-decoration: none; }
.pass, .compiled { background: #2b7d46; }
.skipped { background: #777; }
.unsupported { background: #9a6700; }
.expected { opacity: .55; }
.slower { background: #c0362c; }
.failure { margin-left: 1.4em; }
.failure pre { white-space: pre-wrap; overflow-wrap: anywhere; }
.matrix thead th { position: sticky; top: 0; background: Canvas; }
#search { margin-right: 1em; padding: .2em .4em; }
"""
_SCRIPT = """
const search = document.getElementById("search"), failing = document.getElementById("failing");
function filter() {
  for (const row of document.querySelectorAll(".matrix tbody tr")) {
    const matches = row.cells[0].textContent.toLowerCase().includes(search.value.toLowerCase());
    row.hidden = !matches || (failing.checked && !row.querySelector("[data-fails]"));
  }
}
function reveal() {
  const target = document.getElementById(location.hash.slice(1));
  if (target?.closest("details")) {
    target.closest("details").open = true;
    target.scrollIntoView();
  }
}
search?.addEventListener("input", filter);
failing?.addEventListener("input", filter);
addEventListener("hashchange", reveal);
reveal();
"""


def render(report: Report) -> str:
    results = report.results
    anchors = {result.id: f"case-{number}" for number, result in enumerate(results)}
    lead = [
        tag("p", " · ".join(f"{key} {value}" for key, value in report.environment.items()), class_="note"),
        None if report.is_complete else tag("p", tag("strong", "The run was interrupted, so cases are missing.")),
    ]
    sections = {
        "Totals": _totals(results),
        "Failures": _causes([result for result in results if result.is_unexpected_failure], anchors),
        "Unexpected passes": [tag("p", f"{r.id}: {r.expected_failure}") for r in results if r.is_unexpected_pass],
        "Expected failures": _causes([r for r in results if r.status.is_failure and r.expected_failure], anchors),
        "Skipped": _causes([result for result in results if result.status is Status.SKIPPED], anchors),
        "Speed": _speeds(results),
        "Cases": _matrices(results, anchors),
    }
    return page(f"Conformance of {report.backend} on {report.ir}", lead, sections, _STYLE, _SCRIPT)


def _totals(results: Sequence[Result]) -> list[Any]:
    shown = [status for status in Status if any(result.status is status for result in results)]
    header = ["Suite", *(tag("span", status, class_=f"status {status}") for status in shown), "Pass rate"]
    rows = [(name, *(counts[s] for s in shown), pass_rate(counts)) for name, counts in totals(results).items()]
    note = "The rate leaves out skipped cases."
    if exact := sum(result.outcome.matched_exact for result in results):
        note += f" {exact} of the passes match the computation in float64, and not the reference's own rounding."
    return [table(header, rows), tag("p", note, class_="note")]


def _causes(results: Sequence[Result], anchors: Mapping[str, str]) -> list[Markup]:
    def entry(result: Result) -> Markup:
        return tag(
            "div", tag("strong", result.id), tag("pre", details(result)), id=anchors[result.id], class_="failure"
        )

    return [
        tag("details", tag("summary", tag("strong", len(group)), " ", cause), map(entry, group))
        for cause, group in by_cause(results)
    ]


def _speeds(results: Sequence[Result]) -> list[Any]:
    timed = [
        (result.id, ours, eager)
        for result in results
        if (ours := result.outcome.run_seconds) and (eager := result.outcome.eager_seconds)
    ]
    if not timed:
        return []
    reach = max(1.0, *(abs(math.log2(eager / ours)) for _, ours, eager in timed))

    def chart(ratio: float) -> Markup:
        start, end = sorted([0.5, 0.5 + math.log2(ratio) / reach / 2])
        return bar(start, end, "slower" * (ratio < 1))

    rows = [
        (name, f"{ours * 1e3:.3f}", f"{eager * 1e3:.3f}", f"{eager / ours:.2f}x", chart(eager / ours))
        for name, ours, eager in timed
    ]
    note = "Medians. Bars start at eager PyTorch's speed, on a logarithmic scale; to the right is faster."
    return [table(["Case", "ms", "Eager ms", "Speed", ""], rows), tag("p", note, class_="note")]


def _matrices(results: Sequence[Result], anchors: Mapping[str, str]) -> list[Any]:
    def cell(result: Result | None) -> Markup | None:
        if result is None:
            return None
        status = result.status
        classes = f"status {status}{' expected' * (status.is_failure and bool(result.expected_failure))}"
        if status in (Status.PASS, Status.COMPILED):
            return tag("span", status, class_=classes)
        return tag("a", status, class_=classes, href=f"#{anchors[result.id]}", data_fails=status.is_failure or None)

    suites: dict[str, dict[str, dict[str, Result]]] = defaultdict(lambda: defaultdict(dict))
    for result in results:
        suites[result.suite][result.name][result.dtype] = result
    content = [
        tag("input", id="search", type="search", placeholder="Filter by name", aria_label="Filter by name"),
        tag("label", tag("input", id="failing", type="checkbox"), " Only failures"),
    ]
    for suite, names in suites.items():
        dtypes = sorted({dtype for row in names.values() for dtype in row})
        rows = [(name, *(cell(row.get(dtype)) for dtype in dtypes)) for name, row in names.items()]
        content += [tag("h3", suite), table(["Case", *(dtype or "Result" for dtype in dtypes)], rows, class_="matrix")]
    return content
