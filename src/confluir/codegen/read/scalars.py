"""Reads scalar ops, at function level or in the body of a linalg op, as expressions."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects.arith import CmpFPredicate, CmpIPredicate

from confluir import dtypes
from confluir.codegen.graph import folding
from confluir.codegen.graph.expr import Constant, Expr, Opaque
from confluir.codegen.graph.ops import Op
from confluir.codegen.read.state import Reading, Unreadable
from confluir.dtypes import DType
from confluir.formula import Size, ceildiv, loop_symbols, maximum, minimum
from confluir.ir import locations
from confluir.ir.types import scalar_dtype
from confluir.runtime.abi import Check

_OPS = {op.value: op for op in Op}
_PREDICATES = {"arith.cmpf": CmpFPredicate, "arith.cmpi": CmpIPredicate}
_INDEX_CASTS = {"arith.index_cast": Op.EXTSI, "arith.index_castui": Op.EXTUI}
# Whoever divided sizes knew the divisor to be positive, and for the unsigned ops the dividend too, though we may not.
_INDEX_DIVISIONS = {
    "arith.floordivsi": operator.floordiv,
    "arith.divui": operator.floordiv,
    "arith.remui": operator.mod,
}


class ScalarReader:
    """`positions` are those of the element that is computed. Without them, the integers are sizes."""

    def __init__(self, reading: Reading, positions: Sequence[Size] | None = None) -> None:
        self._reading, self._values, self._positions = reading, reading.values, positions
        self.checks: list[tuple[Check, tuple[Expr, ...]]] = []

    def block(self, block: ir.Block, arguments: Sequence[Expr]) -> list[Expr]:
        """What the block yields, with each of its assertions attached."""
        self._values.update(zip(block.arguments, arguments, strict=True))
        *body, terminator = block.operations
        for op in body:
            self.read(op.operation)
        return [self.checked(self._operand(value)) for value in terminator.operands]

    def checked(self, value: Expr) -> Expr:
        for check, operands in self.checks:
            value = folding.checked(check, value, *operands)
        return value

    def read(self, op: ir.Operation) -> None:
        if op.name == "cf.assert":
            check, reported = describe_assertion(op)
            self.checks.append((check, tuple(self._values[value] for value in [op.operands[0], *reported])))
        elif op.name == "scf.if" and len(op.results) and not any(map(_is_shaped, op.results)):
            sides = [ScalarReader(self._reading, self._positions).block(region.blocks[0], []) for region in op.regions]
            chosen = [folding.when(self._values[op.operands[0]], *pair) for pair in zip(*sides, strict=True)]
            self._values.update(zip(op.results, chosen, strict=True))
        elif len(op.results) == 1 and not _is_shaped(op.result) and not len(op.regions):
            self._values[op.result] = self._value(op, [self._operand(value) for value in op.operands])
        else:
            raise Unreadable

    def _operand(self, value: ir.Value) -> Any:
        """Nothing bounds an integer argument, so arithmetic on it in a tensor may wrap around."""
        known = self._values[value]
        is_element = self._positions is not None and not isinstance(value.type, ir.IndexType)
        size = folding.as_formula(known) if is_element and isinstance(known, Expr) else None
        is_unbounded = size is not None and not known.free.isdisjoint(self._reading.plain_integers)
        return Opaque(known.dtype, known) if is_unbounded else known

    def _value(self, op: ir.Operation, operands: list[Any]) -> Expr:
        name, attributes = op.name, op.attributes
        if not isinstance(op.result.type, ir.IndexType | ir.IntegerType | ir.FloatType):
            raise Unreadable
        dtype = scalar_dtype(op.result.type)
        if name == "arith.constant":
            value = attributes["value"]
            return folding.constant(bool(value) if dtype is dtypes.bool_ else value.value, dtype)
        if name == "linalg.index" and self._positions is not None:
            return folding.index(self._positions[attributes["dim"].value])
        if name == "tensor.dim" and isinstance(operands[1], Constant):
            return folding.index(operands[0].shape[int(operands[1].value)])
        if name == "tensor.extract":
            node, *positions = operands
            return node.at([folding.as_index(*pair) for pair in zip(positions, node.shape, strict=True)])
        if not all(isinstance(operand, Expr) for operand in operands):
            raise Unreadable
        formulas = [size for size in map(folding.as_formula, operands) if size is not None]
        if len(formulas) == len(operands):
            if name in ("affine.apply", "affine.min", "affine.max"):
                extreme = minimum if name == "affine.min" else maximum
                return folding.index(functools.reduce(extreme, evaluate_map(attributes["map"].value, formulas)))
            if name in _INDEX_DIVISIONS and isinstance(op.result.type, ir.IndexType) and not loop_symbols(formulas[1]):
                return folding.index(_INDEX_DIVISIONS[name](*formulas))
        return self._arithmetic(op, dtype, operands)

    def _arithmetic(self, op: ir.Operation, dtype: DType, operands: list[Expr]) -> Expr:
        on_sizes = self._positions is None or any(isinstance(value.type, ir.IndexType) for value in op.operands)
        fits = folding.fits_as_size if on_sizes else folding.fits_as_element
        if op.name in _PREDICATES:
            predicate = _PREDICATES[op.name](op.attributes["predicate"].value)
            return folding.compare(predicate, operands[0], operands[1], fits)
        if op.name in _INDEX_CASTS:
            is_wider = dtype.bits > operands[0].dtype.bits
            return folding.apply(_INDEX_CASTS[op.name] if is_wider else Op.TRUNCI, dtype, *operands)
        if op.name not in _OPS:
            raise Unreadable
        return folding.apply(_OPS[op.name], dtype, *operands, fits=fits)


def evaluate_map(affine_map: ir.AffineMap, operands: Sequence[Size]) -> list[Size]:
    def evaluate(term: Any) -> Size:
        if isinstance(term, ir.AffineConstantExpr):
            return term.value
        if isinstance(term, ir.AffineDimExpr | ir.AffineSymbolExpr):
            return operands[term.position + affine_map.n_dims * isinstance(term, ir.AffineSymbolExpr)]
        a, b = evaluate(term.lhs), evaluate(term.rhs)
        if isinstance(term, ir.AffineAddExpr | ir.AffineMulExpr):
            return a + b if isinstance(term, ir.AffineAddExpr) else a * b
        if isinstance(term, ir.AffineModExpr):
            return a % b
        return ceildiv(a, b) if isinstance(term, ir.AffineCeilDivExpr) else a // b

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
