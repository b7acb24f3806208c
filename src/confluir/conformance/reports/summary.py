"""The totals and groups that every kind of report shows."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from confluir.conformance.results import Result, Status

_LOCATION = re.compile(
    r"""\(at [^)]*\)|at <eval_with_key>.* in \w+:\d+|<unknown>:0:"""
    r"""|(?:at )?[^\s"(]*\.(?:py|mlir|mlirbc)\b"?(?::\d+)*:?"""
)
_TYPE = re.compile(r"\b(v?tensor|memref|vector)<[^>]*>")
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
_CAUSE_LENGTH = 160


def totals(results: Iterable[Result]) -> dict[str, Counter[Status]]:
    """For each suite and dtype."""
    counts: dict[str, Counter[Status]] = defaultdict(Counter)
    for result in results:
        counts[f"{result.suite} {result.dtype}".strip()][result.status] += 1
    return dict(sorted(counts.items()))


def pass_rate(counts: Counter[Status]) -> str:
    """Of the cases that were not skipped."""
    tried = counts.total() - counts[Status.SKIPPED]
    return f"{counts[Status.PASS] / tried:.1%}" if tried and not counts[Status.COMPILED] else ""


def cause_of(result: Result) -> str:
    """The diagnostic, without what differs between cases that fail for one reason."""
    if result.status is Status.WRONG_VALUES:
        return "values outside the tolerance"
    lines = [line.strip() for line in result.outcome.diagnostic.splitlines() if line.strip()] or [result.status.value]
    text = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    if result.outcome.stage == "compare":
        text = text.rpartition(": ")[2]
    text = _TYPE.sub(r"\1<…>", _LOCATION.sub("", text))
    text = text if result.status in (Status.CRASH, Status.TIMEOUT) else _NUMBER.sub("N", text)
    return " ".join(text.split())[:_CAUSE_LENGTH] or result.status.value


def by_cause(results: Iterable[Result]) -> list[tuple[str, list[Result]]]:
    """The worst status first, and within it the commonest cause."""
    groups = defaultdict(list)
    for result in results:
        groups[f"{result.status} in {result.outcome.stage}: {cause_of(result)}"].append(result)
    return sorted(groups.items(), key=lambda group: (-group[1][0].status.severity, -len(group[1]), group[0]))


def details(result: Result) -> str:
    outcome = result.outcome
    lines = [f"{outcome.status} in {outcome.stage}: {outcome.diagnostic}"]
    lines += [f"sample: {outcome.sample}"] if outcome.sample else []
    lines += [f"at {list(item.index)}: got {item.actual}, expected {item.expected}" for item in outcome.worst]
    lines += [f"expected to fail: {result.expected_failure}"] if result.expected_failure else []
    lines += [f"reproduce: {result.command}"] if result.command else []
    return printable("\n".join(lines))


def printable(text: str) -> str:
    """A backend's messages may hold colours, and bytes that XML does not allow."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff\ufffe\uffff]", "?", re.sub(r"\x1b\[[\d;]*m", "", text))
