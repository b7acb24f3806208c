"""Files that list the failures which a backend is known to have, each with its reason."""

import json
import tomllib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from confluir.conformance.reports.summary import cause_of
from confluir.conformance.results import Report, Result, Status
from confluir.errors import InputError

_FAILURES = [status.value for status in Status if status.is_failure]


@dataclass(frozen=True)
class Expectation:
    cases: Sequence[str]
    reason: str
    status: str | None = None  # if this is set, any other failure is still unexpected

    def covers(self, result: Result) -> bool:
        if not any(result.id == pattern or fnmatchcase(result.id, pattern) for pattern in self.cases):
            return False
        return result.status is Status.PASS or (result.status.is_failure and self.status in (None, result.status))


def read_expectations(path: Path) -> list[Expectation]:
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    entries = data.pop("failure", [])
    if data or not isinstance(entries, list):
        raise InputError(f"{path}: expected only [[failure]] tables")
    return [_expectation(entry, f"{path}: failure {number}") for number, entry in enumerate(entries, 1)]


def _expectation(entry: Any, where: str) -> Expectation:
    if not isinstance(entry, dict) or entry.keys() - {"cases", "reason", "status"}:
        raise InputError(f"{where} may only have cases, reason and status")
    cases, reason, status = entry.get("cases"), entry.get("reason"), entry.get("status")
    if not isinstance(cases, list) or not cases or not all(isinstance(case, str) for case in cases):
        raise InputError(f"{where} needs cases, a list of ids or patterns")
    if not isinstance(reason, str) or not reason.strip():
        raise InputError(f"{where} needs a reason")
    if status not in (None, *_FAILURES):
        raise InputError(f"{where}: expected a status among {', '.join(_FAILURES)}, got {status!r}")
    return Expectation(cases, reason, status)


def judged(result: Result, expectations: Sequence[Expectation]) -> Result:
    return replace(result, expected_failure=next((item.reason for item in expectations if item.covers(result)), ""))


def render(report: Report) -> str:
    """A file that expects exactly the failures of this report."""
    groups = defaultdict(list)
    for result in report.results:
        if result.status.is_failure:
            groups[result.status, result.expected_failure or cause_of(result)].append(result.id)
    return "\n".join(
        f"[[failure]]\nreason = {_quoted(reason)}\nstatus = {_quoted(status)}\ncases = [\n"
        + "".join(f"    {_quoted(case)},\n" for case in cases)
        + "]\n"
        for (status, reason), cases in groups.items()
    )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
