"""For ops with many optional inputs."""

from collections.abc import Sequence
from typing import Any

from confluir.errors import UnsupportedError
from confluir.ir.tensor import Tensor


def first_inputs(inputs: Sequence[Any], count: int) -> list[Any]:
    """With None for those that are left out. Any later one is refused."""
    for position, given in enumerate(inputs[count:], count):
        if given is not None:
            raise UnsupportedError(f"its input {position} is not supported")
    return [*inputs, *[None] * count][:count]


def plus(x: Tensor, *terms: Tensor | None) -> Tensor:
    return sum((term for term in terms if term is not None), x)
