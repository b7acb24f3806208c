"""Which tensors a call to torch takes, makes and updates, and which of them share memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._C import _functorch

# These turn a tensor's data into Python's values.
READERS = ("item", "tolist", "_local_scalar_dense", "equal", "allclose")

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_IN_PLACE = frozenset(("__setitem__", *(f"__i{operator}__" for operator in _OPERATORS)))


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def name_of_function(function: Any) -> str:
    """The same for a method, a function and any overload of an op."""
    return getattr(function, "__name__", "").partition(".")[0]


def storage_of(tensor: torch.Tensor) -> int:
    """A number that a tensor shares with its views, for as long as one of them lives."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def call_and_find_updates(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], operands: Sequence[torch.Tensor]
) -> tuple[Any, list[torch.Tensor]]:
    """The result, and those of `operands` whose memory the call wrote."""
    before = _versions(operands)
    result = function(*args, **kwargs)
    updated = [tensor for tensor, old, new in zip(operands, before, _versions(operands), strict=True) if old != new]
    if None in before:  # inference mode counts no versions, so go by the names
        name = name_of_function(function)
        is_in_place = (name.endswith("_") and not name.endswith("__")) or name in _IN_PLACE or kwargs.get("inplace")
        updated += tensors_in(args[0] if is_in_place and args else kwargs.get("out"))
    return result, updated


def _versions(tensors: Sequence[torch.Tensor]) -> list[int | None]:
    with torch._C.DisableTorchFunction():
        return [None if tensor.is_inference() else tensor._version for tensor in tensors]
