"""Moves each matched chain into the region of a `torch.operator "<provider>.graph"`."""

from collections.abc import Sequence

from torch_mlir import ir

from confluir.ir.context import clone, count_uses, create
from confluir.offload.partition.candidates import body_of
from confluir.offload.partition.matching import Match

_PLUMBING = ("torch.constant.", "torch.prim.ListConstruct", "torch.tensor_static_info_cast")


def outline(module: ir.Module, matches: Sequence[Match], provider: str) -> dict[ir.Operation, list[int]]:
    """For each match in turn, the new op and which of its operands each of the region's inputs is."""
    graphs: dict[ir.Operation, list[int]] = {}
    replaced: dict[ir.Value, ir.Value] = {}
    for match in matches:
        inputs, last = [replaced.get(value, value) for value in match.inputs], match.chain[-1].op
        operands = list(dict.fromkeys(inputs))
        attributes = {"name": ir.StringAttr.get(f"{provider}.graph")}
        with ir.InsertionPoint(last), match.chain[0].op.location:
            graph = ir.Operation.create("torch.operator", [last.result.type], operands, attributes, regions=1).operation
            block = graph.regions[0].blocks.append(*(value.type for value in operands))
            with ir.InsertionPoint(block):
                result = _copied(last.result, dict(zip(operands, block.arguments, strict=True)))
                create("torch.operator_terminator", None, [result])
        last.result.replace_all_uses_with(graph.result)
        replaced[last.result] = graph.result
        graphs[graph] = [operands.index(value) for value in inputs]

    moved = {candidate.op for match in matches for candidate in match.chain}
    for op in reversed([view.operation for view in body_of(module)]):
        if (op in moved or op.name.startswith(_PLUMBING)) and not count_uses(op.result):
            op.erase()
    return graphs


def _copied(value: ir.Value, copies: dict[ir.Value, ir.Value]) -> ir.Value:
    if value not in copies:
        op = value.owner.operation
        copies[value] = clone(op, {operand: _copied(operand, copies) for operand in op.operands}).result
    return copies[value]
