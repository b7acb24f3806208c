"""Ops that rearrange elements by position."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch_mlir import ir

from confluir.formula import Size, is_nonnegative, maximum, product
from confluir.ir import shapes
from confluir.ir.builder import active_builder
from confluir.ir.context import create
from confluir.ir.tensor import Operand, Tensor, TensorType
from confluir.ir.types import builtin_tensor_type, integer, static_or_dynamic
from confluir.lowering.linalg.loops import empty, filled, mixed, tabulate
from confluir.lowering.linalg.scalar import constant
from confluir.lowering.registry import linalg_rule


def tensor_op(
    name: str,
    out: TensorType,
    tensors: Sequence[Tensor],
    lists: dict[str, Sequence[Size | ir.Value]],
    **attributes: Any,
) -> ir.Operation:
    """An op of the tensor dialect, whose lists of sizes are split into attributes and operands."""
    groups = [[active_builder.get().as_builtin(tensor)] for tensor in tensors]
    for key, sizes in lists.items():
        attributes[f"static_{key}"] = ir.DenseI64ArrayAttr.get(static_or_dynamic(sizes))
        groups.append([value for value in mixed(sizes) if not isinstance(value, int)])
    if len(lists) > 1:
        attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([len(group) for group in groups])
    operands = [value for group in groups for value in group]
    return ir.Operation.create(
        f"tensor.{name}", [builtin_tensor_type(*out)], operands, attributes, regions=name == "pad"
    )


def _reassociation(counts: Sequence[int]) -> ir.Attribute:
    groups = [range(sum(counts[:group]), sum(counts[: group + 1])) for group in range(len(counts))]
    return ir.ArrayAttr.get([ir.ArrayAttr.get([integer(dim) for dim in group]) for group in groups])


def _matching_runs(old: Sequence[Size], new: Sequence[Size]) -> tuple[list[int], list[int]]:
    """Cut both shapes into as many runs as possible that hold the same number of elements."""
    cuts = [(0, 0)]
    for end in range(1, len(old)):
        later = range(cuts[-1][1] + 1, len(new))
        match = next((other for other in later if product(new[:other]) == product(old[:end])), None)
        if match is not None:
            cuts.append((end, match))
    cuts.append((len(old), len(new)))
    steps = [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(cuts)]
    return [step[0] for step in steps], [step[1] for step in steps]


@linalg_rule("view")
def view(out: TensorType, x: Tensor, _: Any) -> Tensor:
    if x.shape == out.shape:
        return x
    if x.numel == 0 or product(out.shape) == 0:
        return empty(*out)
    if not x.rank or not out.shape:
        return tabulate(out, lambda at, _: at.read(x, [0] * x.rank))
    old_runs, new_runs = _matching_runs(x.shape, out.shape)
    if len(old_runs) < x.rank:
        starts = [sum(old_runs[:run]) for run in range(len(old_runs))]
        flat = TensorType(tuple(product(x.shape[at : at + n]) for at, n in zip(starts, old_runs, strict=True)), x.dtype)
        x = Tensor(tensor_op("collapse_shape", flat, [x], {}, reassociation=_reassociation(old_runs)).result, *flat)
    starts = [sum(new_runs[:run]) for run in range(len(new_runs))]
    x = _cast(x, [product(out.shape[at : at + n]) for at, n in zip(starts, new_runs, strict=True)])
    if len(new_runs) == len(out.shape):
        return x
    op = tensor_op("expand_shape", out, [x], {"output_shape": out.shape}, reassociation=_reassociation(new_runs))
    return Tensor(op.result, *out)


def _cast(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """`x` under a shape that a guard has shown to be the same."""
    value, type_ = active_builder.get().as_builtin(x), builtin_tensor_type(shape, x.dtype)
    return Tensor(value if value.type == type_ else create("tensor.cast", type_, [value]), shape, x.dtype)


@linalg_rule("permute")
def permute(out: TensorType, x: Tensor, dims: Sequence[int]) -> Tensor:
    order = [x.axis(dim) for dim in dims]
    return tabulate(out, lambda at, i: at.read(x, [i[order.index(dim)] for dim in range(x.rank)]))


@linalg_rule("broadcast_to")
def broadcast_to(out: TensorType, x: Tensor, _: Any) -> Tensor:
    return x if x.shape == out.shape else tabulate(out, lambda at, i: at.broadcast(x, i))


@linalg_rule("flip")
def flip(out: TensorType, x: Tensor, dims: Sequence[int]) -> Tensor:
    if not dims:
        return x
    flipped = x.axes(dims)
    return tabulate(out, lambda at, i: at.read(x, [x.shape[d] - 1 - p if d in flipped else p for d, p in enumerate(i)]))


def _region(x: Tensor, dim: int, start: Size | None, end: Size | None, step: Size) -> dict[str, Sequence[Size]]:
    dim = x.axis(dim)
    first, length = shapes.slice_bounds(x.shape[dim], start, end, step)
    return {
        "offsets": shapes.replaced([0] * x.rank, dim, first),
        "sizes": shapes.replaced(x.shape, dim, length),
        "strides": shapes.replaced([1] * x.rank, dim, step),
    }


@linalg_rule("slice.Tensor")
def slice_(out: TensorType, x: Tensor, *where: Any) -> Tensor:
    if x.shape == out.shape:
        return x
    if product(out.shape) == 0:
        return empty(*out)
    return extract(x, _region(x, *where))


def extract(x: Tensor, region: dict[str, Sequence[Size]]) -> Tensor:
    out = TensorType(tuple(region["sizes"]), x.dtype)
    return Tensor(tensor_op("extract_slice", out, [x], region).result, *out)


def insert(source: Tensor, x: Tensor, region: dict[str, Sequence[Size]]) -> Tensor:
    out = TensorType(x.shape, x.dtype)
    return Tensor(tensor_op("insert_slice", out, [source, x], region).result, *out)


@linalg_rule("slice_scatter")
def slice_scatter(out: TensorType, x: Tensor, source: Tensor, *where: Any) -> Tensor:
    region = _region(x, *where)
    if product(region["sizes"]) == 0:
        return x
    source = _cast(source.to(x.dtype).expand(region["sizes"]), region["sizes"])
    return insert(source, x, region)


@linalg_rule("cat")
def cat(out: TensorType, tensors: Sequence[Tensor], dim: int) -> Tensor:
    dim = tensors[0].axis(dim)
    parts = [_cast(x.to(out.dtype), shapes.replaced(out.shape, dim, x.shape[dim])) for x in tensors]
    return Tensor(tensor_op("concat", out, parts, {}, dim=integer(dim)).result, *out)


@linalg_rule("constant_pad_nd")
def pad(out: TensorType, x: Tensor, amounts: Sequence[Size], value: Operand) -> Tensor:
    if not isinstance(value, int | float):
        raise TypeError("the value to pad with must be a constant")
    if x.numel == 0:
        return filled(out, value)
    all_amounts = [*amounts, *[0] * (2 * x.rank - len(amounts))]
    before, after = all_amounts[-2::-2], all_amounts[::-2]
    low, high = [maximum(amount, 0) for amount in before], [maximum(amount, 0) for amount in after]
    result = grow(x, low, high, value)
    for dim, size in enumerate(out.shape):
        if not (is_nonnegative(before[dim]) and is_nonnegative(after[dim])):
            result = result.narrow(dim, low[dim] - before[dim], size)
    return result


def grow(x: Tensor, low: Sequence[Size], high: Sequence[Size], value: float) -> Tensor:
    grown = TensorType(tuple(sum(sizes) for sizes in zip(low, x.shape, high, strict=True)), x.dtype)
    fill = constant(value, x.dtype)
    op = tensor_op("pad", grown, [x], {"low": low, "high": high})
    block = op.regions[0].blocks.append(*[ir.IndexType.get()] * x.rank, arg_locs=[ir.Location.current] * x.rank)
    with ir.InsertionPoint(block):
        create("tensor.yield", None, [fill.value])
    return Tensor(op.result, *grown)
