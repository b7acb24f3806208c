"""Collects what the compiler dumps."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_VARIABLE = "CONFLUIR_DUMP_DIR"


@dataclass
class Recording:
    steps: list[tuple[str, str]] = field(default_factory=list)  # the name, and the text after it
    plan: dict[str, Any] = field(default_factory=dict)  # as `codegen/plan_dump.py` writes it


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    """It is filled in when the block ends."""
    recorded, previous = Recording(), os.environ.get(_VARIABLE)
    with tempfile.TemporaryDirectory() as folder:
        os.environ[_VARIABLE] = folder
        try:
            yield recorded
        finally:
            del os.environ[_VARIABLE]
            os.environ.update({} if previous is None else {_VARIABLE: previous})
        for path in sorted(Path(folder).iterdir(), key=lambda path: int(path.name.partition("-")[0])):
            name, text = path.stem.partition("-")[2], path.read_text(encoding="utf-8")
            if name == "plan":
                recorded.plan = json.loads(text)
            else:
                recorded.steps.append((name, text))
