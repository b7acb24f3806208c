"""Progress while cases run, and the summary afterwards."""

import shutil
import sys
import textwrap
import time

from confluir.conformance.reports.summary import by_cause, details, pass_rate, printable, totals
from confluir.conformance.results import Report, Result, Status
from confluir.runtime.report import aligned_rows

_CAUSES_SHOWN, _OTHERS_NAMED = 20, 6
_BAR_WIDTH = 24
_LOG_SECONDS = 30


class Progress:
    """A bar on a terminal, and a line now and then in a log."""

    def __init__(self, total: int, verbose: bool) -> None:
        self._total, self._verbose, self._done, self._failed = total, verbose, 0, 0
        self._started = self._shown = time.monotonic()
        self._is_terminal = sys.stderr.isatty()
        self._show()

    def advance(self, result: Result) -> None:
        self._done, self._failed = self._done + 1, self._failed + result.is_unexpected_failure
        if self._verbose:
            self.clear()
            print(printable(f"{result.status:13} {result.id}"), flush=True)
        self._show()

    def clear(self) -> None:
        if self._is_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def _show(self) -> None:
        now, filled = time.monotonic(), _BAR_WIDTH * self._done // max(self._total, 1)
        line = f"[{'#' * filled:.<{_BAR_WIDTH}}] {self._done}/{self._total}, {self._failed} failed"
        if self._done:
            minutes, seconds = divmod(int((now - self._started) / self._done * (self._total - self._done)), 60)
            line += f", {minutes}:{seconds:02} left"
        if self._is_terminal:
            print(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K", end="", file=sys.stderr, flush=True)
        elif now - self._shown >= _LOG_SECONDS:
            self._shown = now
            print(line, file=sys.stderr, flush=True)


def render(report: Report) -> str:
    results = report.results
    failures = [result for result in results if result.is_unexpected_failure]
    passes = [result for result in results if result.is_unexpected_pass]
    causes = by_cause(failures)
    blocks = [_cause(group) for _, group in causes[:_CAUSES_SHOWN]]
    if len(causes) > _CAUSES_SHOWN:
        blocks.append(f"... and {len(causes) - _CAUSES_SHOWN} more causes, which --html lists")
    blocks.append("\n".join(f"unexpected pass: {result.id} ({result.expected_failure})" for result in passes))
    blocks += [_speeds(report), _totals(report)]
    expected = sum(result.status.is_failure for result in results) - len(failures)
    counts = {
        "passed": sum(result.status is Status.PASS for result in results),
        "compiled": sum(result.status is Status.COMPILED for result in results),
        "failed": len(failures),
        "failed as expected": expected,
        "passed unexpectedly": len(passes),
        "skipped": sum(result.status is Status.SKIPPED for result in results),
    }
    told = ", ".join(f"{count} {label}" for label, count in counts.items() if count) or "no cases"
    blocks.append(f"{report.backend} on {report.ir}: {told}{'' if report.is_complete else ' (interrupted)'}")
    return printable("\n\n".join(filter(None, blocks)))


def _cause(group: list[Result]) -> str:
    first, *others = group
    text = f"{first.id}\n{textwrap.indent(details(first), '    ')}"
    if others:
        names = ", ".join(result.id for result in others[:_OTHERS_NAMED])
        text += f"\n    {len(others)} more alike: {names}{', ...' * (len(others) > _OTHERS_NAMED)}"
    return text


def _totals(report: Report) -> str:
    shown = [status for status in Status if any(result.status is status for result in report.results)]
    rows = [
        (label, *(str(counts[status]) for status in shown), pass_rate(counts))
        for label, counts in totals(report.results).items()
    ]
    return "\n".join(aligned_rows([("suite", *shown, "rate"), *rows])) if rows else ""


def _speeds(report: Report) -> str:
    rows = [
        (result.id, f"{ours * 1e3:.3f}", f"{eager * 1e3:.3f}", f"{eager / ours:.2f}x")
        for result in report.results
        if (ours := result.outcome.run_seconds) and (eager := result.outcome.eager_seconds)
    ]
    return "\n".join(aligned_rows([("case", "ms", "eager ms", "speed"), *rows])) if rows else ""
