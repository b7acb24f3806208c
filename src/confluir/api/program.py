"""A captured program, to read, to save or to compile."""

import os
import tempfile
from pathlib import Path

from confluir.errors import InputError, UnsupportedError
from confluir.frontends import mlir
from confluir.frontends.captured import Captured
from confluir.ir.context import to_text, working_in
from confluir.lowering.pipelines import lower, pipeline_to
from confluir.lowering.unit import Unit


class Program:
    """A module in MLIR, with its signature and a snapshot of its weights."""

    def __init__(self, captured: Captured) -> None:
        self._captured = captured

    def __repr__(self) -> str:
        unit = self._captured.unit
        inputs = ", ".join(f"{spec.name}: {spec.dtype}{list(spec.shape)}" for spec in unit.signature.inputs)
        return f"<confluir.Program({inputs}) with {len(unit.weights)} weights>"

    def mlir(self, output_type: str = "torch") -> str:
        """The program as text, for reading: weights appear as named arguments."""
        with working_in(self._captured.unit.module.context):
            return to_text(self._lowered(output_type).module)

    def save(self, path: str | os.PathLike[str], output_type: str = "torch") -> None:
        """Write a self-contained module, weights included: bytecode if `path` ends in `.mlirbc`, else text."""
        path = Path(path)
        if not path.parent.is_dir() or path.is_dir():
            raise InputError(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'no such folder'}")
        with working_in(self._captured.unit.module.context):
            module = mlir.self_contained(self._lowered(output_type), self._captured, output_type)
            # Renaming at the end leaves an existing file whole if writing fails.
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                draft = Path(folder, path.name)
                with draft.open("wb") as file:
                    if path.suffix == ".mlirbc":
                        module.operation.write_bytecode(file)
                    else:
                        module.operation.print(file=file, binary=True, enable_debug_info=True)
                draft.replace(path)

    def _lowered(self, output_type: str) -> Unit:
        steps, dialect = pipeline_to(output_type), self._captured.dialect
        if dialect == "torch":
            return lower(self._captured.unit, steps)
        if output_type == dialect:
            return self._captured.unit
        raise UnsupportedError(f"a program that was read as {dialect} cannot be written as {output_type}")
