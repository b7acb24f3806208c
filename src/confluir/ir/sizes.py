"""Formulas as SSA values: `!torch.int` for the torch dialect's ops, `index` for linalg's."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch_mlir import ir

from confluir.formula import Atom, Interpreter, Size, Symbol, is_nonnegative
from confluir.ir.context import create
from confluir.ir.tensor import Tensor
from confluir.ir.types import integer, torch_type

# For each symbol: a value and its dimension, a name for that measure, and the symbol in terms of it.
SizeSources = dict[Symbol, tuple[Tensor | ir.Value, int, Size, Size]]

TORCH_INTEGER_OPS = {
    "+": "aten.add.int",
    "*": "aten.mul.int",
    "//": "aten.floordiv.int",
    "%": "aten.remainder.int",
    "min": "prim.min.int",
    "max": "prim.max.int",
}


class _FunctionLevel(Interpreter[ir.Value]):
    """Computes each formula once, in the function's own block, from which every region can see it."""

    def __init__(
        self,
        sources: SizeSources,
        at_function_level: Callable[[], AbstractContextManager[None]],
        value_of: Callable[[Tensor], ir.Value],
    ) -> None:
        self._sources, self._at_function_level, self._value_of = sources, at_function_level, value_of
        self.known: dict[Size, ir.Value] = {}

    def remember(self, size: Size, compute: Callable[[], ir.Value]) -> ir.Value:
        if size not in self.known:
            with self._at_function_level():
                self.known[size] = compute()
        return self.known[size]

    def leaf(self, atom: Atom) -> ir.Value:
        assert isinstance(atom, Symbol)
        source, dim, measured, solution = self._sources[atom]
        self.remember(measured, lambda: self.measure(source, dim))
        return self.known[measured] if solution == measured else self(solution)

    def measure(self, source: Tensor | ir.Value, dim: int) -> ir.Value:
        raise NotImplementedError


class TorchIntegers(_FunctionLevel):
    def constant(self, value: int) -> ir.Value:
        return create("torch.constant.int", torch_type("int"), value=integer(value))

    def apply(self, name: str, left: Size, right: Size) -> ir.Value:
        return create(f"torch.{TORCH_INTEGER_OPS[name]}", torch_type("int"), [self(left), self(right)])

    def measure(self, source: Tensor | ir.Value, dim: int) -> ir.Value:
        if isinstance(source, Tensor):
            return create("torch.aten.size.int", torch_type("int"), [self._value_of(source), self(dim)])
        if isinstance(source.type, ir.IndexType):
            source = create("arith.index_cast", ir.IntegerType.get_signless(64), [source])
        return source if source.type == torch_type("int") else create("torch_c.from_i64", torch_type("int"), [source])


class Indices(_FunctionLevel):
    def constant(self, value: int) -> ir.Value:
        return create("arith.constant", ir.IndexType.get(), value=ir.IntegerAttr.get(ir.IndexType.get(), value))

    def apply(self, name: str, left: Size, right: Size) -> ir.Value:
        return index_arithmetic(self, name, left, right)

    def measure(self, source: Tensor | ir.Value, dim: int) -> ir.Value:
        if isinstance(source, Tensor):
            return create("tensor.dim", ir.IndexType.get(), [self._value_of(source), self(dim)])
        is_index = isinstance(source.type, ir.IndexType)
        return source if is_index else create("arith.index_cast", ir.IndexType.get(), [source])


def index_arithmetic(evaluate: Interpreter[ir.Value], name: str, left: Size, right: Size) -> ir.Value:
    if name == "%" and not is_nonnegative(left):
        return evaluate(left - right * (left // right))
    division = "divui" if is_nonnegative(left) else "floordivsi"
    op = {"+": "addi", "*": "muli", "//": division, "%": "remui", "min": "minsi", "max": "maxsi"}[name]
    return create(f"arith.{op}", ir.IndexType.get(), [evaluate(left), evaluate(right)])
