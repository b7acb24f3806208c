"""What became of each case, and the JSON report that holds it.

Every later release must open a report of version 1, so a field may only be added, with a default.
"""

import enum
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from confluir.errors import InputError

FORMAT, VERSION = "confluir-conformance", 1


class Status(enum.StrEnum):
    """From best to worst. A case gets the worst of its samples."""

    PASS = "pass"
    COMPILED = "compiled"  # into a bundle
    SKIPPED = "skipped"
    UNSUPPORTED = "unsupported"
    ERROR = "error"
    TIMEOUT = "timeout"
    CRASH = "crash"
    WRONG_SHAPE = "wrong-shape"
    WRONG_DTYPE = "wrong-dtype"
    WRONG_VALUES = "wrong-values"

    @property
    def severity(self) -> int:
        return list(Status).index(self)

    @property
    def is_failure(self) -> bool:
        return self.severity >= Status.UNSUPPORTED.severity


@dataclass(frozen=True)
class Element:
    """The values are text, since JSON has no NaN."""

    index: tuple[int, ...]
    actual: str
    expected: str


@dataclass(frozen=True)
class Outcome:
    status: Status
    stage: str = ""
    diagnostic: str = ""
    sample: str = ""
    worst: tuple[Element, ...] = ()
    matched_exact: bool = False  # it differs from the reference, but matches the same computation in float64
    run_seconds: float | None = None
    eager_seconds: float | None = None


@dataclass(frozen=True)
class Result:
    suite: str
    name: str
    dtype: str
    outcome: Outcome
    seconds: float = 0.0
    command: str = ""
    expected_failure: str = ""  # the reason

    @property
    def id(self) -> str:
        return case_id(self.suite, self.name, self.dtype)

    @property
    def status(self) -> Status:
        return self.outcome.status

    @property
    def is_unexpected_failure(self) -> bool:
        return self.status.is_failure and not self.expected_failure

    @property
    def is_unexpected_pass(self) -> bool:
        return self.status is Status.PASS and bool(self.expected_failure)


def case_id(suite: str, name: str, dtype: str) -> str:
    return "/".join(filter(None, (suite, name, dtype)))


@dataclass(frozen=True)
class Report:
    backend: str
    ir: str
    results: Sequence[Result]
    environment: Mapping[str, str] = field(default_factory=dict)
    is_complete: bool = True  # false if the run was interrupted

    def to_json(self) -> str:
        results = [{"id": result.id, **asdict(result)} for result in self.results]
        return json.dumps({"format": FORMAT, "version": VERSION, **vars(self), "results": results}, indent=1) + "\n"


def read_report(path: Path) -> Report:
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != FORMAT:
            raise ValueError(f"its format is {data['format']!r}")
        if data["version"] > VERSION:
            raise InputError(f"{path} was written by a newer Confluir (format version {data['version']})")
        environment = {str(key): str(value) for key, value in data["environment"].items()}
        return _record(Report, data, results=[_result(item) for item in data["results"]], environment=environment)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not a conformance report ({type(error).__name__}: {error})") from None


def merged(reports: Sequence[Report]) -> Report:
    """Shards of one run. Where a case comes twice, the later result counts."""
    if len(kinds := {f"{report.backend} on {report.ir}" for report in reports}) > 1:
        raise InputError(f"reports of different backends cannot be merged: {', '.join(sorted(kinds))}")
    by_id = {result.id: result for report in reports for result in report.results}
    is_complete = all(report.is_complete for report in reports)
    return replace(reports[-1], results=[by_id[key] for key in sorted(by_id)], is_complete=is_complete)


def _result(data: Mapping[str, Any]) -> Result:
    outcome = data["outcome"]
    worst = tuple(_record(Element, item, index=tuple(item["index"])) for item in outcome.get("worst", ()))
    return _record(Result, data, outcome=_record(Outcome, outcome, status=Status(outcome["status"]), worst=worst))


def _record(kind: Any, data: Mapping[str, Any], **converted: Any) -> Any:
    """Keys that a later release added are passed over."""
    types: dict[str, Any] = {item.name: item.type for item in fields(kind)}
    plain = {name: types[name] for name in types if name in data and name not in converted}
    for name, expected in plain.items():
        is_number = type(data[name]) is int and isinstance(0.0, expected)
        if not (is_number or isinstance(data[name], expected)):
            raise TypeError(f"{name} is {data[name]!r}")
    return kind(**{name: data[name] for name in plain}, **converted)
