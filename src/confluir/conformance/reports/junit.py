"""JUnit XML, for CI servers. An expected failure is skipped there, and an unexpected pass fails."""

from itertools import groupby
from xml.etree import ElementTree

from confluir.conformance.reports.summary import cause_of, details, printable
from confluir.conformance.results import Report, Result, Status

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render(report: Report) -> str:
    root = ElementTree.Element("testsuites", name=printable(f"{report.backend} on {report.ir}"))
    for name, results in groupby(sorted(report.results, key=lambda result: result.id), lambda result: result.suite):
        suite = ElementTree.SubElement(root, "testsuite", name=printable(name))
        suite.extend([_case(result) for result in results])
    for group in (root, *root):
        group.attrib.update({name: str(len(group.findall(f".//{tag}"))) for name, tag in _COUNTED.items()})
        group.set("time", f"{sum(float(case.attrib['time']) for case in group.iter('testcase')):.3f}")
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _case(result: Result) -> ElementTree.Element:
    name = printable(result.id.removeprefix(f"{result.suite}/"))
    case = ElementTree.Element("testcase", classname=printable(result.suite), name=name, time=f"{result.seconds:.3f}")

    def add(tag: str, message: str, **attributes: str) -> ElementTree.Element:
        return ElementTree.SubElement(case, tag, {"message": printable(message), **attributes})

    if result.is_unexpected_pass:
        add("failure", f"it passed, but is expected to fail: {result.expected_failure}", type="unexpected-pass")
    elif result.is_unexpected_failure:
        tag = "error" if result.status in (Status.ERROR, Status.CRASH, Status.TIMEOUT) else "failure"
        add(tag, cause_of(result), type=result.status.value).text = details(result)
    elif result.status.is_failure:
        add("skipped", f"expected to fail: {result.expected_failure}")
    elif result.status is Status.SKIPPED:
        add("skipped", cause_of(result))
    return case
