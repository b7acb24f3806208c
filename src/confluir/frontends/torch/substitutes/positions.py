"""Positions that are held in tensors, as in `cache[step] = row`. Export can read at one, but not write or narrow."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

_BASIC = (int, slice, torch.SymInt)
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)  # uint8 makes a mask


def _is_position(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 0 and value.dtype in _INTEGERS and is_fake(value)


def _depends_on_data(bound: Any) -> bool:
    return isinstance(bound, torch.SymInt) and bool(free_unbacked_symbols(bound))


def _as_number(part: Any) -> Any:
    if isinstance(part, slice):
        return slice(*map(_as_number, (part.start, part.stop, part.step)))
    return part.item() if _is_position(part) else part


def assign(x: torch.Tensor, key: Any, value: Any) -> Any:
    parts = key if type(key) is tuple else (key,)
    bounds = [bound for part in parts if isinstance(part, slice) for bound in (part.start, part.stop, part.step)]
    if not any(map(_is_position, [*parts, *bounds])) and not any(map(_depends_on_data, bounds)):
        return NotImplemented
    if not all(part is None or part is ... or type(part) in _BASIC or _is_position(part) for part in parts):
        return NotImplemented
    target = x[tuple(map(_as_number, parts))]
    if not isinstance(value, torch.Tensor):
        target.fill_(value)
    else:
        target.copy_(value.reshape(value.shape[value.ndim - target.ndim :]) if value.ndim > target.ndim else value)
    return None


def narrow(input: torch.Tensor, dim: int, start: Any, length: Any) -> Any:
    return input.narrow(dim, _as_number(start), _as_number(length)) if _is_position(start) else NotImplemented
