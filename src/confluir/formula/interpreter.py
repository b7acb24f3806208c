"""Evaluates formulas in another domain, such as SSA values."""

from collections.abc import Callable
from typing import Generic, TypeVar

from confluir.formula.algebra import Atom, Formula, Operation, Size

T = TypeVar("T")


class Interpreter(Generic[T]):
    """Subclasses supply constants, symbols and the operations `+ * // % min max`."""

    def constant(self, value: int) -> T:
        raise NotImplementedError

    def leaf(self, atom: Atom) -> T:
        raise NotImplementedError

    def apply(self, name: str, left: Size, right: Size) -> T:
        raise NotImplementedError

    def remember(self, size: Size, compute: Callable[[], T]) -> T:
        raise NotImplementedError

    def __call__(self, size: Size) -> T:
        return self.remember(size, lambda: self._compute(size))

    def _compute(self, size: Size) -> T:
        if isinstance(size, int):
            return self.constant(size)
        if len(size.terms) > 1:
            # Halves keep the recursion shallow; the constant goes last, where it can become a displacement.
            (factors, constant), half = size.terms[0], len(size.terms) // 2
            if not factors:
                return self.apply("+", Formula(size.terms[1:]), constant)
            return self.apply("+", Formula(size.terms[:half]), Formula(size.terms[half:]))
        ((factors, scale),) = size.terms
        if scale != 1:
            return self.apply("*", Formula(((factors, 1),)), scale)
        if len(factors) > 1:
            return self.apply("*", Formula(((factors[:-1], 1),)), factors[-1].formula)
        (atom,) = factors
        return self.apply(atom.name, atom.left, atom.right) if isinstance(atom, Operation) else self.leaf(atom)
