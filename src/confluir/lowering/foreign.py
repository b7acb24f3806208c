"""Helps upstream take TOSA and StableHLO with dynamic sizes to linalg.

There a dynamic size may turn out to be 1 and broadcast. In our code such sizes have to agree.
"""

from torch_mlir import ir

from confluir.ir.context import create, main_function
from confluir.ir.types import is_tensor


def prepare_stablehlo(module: ir.Module) -> None:
    """Upstream lowers no dynamic reshape, and a dynamic broadcast only if it is told which dimensions stretch."""
    for op in list(main_function(module).regions[0].blocks[0]):
        if op.operation.name == "stablehlo.dynamic_reshape":
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(create("tensor.reshape", op.result.type, list(op.operands)))
            op.erase()
        elif op.operation.name == "stablehlo.dynamic_broadcast_in_dim":
            sizes = list(op.operands[0].type.shape)
            for name, stretches in (("known_expanding_dimensions", True), ("known_nonexpanding_dimensions", False)):
                dims = [dim for dim, size in enumerate(sizes) if (size == 1) == stretches]
                op.attributes[name] = ir.DenseI64ArrayAttr.get(dims)


def drop_broadcast_branches(module: ir.Module) -> None:
    """Upstream's lowering of TOSA branches on whether each dynamic size is 1."""
    for op in list(main_function(module).regions[0].blocks[0]):
        if op.operation.name != "scf.if" or len(op.results) != 1 or not is_tensor(op.result.type):
            continue
        otherwise = list(op.regions[1].blocks[0])
        if len(otherwise) == 1 and _tests_for_one(op.operands[0]):
            op.result.replace_all_uses_with(otherwise[0].operands[0])
            op.erase()


def _tests_for_one(condition: ir.Value) -> bool:
    if not isinstance(condition, ir.OpResult) or condition.owner.operation.name != "arith.cmpi":
        return False
    return isinstance(condition.owner.operands[0].type, ir.IndexType)
