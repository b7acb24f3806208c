"""Reads scalar ops, at function level or in the body of a linalg op, as expressions."""

import operator
from collections.abc import Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects.arith import CmpIPredicate

from confluir import dtypes
from confluir.codegen.graph import expr
from confluir.codegen.graph.expr import Expr
from confluir.codegen.graph.folding import apply
from confluir.codegen.graph.nodes import Node
from confluir.formula import Size, ceildiv, loop_symbols, maximum, minimum
from confluir.ir import locations
from confluir.ir.types import scalar_dtype
from confluir.runtime.abi import Check

# Whoever divided sizes knew the divisor to be positive, and for the unsigned ops the dividend too, though we may not.
_INDEX_DIVISIONS = {
    "arith.floordivsi": operator.floordiv,
    "arith.divui": operator.floordiv,
    "arith.remui": operator.mod,
}


class Unreadable(Exception):
    """The op has no form as an expression, and is left to plain loops."""


class ScalarReader:
    """`values` holds a `Node` for each tensor and an `Expr` for each scalar that has been read."""

    def __init__(self, values: dict[ir.Value, Any], positions: Sequence[Size] = ()) -> None:
        self.values, self._positions = values, positions
        self.checks: list[tuple[Check, tuple[Expr, ...]]] = []

    def block(self, block: ir.Block, arguments: Sequence[Expr]) -> list[Expr]:
        """What the block yields, with each of its assertions attached."""
        self.values.update(zip(block.arguments, arguments, strict=True))
        *body, terminator = block.operations
        for op in body:
            self.read(op.operation)
        return [self.checked(self.values[value]) for value in terminator.operands]

    def checked(self, value: Expr) -> Expr:
        for check, operands in self.checks:
            value = apply("check", value.dtype, (value, *operands), check)
        return value

    def read(self, op: ir.Operation) -> None:
        if op.name == "cf.assert":
            check, reported = describe_assertion(op)
            self.checks.append((check, tuple(self.values[value] for value in [op.operands[0], *reported])))
        elif op.name == "scf.if" and len(op.results) and not any(map(_is_shaped, op.results)):
            branches = [ScalarReader(self.values, self._positions).block(region.blocks[0], []) for region in op.regions]
            chosen = [expr.when(self.values[op.operands[0]], *pair) for pair in zip(*branches, strict=True)]
            self.values.update(zip(op.results, chosen, strict=True))
        elif len(op.results) == 1 and not _is_shaped(op.result) and not len(op.regions):
            self.values[op.result] = self._value(op, [self.values[value] for value in op.operands])
        else:
            raise Unreadable

    def _value(self, op: ir.Operation, operands: list[Any]) -> Expr:
        name, attributes = op.name, op.attributes
        if not isinstance(op.result.type, ir.IndexType | ir.IntegerType | ir.FloatType):
            raise Unreadable
        dtype = scalar_dtype(op.result.type)
        if name == "arith.constant":
            return expr.constant(
                attributes["value"].value if dtype is not dtypes.bool_ else bool(attributes["value"]), dtype
            )
        if name == "linalg.index":
            return expr.index(self._positions[attributes["dim"].value])
        if name == "tensor.dim" and operands[1].op == "constant":
            return expr.index(operands[0].shape[operands[1].detail])
        if name == "tensor.extract":
            return element(operands[0], operands[1:])
        if name in ("affine.apply", "affine.min", "affine.max") and None not in map(expr.as_formula, operands):
            first, *rest = evaluate_map(attributes["map"].value, [operand.detail for operand in operands])
            for other in rest:
                first = (minimum if name == "affine.min" else maximum)(first, other)
            return expr.index(first)
        if name in _INDEX_DIVISIONS and isinstance(op.result.type, ir.IndexType):
            a, b = map(expr.as_formula, operands)
            if a is not None and b is not None and not loop_symbols(b):
                return expr.index(_INDEX_DIVISIONS[name](a, b))
        if name.startswith(("arith.", "math.")) and all(isinstance(operand, Expr) for operand in operands):
            predicate = attributes["predicate"].value if "predicate" in attributes else None
            return apply(name, dtype, tuple(operands), predicate)
        raise Unreadable


def element(node: Node, positions: Sequence[Expr]) -> Expr:
    return node.at([expr.as_index(position, size) for position, size in zip(positions, node.shape, strict=True)])


def evaluate_map(affine_map: ir.AffineMap, operands: Sequence[Size]) -> list[Size]:
    def evaluate(term: Any) -> Size:
        if isinstance(term, ir.AffineConstantExpr):
            return term.value
        if isinstance(term, ir.AffineDimExpr | ir.AffineSymbolExpr):
            return operands[term.position + affine_map.n_dims * isinstance(term, ir.AffineSymbolExpr)]
        a, b = evaluate(term.lhs), evaluate(term.rhs)
        if isinstance(term, ir.AffineAddExpr | ir.AffineMulExpr):
            return a + b if isinstance(term, ir.AffineAddExpr) else a * b
        return (
            a % b
            if isinstance(term, ir.AffineModExpr)
            else ceildiv(a, b)
            if isinstance(term, ir.AffineCeilDivExpr)
            else a // b
        )

    return [evaluate(result) for result in affine_map.results]


def describe_assertion(op: ir.Operation) -> tuple[Check, list[ir.Value]]:
    """The check, and for a range check the index and the limit, which the error message quotes."""
    message = op.attributes["msg"].value
    reported: list[ir.Value] = []
    pending = [op.operands[0]] if "index" in message else []
    while pending:
        owner = pending.pop().owner
        name = owner.operation.name if not isinstance(owner, ir.Block) else ""
        if name == "arith.andi":
            pending += reversed(list(owner.operands))
        elif name == "arith.cmpi" and owner.attributes["predicate"].value == CmpIPredicate.slt and not reported:
            reported = list(owner.operands) if str(owner.operands[0].type) == "i64" else []
    return Check(message, locations.describe(op.location), (), bool(reported)), reported


def _is_shaped(value: ir.Value) -> bool:
    return isinstance(value.type, ir.ShapedType)
