"""The `helion` and `loom` dialects, defined in Python. The wheel turns these classes into registered, verified ops."""
# mypy: disable-error-code="call-arg,name-defined"

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects.ext import Dialect, Operand, Result

PARALLEL = "helion.parallel"  # marks a loop whose iterations may run in any order
READ_ONLY = "helion.read_only"  # marks a buffer that no store changes, through any argument
ATOMIC_KINDS = (
    "xchg",
    "cas",
    "addf",
    "addi",
    "andi",
    "ori",
    "xori",
    "maximumf",
    "maxsi",
    "maxui",
    "minimumf",
    "minsi",
    "minui",
)


class Helion(Dialect, name="helion"):
    pass


class Loom(Dialect, name="loom"):
    pass


class GetSymbolOp(Loom.Operation, name="get_symbol"):
    """A block size that is still open."""

    symbol: ir.StringAttr
    size: Result[ir.IndexType]


class PhiOp(Helion.Operation, name="phi"):
    """A variable after a loop or a branch. It has the value `after`, and had the value `before`."""

    before: Operand[Any]
    after: Operand[Any]
    merged: Result[Any]

    def verify_invariants(self) -> bool:
        types = [value.type for value in (*self.operands, *self.results)]
        return _demand(self, len(types) == 3 and len(set(types)) == 1, "needs three equal types")


class LoadOp(Helion.Operation, name="load"):
    """`source[indices]` where `mask` is set and the index lies inside `source`, and zero elsewhere."""

    source: Operand[Any]
    mask: Operand[Any]
    indices: Sequence[Operand[Any]]
    loaded: Result[Any]

    def verify_invariants(self) -> bool:
        return _has_parts(self, 2, 1) and _verify_access(self, self.source, [self.loaded])


class StoreOp(Helion.Operation, name="store"):
    """`destination` with `value` at `indices`, where `mask` is set and the index lies inside it."""

    destination: Operand[Any]
    value: Operand[Any]
    mask: Operand[Any]
    indices: Sequence[Operand[Any]]
    updated: Result[Any]

    def verify_invariants(self) -> bool:
        return _has_parts(self, 3, 1) and _verify_update(self, [self.value])


class AtomicOp(Helion.Operation, name="atomic"):
    """Like a store that combines atomically, and also gives the elements that it found. Only `cas` uses `expected`."""

    destination: Operand[Any]
    value: Operand[Any]
    expected: Operand[Any]
    mask: Operand[Any]
    indices: Sequence[Operand[Any]]
    kind: ir.StringAttr
    updated: Result[Any]
    previous: Result[Any]

    def verify_invariants(self) -> bool:
        is_known = "kind" in self.attributes and getattr(self.attributes["kind"], "value", None) in ATOMIC_KINDS
        if not _demand(self, is_known, f"needs a kind among {', '.join(ATOMIC_KINDS)}") or not _has_parts(self, 4, 2):
            return False
        return _verify_update(self, [self.value, self.expected, self.previous])


def load_dialects() -> None:
    for dialect in (Helion, Loom):
        if not ir.Context.current.is_dialect_loaded(dialect.DIALECT_NAMESPACE):
            dialect.load()


def _has_parts(op: Any, fixed: int, results: int) -> bool:
    """These verifiers run before the generated one, so they cannot take the counts for granted."""
    segments = op.attributes["operandSegmentSizes"] if "operandSegmentSizes" in op.attributes else None  # noqa: SIM401
    is_whole = isinstance(segments, ir.DenseI32ArrayAttr) and list(segments) == [1] * fixed + [len(op.operands) - fixed]
    fits = is_whole and len(op.operands) >= fixed and len(op.results) == results
    return _demand(op, fits, f"needs {fixed} operands before its indices, and {results} results")


def _verify_update(op: Any, tiles: Sequence[ir.Value]) -> bool:
    keeps_type = _demand(op, op.updated.type == op.destination.type, "must return the type of its destination")
    return keeps_type and _verify_access(op, op.destination, tiles)


def _verify_access(op: Any, host: ir.Value, tiles: Sequence[ir.Value]) -> bool:
    if not isinstance(host.type, ir.RankedTensorType | ir.MemRefType):
        return _demand(op, False, "must access a ranked tensor or memref")
    if len(op.indices) != host.type.rank:
        return _demand(op, False, f"needs {host.type.rank} indices, and has {len(op.indices)}")
    wanted = [(op.mask, "i1"), *((index, "i64") for index in op.indices), *((x, host.type.element_type) for x in tiles)]
    for value, element in wanted:
        if not isinstance(value.type, ir.RankedTensorType) or str(value.type.element_type) != str(element):
            return _demand(op, False, f"expected a tensor of {element}, got {value.type}")
        if value.type.shape != op.mask.type.shape:
            return _demand(op, False, f"expected the shape of its mask, got {value.type}")
    return True


def _demand(op: Any, holds: bool, message: str) -> bool:
    if not holds:
        op.location.emit_error(f"'{op.OPERATION_NAME}' op {message}")
    return holds
