"""Atomic updates of one element. A compare-and-swap loop serves every op and every element type alike."""

from torch_mlir.dialects import llvm

from confluir import dtypes
from confluir.codegen.graph.expr import Atomic
from confluir.codegen.graph.ops import Op
from confluir.codegen.llvm import arithmetic, storage
from confluir.codegen.llvm.builder import Pointer, Value


def update(place: Pointer, atomic: Atomic, value: Value, expected: Value) -> Value:
    """Returns what was there before."""
    code, dtype, stored = place.code, atomic.dtype, storage.stored_type(atomic.dtype)
    bits = dtypes.lookup(f"i{stored.bits}")

    def decoded(raw: Value) -> Value:
        return storage.decode(raw.convert("bitcast", stored), dtype)

    def attempt(raw: Value) -> list[Value]:
        old = decoded(raw)
        if isinstance(atomic.update, Op):
            new = arithmetic.operate(atomic.update, dtype.wide, old, value)
        else:
            new = value if atomic.update == "xchg" else (old == expected).select(value, old)
        wanted = storage.encode(new, dtype).convert("bitcast", bits)
        orders = llvm.AtomicOrdering.acq_rel, llvm.AtomicOrdering.acquire
        pair = llvm.AtomicCmpXchgOp(place.ssa, raw.ssa, wanted.ssa, *orders).result
        seen = Value(code, llvm.ExtractValueOp(code.type(bits), pair, [0]).result, bits)
        return [seen != raw, seen]

    return decoded(*code.repeat(attempt, [place.of(bits).load()]))
