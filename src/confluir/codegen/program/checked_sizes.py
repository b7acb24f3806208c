"""Evaluates formulas on sizes that come from outside, and notices when a value does not fit."""

from collections.abc import Callable, Mapping

from torch_mlir import ir
from torch_mlir.dialects import llvm

from confluir import dtypes
from confluir.codegen.llvm.builder import WORD, Code, Value
from confluir.dtypes import DType
from confluir.formula import Atom, Interpreter, Size, Symbol
from confluir.ir.context import create

DOUBLE_WORD = DType("int128", "int", 128, "si128", code=-1)  # no tensor has it

_WITH_OVERFLOW = {"+": "llvm.intr.sadd.with.overflow", "*": "llvm.intr.smul.with.overflow"}


class CheckedSizes(Interpreter[Value]):
    """`words` has the symbols' values. None can make the code trap, even one outside its symbol's range."""

    def __init__(self, code: Code, words: Mapping[Symbol, Value], dtype: DType) -> None:
        self._code, self._words, self._dtype = code, words, dtype
        self._known: dict[Size, Value] = {}
        self.overflowed = code.constant(0, dtypes.bool_)  # in anything that it has evaluated so far

    def remember(self, size: Size, compute: Callable[[], Value]) -> Value:
        if size not in self._known:
            self._known[size] = compute()
        return self._known[size]

    def constant(self, value: int) -> Value:
        if not self._dtype.lowest <= value <= self._dtype.highest:
            self.overflowed = self._code.constant(1, dtypes.bool_)
        return self._code.constant(value, self._dtype)

    def leaf(self, atom: Atom) -> Value:
        assert isinstance(atom, Symbol)
        return self._words[atom] if self._dtype is WORD else self._words[atom].convert("extsi", self._dtype)

    def apply(self, name: str, left: Size, right: Size) -> Value:
        a, b = self(left), self(right)
        if name in _WITH_OVERFLOW:
            return self._noting_overflow(_WITH_OVERFLOW[name], a, b)
        if name in ("min", "max"):
            return a.apply(f"arith.{name}si", b)
        divisor = b.maximum(1)  # as in the kernels
        # Upstream's expansion of `arith.floordivsi` is wrong past 64 bits.
        quotient = a.apply("arith.divsi", divisor)
        remainder = a - quotient * divisor
        rounded_up = remainder < 0
        if name == "//":
            return rounded_up.select(quotient - 1, quotient)
        return rounded_up.select(remainder + divisor, remainder)

    def _noting_overflow(self, intrinsic: str, a: Value, b: Value) -> Value:
        code, kinds = self._code, (self._dtype, dtypes.bool_)
        pair = create(intrinsic, llvm.StructType.get_literal(list(map(code.type, kinds))), [a.ssa, b.ssa])
        result, overflowed = (
            code.value("llvm.extractvalue", kind, 0, [pair], position=ir.DenseI64ArrayAttr.get([at]))
            for at, kind in enumerate(kinds)
        )
        self.overflowed |= overflowed
        return result
