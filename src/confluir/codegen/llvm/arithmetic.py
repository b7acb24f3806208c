"""Each scalar op of `arith` and `math`, on scalars or vectors, and safe whatever the masked-off lanes hold."""

import math
from collections.abc import Sequence

from confluir import dtypes
from confluir.codegen.graph.expr import Expr
from confluir.codegen.llvm import storage
from confluir.codegen.llvm.builder import Value
from confluir.codegen.llvm.vector_math import APPROXIMATIONS, DOMAINS
from confluir.dtypes import DType
from confluir.ir.context import create

_FROM_LIBM = {
    f"math.{name}": name.removesuffix("f") if name == "powf" else name
    for name in (
        *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "cbrt", "powf", "atan2"),
        *(variant for base in ("sin", "cos", "tan") for variant in (base, f"a{base}", f"{base}h", f"a{base}h")),
    )
}
_BOUNDS = {"arith.maximumf": Value.maximum, "arith.minimumf": Value.minimum}
_DIVISIONS = ("divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui")
_EXACT = ("arith.select", "arith.extf", "arith.negf", "math.absf", "arith.maximumf", "arith.minimumf")


def compute(expr: Expr, operands: Sequence[Value]) -> Value:
    first = operands[0]
    if expr.op == "arith.bitcast":
        raw = storage.encode(first, expr.args[0].dtype)
        return storage.decode(raw.convert("bitcast", storage.stored_type(expr.dtype)), expr.dtype)
    if expr.op in ("arith.cmpf", "arith.cmpi"):
        return first.compare(expr.detail, operands[1])
    if expr.op in _BOUNDS and expr.args[1].op == "constant" and not math.isnan(expr.args[1].detail):
        return _BOUNDS[expr.op](*operands)  # one instruction, since only the first can be NaN
    is_exp2 = expr.op == "math.powf" and expr.args[0].op == "constant" and expr.args[0].detail == 2
    result = (
        operate("math.exp2", expr.dtype.wide, operands[1]) if is_exp2 else operate(expr.op, expr.dtype.wide, *operands)
    )
    return result if expr.op in _EXACT else storage.rounded(result, expr.dtype)


def operate(op: str, dtype: DType, first: Value, *rest: Value) -> Value:
    name = op.partition(".")[2]
    if name in ("extf", "truncf") and first.dtype is dtype:
        return first
    if op in APPROXIMATIONS and dtype is dtypes.float32:
        return _approximate(op, [first, *rest])
    if op in _FROM_LIBM:
        return _lane_by_lane(op, [first, *rest])
    if name in ("maximumf", "minimumf"):
        # LLVM would also order the two zeros, at twice the cost; PyTorch does not.
        return ((first > rest[0] if name == "maximumf" else first < rest[0]) | (first != first)).select(first, rest[0])
    if name in _DIVISIONS:
        return _divide(name, first, rest[0])
    if name == "fma":
        return first.multiply_add(*rest)
    if name == "fpowi":
        return operate("math.powf", dtype, first, rest[0].convert("sitofp", dtype))
    if name == "ipowi":
        return _integer_power(first, rest[0])
    result = first.apply(op, *rest, dtype=dtype)
    # Out of range these give poison, which would slip through the clamp on an index.
    return result.apply("llvm.freeze") if name in ("fptosi", "fptoui", "shli", "shrsi", "shrui") else result


def _divide(name: str, a: Value, b: Value) -> Value:
    """Some CPUs trap on a zero divisor, and on the lowest integer over -1."""
    if name.endswith("ui"):
        return a.apply(f"arith.{name}", (b == 0).select(1, b))
    result = a.apply(f"arith.{name}", ((b == 0) | (b == -1)).select(1, b))
    return result if name == "remsi" else (b == -1).select(0 - a, result)


def _integer_power(base: Value, exponent: Value) -> Value:
    width = max(base.width, exponent.width)

    def square(power: Value, factor: Value, bits: Value) -> list[Value]:
        return [(bits > 1).any(), ((bits & 1) != 0).select(power * factor, power), factor * factor, bits >> 1]

    start = [base.like(1), base, (exponent < 0).select(exponent & 1, exponent)]
    power, _, _ = base.code.repeat(square, [value.spread(width) for value in start])
    return ((exponent < 0) & (base != 1) & (base != -1)).select(0, power)


def _approximate(op: str, operands: Sequence[Value]) -> Value:
    result = APPROXIMATIONS[op](*operands)
    if op not in DOMAINS:
        return result
    # Lane by lane, so that no result depends on what its neighbours hold.
    is_inside = DOMAINS[op](*operands)
    return result.code.branch(
        (~is_inside).any(),
        lambda: [is_inside.select(result, _lane_by_lane(op, operands))],
        lambda: [result],
        [(result.dtype, result.width)],
    )[0]


def _lane_by_lane(op: str, operands: Sequence[Value]) -> Value:
    code, dtype, width = operands[0].code, operands[0].dtype, max(operand.width for operand in operands)
    function = _FROM_LIBM[op] + "f" * (dtype is dtypes.float32)
    if not width:
        return code.call(function, *operands, result=dtype)

    def one(lane: Value, results: Value) -> list[Value]:
        element = code.call(function, *(x.lane(lane) if x.width else x for x in operands), result=dtype)
        ssa = create("llvm.insertelement", results.ssa.type, [results.ssa, element.ssa, lane.ssa])
        return [Value(code, ssa, dtype, width)]

    return code.loop(0, width, 1, one, [code.constant(0, dtype, width)])[0]
