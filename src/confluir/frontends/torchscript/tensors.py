"""The ops that take or make tensors: PyTorch's own, and those that TorchScript adds between tensors and numbers."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from confluir.errors import UnsupportedError
from confluir.frontends.torch.substitutes.recurrent import KINDS
from confluir.frontends.torchscript import numbers, rows
from confluir.frontends.torchscript.fused import FUSED
from confluir.frontends.torchscript.machine import Machine
from confluir.frontends.torchscript.memory import key_of
from confluir.frontends.torchscript.schemas import find_operator
from confluir.frontends.torchscript.values import (
    SYMBOLIC,
    Box,
    Rows,
    boxed,
    item,
    number_type,
    parts_of,
    rows_of,
    settled,
    unboxed,
)

# TorchScript passes each of these as its number in C++.
_DTYPES = [
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128, torch.bool, torch.qint8, torch.quint8, torch.qint32),
    *(torch.bfloat16, torch.quint4x2, torch.quint2x4, torch.bits1x8, torch.bits2x4, torch.bits4x2, torch.bits8),
    *(torch.bits16, torch.float8_e5m2, torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.float8_e4m3fnuz),
    *(torch.uint16, torch.uint32, torch.uint64),
]
_ENUMS: dict[str, list[Any]] = {
    "ScalarType": _DTYPES,
    "Layout": [torch.strided, torch.sparse_coo, torch.sparse_csr],
    "MemoryFormat": [torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d],
}
_QUERIES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("aten.size", "prim.shape"), lambda x, *dim: x.size(*dim) if dim else list(x.shape)),
    **dict.fromkeys(("aten.detach", "prim.data"), torch.ops.aten.alias.default),
    **dict.fromkeys(("aten.detach_", "aten.requires_grad_", "aten.cpu"), lambda x, *_: x),
    "aten.is_nonzero": lambda x: numbers.to_bool(item(x)),
    "aten.dim": lambda x: x.dim(),
    "aten.numel": lambda x: x.numel(),
    "aten.len": lambda x: x.size(0),
    "aten.stride": lambda x, *dim: x.stride(*dim) if dim else list(x.stride()),
    "aten.storage_offset": lambda x: x.storage_offset(),
    "aten.is_floating_point": lambda x: x.is_floating_point(),
    "aten.is_complex": lambda x: x.is_complex(),
    "aten.element_size": lambda x: x.element_size(),
    "aten.equal": lambda a, b: a.shape == b.shape and item((a == b).all()),
    "aten.allclose": lambda *operands: item(torch.isclose(*operands).all()),
    "aten._shape_as_tensor": lambda x: _tensor(list(x.shape)),
    "prim.dtype": lambda x: _DTYPES.index(x.dtype),
    "prim.tolist": lambda x, *_: _to_list(x),
}
_TO_NUMBER: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("aten.item", "aten._local_scalar_dense", "aten.ScalarImplicit"), lambda x: x),
    **dict.fromkeys(("aten.Int", "aten.IntImplicit"), numbers.to_int),
    **dict.fromkeys(("aten.Float", "aten.FloatImplicit"), numbers.to_float),
    "aten.Bool": numbers.to_bool,
}
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "aten.add": lambda a, b, alpha: a + b * alpha,
    "aten.sub": lambda a, b, alpha: a - b * alpha,
    "aten.rsub": lambda a, b, alpha: b - a * alpha,
    "aten.mul": lambda a, b: None if numbers.product_may_wrap(a, b) else a * b,
    "aten.neg": operator.neg,
    "aten.floor_divide": operator.floordiv,
    "aten.remainder": operator.mod,
    "aten.div": lambda a, b, mode=None: (
        a // b if mode == "floor" or (mode and settled((a >= 0) & (b > 0)) is True) else None
    ),
}
_VIEW_OR_COPY = ("aten.contiguous", "aten.reshape", "aten.reshape_as", "aten.flatten", "aten.ravel")  # by the strides
# Called by these names, they get the substitutes that keep sizes dynamic.
_BY_FUNCTION = {
    **{f"aten.{kind}.input": getattr(torch, kind) for kind in KINDS},
    **{f"aten.{name}": getattr(torch, name) for name in ("max_pool1d", "linspace", "take_along_dim")},
    **{f"aten.{name}": getattr(torch, name) for name in ("roll", "diff", "logsumexp", "cummax", "cummin")},
}


def evaluate(machine: Machine, name: str, base: str, operands: list[Any]) -> Any:
    first = operands[0] if operands else None
    if name in ("copy.to_vtensor", "copy.to_tensor"):
        return first.clone() if machine.memory.is_written and isinstance(first, torch.Tensor) else first
    if name == "overwrite.tensor.contents":
        return operands[1].copy_(unboxed(first))
    if base == "prim.NumToTensor":
        return Box(first, number_type(first))
    if base in ("aten.tensor", "aten.as_tensor") and not isinstance(first, torch.Tensor | Box):
        return _tensor(*operands[:2])
    if base in _VIEW_OR_COPY and isinstance(first, torch.Tensor) and key_of(first) in machine.memory.rearranged:
        either = _call(name, find_operator(name), operands).clone()
        return machine.memory.may_be(either, machine.memory.origins([first]))
    if isinstance(first, torch.Tensor | Box) and (result := _on_tensor(name, base, operands)) is not NotImplemented:
        return result
    if (op := find_operator(name)) is None or not _has_tensors(op):
        return NotImplemented
    return _call(name, op, operands)


def _on_tensor(name: str, base: str, operands: list[Any]) -> Any:
    x, *rest = operands
    if base in _TO_NUMBER:
        return _TO_NUMBER[base](x.number if isinstance(x, Box) else item(unboxed(x)))
    if isinstance(x, Box):
        sizes = [
            each.number if isinstance(each, Box) and each.dtype in (None, torch.int64) else each for each in operands
        ]
        if base in _ON_SIZES and all(number_type(n) is torch.int64 or n is None or isinstance(n, str) for n in sizes):
            size = _ON_SIZES[base](*sizes)
            return NotImplemented if size is None else Box(size, torch.int64)
        if base in ("aten.detach", "aten.contiguous") or (name == "aten.to.dtype" and _DTYPES[rest[0]] is x.dtype):
            return x
    if base in FUSED:
        return FUSED[base](*operands)
    if base in _QUERIES:
        return _QUERIES[base](*map(unboxed, operands))
    if name.startswith("aten.to.prim_"):
        dtype = rest[1] if name.endswith("Device") else rest[0] if name.endswith("dtype") else None
        return unboxed(x).to(dtype=None if dtype is None else _DTYPES[dtype], copy=rest[-1])
    if name == "aten.as_tensor":
        return unboxed(x).to(dtype=None if rest[0] is None else _DTYPES[rest[0]])
    if name == "aten.unbind.int":
        return [Rows(x.movedim(rest[0], 0), x.size(rest[0]), x.size(rest[0]))]
    if name == "aten.view":  # where a copy has replaced an update in place, the strides may differ
        return unboxed(x).reshape(rest[0])
    return NotImplemented


def _call(name: str, op: Any, operands: list[Any]) -> Any:
    arguments = op._schema.arguments
    converted = [_argument(x, str(argument.real_type)) for x, argument in zip(operands, arguments, strict=True)]
    args = [x for x, argument in zip(converted, arguments, strict=True) if not argument.kwarg_only]
    kwargs = {argument.name: x for x, argument in zip(converted, arguments, strict=True) if argument.kwarg_only}
    if name in _BY_FUNCTION:
        return _BY_FUNCTION[name](*args, **{key: x for key, x in kwargs.items() if x is not None})
    result = op(*args, **kwargs)
    is_list = len(op._schema.returns) == 1 and isinstance(result, tuple | list)
    return list(result) if is_list else result


def _argument(value: Any, kind: str) -> Any:
    if isinstance(value, Box):
        if value.dtype is None:
            return value.number
        # torch knows the value of a tensor that is made this way, and some ops need it.
        return value.tensor() if isinstance(value.number, SYMBOLIC) else torch.tensor(value.number, dtype=value.dtype)
    if isinstance(value, list):
        return [_argument(part, "") for part in rows.spell_out(value)]
    choices = _ENUMS.get(kind.removeprefix("Optional[").removesuffix("]"))
    return choices[value] if choices and isinstance(value, int | torch.SymInt) else value


@cache
def _has_tensors(op: Any) -> bool:
    return any("Tensor" in str(each.type) for each in [*op._schema.arguments, *op._schema.returns])


def _tensor(data: Any, dtype_code: int | None = None) -> Any:
    held = rows_of(data)
    leaves = [part for part in parts_of(data) if not isinstance(part, list | tuple)] if held is None else []
    if not all(map(number_type, leaves)):
        raise UnsupportedError("only numbers, and lists of them, can be made a tensor")
    natural = number_type(leaves[0]) if leaves else torch.float64 if held is None else held.buffer.dtype
    natural = torch.get_default_dtype() if natural is torch.float64 else natural
    dtype = natural if dtype_code is None else _DTYPES[dtype_code]
    if held is not None:
        return rows.leading(held.buffer, held.count).to(dtype, copy=True)
    if dtype is number_type(data):
        return Box(data, dtype)

    def built(part: Any) -> torch.Tensor:
        return torch.stack(list(map(built, part))) if isinstance(part, list | tuple) else boxed(part).to(dtype)

    return built(data) if any(isinstance(leaf, SYMBOLIC) for leaf in leaves) else torch.tensor(data, dtype=dtype)


def _to_list(x: torch.Tensor) -> Any:
    return [_to_list(x[position]) for position in range(x.shape[0])] if x.dim() else item(x)
