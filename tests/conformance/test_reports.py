"""`report_v1.json` must never change: every release has to open it."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

FIXTURE = Path(__file__).with_name("report_v1.json")
OPEN = f"--open {shlex.quote(str(FIXTURE))}"


def test_version_1_opens_and_loses_nothing(conform):
    printed, results = conform(OPEN, status=1)

    assert "acme on tosa: 3 passed, 3 failed, 1 failed as expected, 1 passed unexpectedly, 1 skipped" in printed
    assert "at [0, 1]: got nan, expected 0.5" in printed
    for old in json.loads(FIXTURE.read_text())["results"]:
        assert old["outcome"].items() <= results[old["id"]].items()


def test_shards_are_merged_and_unknown_keys_passed_over(conform):
    data = json.loads(FIXTURE.read_text())
    for name, results in (("a", data["results"][:3]), ("b", data["results"][3:])):
        Path(f"{name}.json").write_text(json.dumps(data | {"results": [r | {"later": 1} for r in results]}))
    Path("other.json").write_text(json.dumps(data | {"backend": "other"}))

    assert conform("--open b.json a.json", status=1) == conform(OPEN, status=1)
    assert "different backends" in conform("--open a.json other.json", status=2)[0]


def test_junit(conform):
    conform(f"{OPEN} --junit out.xml", status=1)
    root = ElementTree.parse("out.xml").getroot()

    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["8", "3", "1", "2"]
    assert root.find(".//testcase[@name='abs/float32']/failure").get("type") == "unexpected-pass"
    assert "reproduce: confluir conform" in root.find(".//testcase[@name='add/float16']/failure").text


def test_the_page_is_self_contained_and_keeps_names_as_text(conform):
    conform(f"{OPEN} --html out.html", status=1)
    page = Path("out.html").read_text()

    assert "&lt;script&gt;alert(1)" in page
    assert page.count("<script") == 1
    assert "http" not in page
    assert "src=" not in page
    assert "<strong>2</strong> wrong-values in compare" in page
    assert "2.00x" in page


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser_a_link_opens_its_failure(conform):
    conform(f"{OPEN} --html out.html", status=1)
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--user-data-dir=profile", "--dump-dom"]
    address = f"{Path('out.html').resolve().as_uri()}#case-2"

    page = subprocess.run(["chromium", *flags, address], capture_output=True, text=True, check=True, timeout=300).stdout

    assert page.count('<details open="">') == 1
