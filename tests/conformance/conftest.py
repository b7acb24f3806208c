import json
import shlex
import sys
from pathlib import Path

import pytest

from confluir.cli import main


@pytest.fixture
def conform(tmp_path, monkeypatch, capsys):
    """Runs `confluir conform` in an empty folder. Gives what it printed, and each result by its id."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, status=0):
        report = Path("last.json")
        report.unlink(missing_ok=True)
        ended = main(["conform", *shlex.split(line), "--json", str(report)])
        printed = capsys.readouterr()
        assert ended == status, printed.out + printed.err
        results = json.loads(report.read_text())["results"] if report.exists() else []
        return printed.out + printed.err, {result["id"]: result | result["outcome"] for result in results}

    return run
