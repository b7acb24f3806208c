"""Division that rounds down, from `fmod`. Upstream divides integers as floats, and rounds the wrong way."""

from collections.abc import Callable
from typing import Any

from confluir.ir.ops import where
from confluir.ir.tensor import Tensor, emit


def _is_short(rest: Tensor, b: Tensor) -> Tensor:
    """Whether the quotient was rounded up."""
    return (rest != 0) & ((rest < 0) ^ (b < 0))


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = emit("fmod.Tensor", a, b)
    return where(_is_short(rest, b), rest + b, rest)


def rules(truncated: Callable[[Tensor, Tensor], Tensor]) -> dict[str, Callable[..., Any]]:
    """`truncated` is the dialect's division that rounds to zero."""

    def divide(a: Tensor, b: Tensor, mode: str) -> Tensor:
        if mode == "trunc":
            return truncated(a, b)
        if not a.dtype.is_float:
            whole = truncated(a, b)
            return where(_is_short(a - whole * b, b), whole - 1, whole)
        # As in Python: floor(a / b) would be wrong where the division rounds up to a whole number.
        rest = emit("fmod.Tensor", a, b)
        whole = emit("round", (a - rest) / b)
        return where(b == 0, a / b, where(_is_short(rest, b), whole - 1, whole))

    return {"div.Tensor_mode": divide, "remainder.Tensor": _remainder}
