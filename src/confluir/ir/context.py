"""MLIR contexts, and modules as bytes and text."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch_mlir import ir
from torch_mlir._mlir_libs._torchMlir import register_dialect as register_torch_dialect  # without its op classes
from torch_mlir.passmanager import PassManager

from confluir.errors import CompileError


def new_context() -> ir.Context:
    """A context owns its attributes until it dies, so each program gets its own."""
    context = ir.Context()
    context.enable_multithreading(False)
    register_torch_dialect(context)
    with context, ir.Location.unknown():
        # Nothing but a pass that depends on it can load the torch_c, the tm_tensor or the StableHLO dialect.
        loaders = "torch-func-backend-type-conversion,func.func(tm-tensor-bufferize,convert-torch-to-stablehlo)"
        PassManager.parse(f"builtin.module({loaders})").run(ir.Module.create().operation)
    return context


@contextmanager
def working_in(context: ir.Context) -> Iterator[None]:
    with context, ir.Location.unknown():
        yield


def create(name: str, result: ir.Type | None = None, operands: Sequence[ir.Value] = (), **attributes: Any) -> ir.Value:
    """Insert an op with at most one result, and return that."""
    op = ir.Operation.create(name, [] if result is None else [result], list(operands), attributes)
    return None if result is None else op.result


def to_bytecode(module: ir.Module) -> bytes:
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()


def to_text(module: ir.Module) -> str:
    return module.operation.get_asm(enable_debug_info=True)


def verify(module: ir.Module, step: str) -> None:
    """The wheel's assertions are compiled out, so invalid IR would only show later, as a crash."""
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise CompileError(f"step {step!r} produced invalid IR: {str(error)[:2000]}") from None


def main_function(module: ir.Module) -> ir.OpView:
    functions = [op for op in module.body if op.operation.name == "func.func" and _is_public(op)]
    chosen = [op for op in functions if op.attributes["sym_name"].value == "main"] or functions
    if len(chosen) != 1:
        raise CompileError(f"expected one public function, or one named main, but the module has {len(functions)}")
    return chosen[0]


def _is_public(function: ir.OpView) -> bool:
    return "sym_visibility" not in function.attributes or function.attributes["sym_visibility"].value == "public"


def nested_ops(op: ir.Operation) -> Iterator[ir.Operation]:
    """`op` and everything inside it, outermost first."""
    yield op.operation
    for region in op.regions:
        for block in region:
            for inner in block:
                yield from nested_ops(inner)


def count_uses(*values: ir.Value) -> int:
    return sum(1 for value in values for _ in value.uses)


def captured_values(op: ir.Operation) -> list[ir.Value]:
    """The values from outside that `op` uses, as operands or from within its regions."""
    ops = list(nested_ops(op))
    own = {value for inner in ops for value in inner.results}
    own.update(value for inner in ops for region in inner.regions for block in region for value in block.arguments)
    return list(dict.fromkeys(value for inner in ops for value in inner.operands if value not in own))


def clone(op: ir.Operation, replacements: dict[ir.Value, ir.Value]) -> ir.Operation:
    copy = op.operation.clone().operation
    for inner in nested_ops(copy):
        for position, operand in enumerate(inner.operands):
            if operand in replacements:
                inner.operands[position] = replacements[operand]
    return copy


def erase_op(op: ir.Operation, replacements: Sequence[ir.Value]) -> None:
    for old, new in zip(op.results, replacements, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def replace_op(op: ir.Operation, name: str, attributes: dict[str, ir.Attribute]) -> None:
    """By one with the same operands and result types."""
    with ir.InsertionPoint(op), op.location:
        new = ir.Operation.create(name, [value.type for value in op.results], list(op.operands), attributes)
    erase_op(op, new.results)


def inline(block: ir.Block, arguments: Sequence[ir.Value]) -> list[ir.Value]:
    """Insert a copy of a function's body, and return its results."""
    values = dict(zip(block.arguments, arguments, strict=True))
    *body, terminator = block.operations
    for op in body:
        values.update(zip(op.results, clone(op, values).results, strict=True))
    return [values[value] for value in terminator.operands]
