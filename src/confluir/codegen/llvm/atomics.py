"""Atomic updates of one element. A compare-and-swap loop serves every op and every element type alike."""

from torch_mlir.dialects import llvm

from confluir import dtypes
from confluir.codegen.llvm import arithmetic, storage
from confluir.codegen.llvm.builder import Pointer, Value
from confluir.dtypes import DType


def update(place: Pointer, kind: str, dtype: DType, value: Value, expected: Value) -> Value:
    """`kind` is `xchg`, `cas` or an op of `arith`. Returns what was there before."""
    code, stored = place.code, storage.stored_type(dtype)
    bits = dtypes.lookup(f"i{stored.bits}")

    def decoded(raw: Value) -> Value:
        return storage.decode(raw.convert("bitcast", stored), dtype)

    def attempt(raw: Value) -> list[Value]:
        old = decoded(raw)
        if kind in ("xchg", "cas"):
            new = value if kind == "xchg" else (old == expected).select(value, old)
        else:
            new = arithmetic.operate(f"arith.{kind}", dtype.wide, old, value)
        wanted = storage.encode(new, dtype).convert("bitcast", bits)
        orders = llvm.AtomicOrdering.acq_rel, llvm.AtomicOrdering.acquire
        pair = llvm.AtomicCmpXchgOp(place.ssa, raw.ssa, wanted.ssa, *orders).result
        seen = Value(code, llvm.ExtractValueOp(code.type(bits), pair, [0]).result, bits)
        return [seen != raw, seen]

    return decoded(*code.repeat(attempt, [place.of(bits).load()]))
