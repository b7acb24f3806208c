"""Keeps upstream's folders away from constant tensors.

They read a negative integer as unsigned beside a float, divide integers as unsigned, give a remainder the sign of the
dividend, and compare a float's bits with an integer. Every pass of upstream's folds as it goes, and so will those of
whoever takes our export, so such an operand is spelled `maximum(x, x)`, which nothing folds.
"""

from collections.abc import Container, Iterator

from torch_mlir import ir

from confluir.ir.context import create, main_function, nested_ops
from confluir.lowering.unsupported import op_name

_FOLDED = ("add", "sub", "rsub", "mul", "div", "remainder", "eq", "ne", "lt", "le", "gt", "ge")
_NEVER_FOLDED = ("aten.maximum", "aten.minimum", "aten.arange", "aten.arange.start", "aten.arange.start_step")


def exposed_operands(module: ir.Module, whole: Container[str] | None = None) -> Iterator[tuple[ir.Operation, int]]:
    """Each op that upstream might fold wrongly, with the position of an operand whose hiding prevents that.

    With `whole`, every other aten op is about to be decomposed, perhaps into such ops.
    """
    constants: set[ir.Value] = set()
    for op in list(nested_ops(main_function(module))):
        name, tensors = op_name(op), [n for n, value in enumerate(op.operands) if _holds_tensors(value)]
        known = [n for n in tensors if op.operands[n] in constants]
        plain = [n for n in known if _is_value_tensor(op.operands[n])]
        is_aten = name.startswith("aten.") and op.name != "torch.operator" and any(map(_holds_tensors, op.results))
        if is_aten and (name.split(".")[1] in _FOLDED or _makes_unsigned(op)):
            yield from ((op, n) for n in plain[: known == tensors])
        elif is_aten and whole is not None and name not in whole and plain:
            yield from ((op, n) for n in plain)
        elif name not in _NEVER_FOLDED and (known == tensors or _may_pick_a_constant(name, known)):
            constants.update(op.results)


def hide_constants(module: ir.Module, whole: Container[str] | None = None) -> None:
    for op, position in exposed_operands(module, whole):
        with ir.InsertionPoint(op), op.location:
            value = op.operands[position]
            op.operands[position] = create("torch.aten.maximum", value.type, [value, value])


def _makes_unsigned(op: ir.Operation) -> bool:
    """TOSA folds this into a constant that its own verifier rejects."""
    return op_name(op) == "aten.to.dtype" and ",ui" in str(op.result.type)


def _may_pick_a_constant(name: str, known: list[int]) -> bool:
    return bool(known) if name == "prim.ListConstruct" else name == "aten.where.self" and 0 in known and len(known) > 1


def _holds_tensors(value: ir.Value) -> bool:
    return "tensor" in str(value.type)


def _is_value_tensor(value: ir.Value) -> bool:
    return str(value.type).startswith("!torch.vtensor<")
