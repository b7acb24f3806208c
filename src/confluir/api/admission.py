"""Holds a captured module to the stated limits, whichever frontend made it."""

import contextlib
import math

from torch_mlir import ir

from confluir.errors import UnsupportedError
from confluir.ir import locations
from confluir.ir.context import main_function
from confluir.ir.types import is_tensor, read_tensor_type
from confluir.runtime import limits

_NOT_OPERATIONS = ("torch.constant.", "torch.prim.List", "arith.constant")


def check_limits(module: ir.Module) -> None:
    count = 0
    places: dict[ir.Type, ir.Value] = {}
    pending = [(block, 0) for block in main_function(module).regions[0]]
    while pending:
        block, depth = pending.pop()
        limits.check_control_depth(depth)
        places |= {argument.type: argument for argument in block.arguments}
        for view in block:
            op = view.operation
            if op.name.startswith(_NOT_OPERATIONS):
                continue
            count += 1
            limits.check_operations(count)
            for result in op.results:
                places.setdefault(result.type, result)
            if not op.name.startswith("linalg."):  # its body computes one element
                pending += [(inner, depth + 1) for region in op.regions for inner in region]
    for type_, value in places.items():
        sizes: tuple[int | None, ...] = ()
        with contextlib.suppress(UnsupportedError):  # the step that meets such a type has more to say
            sizes = read_tensor_type(type_)[0] if is_tensor(type_) else ()
        if problem := _excess(sizes):
            raise UnsupportedError(f"the tensor at {locations.describe(value.location)} has {problem}")


def _excess(sizes: tuple[int | None, ...]) -> str | None:
    if len(sizes) > limits.MAX_RANK:
        return f"{len(sizes)} dimensions, and the limit is {limits.MAX_RANK}"
    if (elements := math.prod(size or 1 for size in sizes)) > limits.MAX_ELEMENTS and 0 not in sizes:
        return f"{elements:,} elements, and the limit is {limits.MAX_ELEMENTS:,}"
    return None
