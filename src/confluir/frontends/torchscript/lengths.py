"""Remembers the sizes between which a branch has chosen, so that a loop can tell how much a tensor may grow."""

from typing import Any

import sympy
import torch


class Lengths:
    def __init__(self) -> None:
        self._choices: dict[sympy.Symbol, list[sympy.Expr]] = {}

    def may_be(self, size: Any, choices: list[Any]) -> None:
        if isinstance(variable := _expression(size), sympy.Symbol):
            self._choices[variable] = list(map(_expression, choices))

    def differences(self, size: Any, start: Any) -> set[int]:
        """Each value that `size - start` may have, or none if some are not constants."""
        kept, pending, found = _expression(start).free_symbols, {_expression(size) - _expression(start)}, set()
        while pending:
            difference = pending.pop()
            if difference.is_Integer:
                found.add(int(difference))
            elif open_ := sorted((difference.free_symbols & self._choices.keys()) - kept, key=str):
                pending.update(difference.xreplace({open_[0]: choice}) for choice in self._choices[open_[0]])
            else:
                return set()
        return found


def _expression(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
