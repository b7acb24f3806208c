"""Writes the IR after each step to `CONFLUIR_DUMP_DIR`, numbered."""

import os
from collections.abc import Callable
from pathlib import Path

from torch_mlir import ir

from confluir.errors import InputError
from confluir.ir.context import to_text


def is_dumping() -> bool:
    return bool(os.environ.get("CONFLUIR_DUMP_DIR"))


def dump(step: str, module: ir.Module) -> None:
    dump_text(f"{step}.mlir", lambda: to_text(module))


def dump_text(name: str, render: Callable[[], str]) -> None:
    setting = os.environ.get("CONFLUIR_DUMP_DIR")
    if not setting:
        return
    folder = Path(setting)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Numbering on from what is there keeps the dumps of an earlier compile.
        numbers = [int(head) for path in folder.iterdir() if (head := path.name.partition("-")[0]).isdecimal()]
        (folder / f"{max(numbers, default=-1) + 1:03}-{name}").write_text(render(), encoding="utf-8")
    except OSError as error:
        raise InputError(f"CONFLUIR_DUMP_DIR: cannot write to {setting}: {error.strerror}") from error
