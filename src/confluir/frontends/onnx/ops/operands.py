"""For the operands of ONNX Runtime's ops: most are optional, and some may be larger than needed."""

from collections.abc import Sequence
from typing import Any

from confluir.errors import UnsupportedError
from confluir.formula import Size
from confluir.ir import shapes
from confluir.ir.tensor import Tensor


def first_inputs(inputs: Sequence[Any], count: int) -> list[Any]:
    """With None for those that are left out. Any later one is refused."""
    for position, given in enumerate(inputs[count:], count):
        if given is not None:
            raise UnsupportedError(f"its input {position} is not supported")
    return [*inputs, *[None] * count][:count]


def plus(x: Tensor, *terms: Tensor | None) -> Tensor:
    return sum((term for term in terms if term is not None), x)


def with_row_length(table: Tensor, length: Size) -> Tensor:
    """ONNX Runtime accepts a table with longer rows, and reads its memory as if they had this length."""
    rows, own = table.shape
    if own == length:
        return table
    shapes.require(own - length, f"rows of {own} to have at least {length} elements")
    return table.reshape([table.numel]).narrow(0, 0, rows * length).reshape([rows, length])
