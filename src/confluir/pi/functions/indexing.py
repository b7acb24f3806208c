"""`x[key]`, `x[key] = value`, and the functions that read and write by index."""

from typing import Any

import numpy as np

from confluir import dtypes
from confluir.pi.core.arguments import describe_type, require_tensor
from confluir.pi.core.errors import ArgumentError, OutOfRange, require
from confluir.pi.core.execution import apply, assign
from confluir.pi.core.ops import aten
from confluir.pi.core.sizes import demand_equal, size_from, sym_max
from confluir.pi.core.symbolic import Scalar, is_integer, is_number, unwrap
from confluir.pi.core.tensor import Tensor
from confluir.pi.functions.creation import tensor
from confluir.pi.functions.searching import nonzero
from confluir.pi.functions.views import broadcast_shapes


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype in (dtypes.bool_, dtypes.uint8)


def _entry(entry: Any) -> Any:
    if isinstance(entry, list | tuple | range | np.ndarray):
        entry = tensor(entry, dtype=None if np.size(entry) else dtypes.int64)
    if isinstance(entry, Tensor):
        if entry.dtype.is_float:
            raise OutOfRange(f"an index must hold integers or booleans, got {entry._summary}")
        return entry.item() if entry.ndim == 0 and not _is_mask(entry) else entry
    if isinstance(entry, bool | np.bool_):
        return tensor(bool(entry))
    if entry is None or entry is ... or isinstance(entry, slice | Scalar) or is_integer(entry):
        return entry
    raise OutOfRange(f"expected integers, slices, None, ... or tensors as an index, got {describe_type(entry)}")


def _entries(x: Tensor, key: Any) -> list[Any]:
    """With `...` spelled out."""
    is_loose_tuple = isinstance(key, list) and any(isinstance(entry, slice | list | Tensor | None) for entry in key)
    entries = [_entry(entry) for entry in (key if isinstance(key, tuple) or is_loose_tuple else [key])]
    used = sum(entry.ndim if _is_mask(entry) else entry is not None and entry is not ... for entry in entries)
    if used > x.ndim:
        raise OutOfRange(f"{used} indices are too many for {x._summary}")
    ellipses = [position for position, entry in enumerate(entries) if entry is ...]
    if len(ellipses) > 1:
        raise OutOfRange("an index can have only one ellipsis")
    for position in ellipses:
        entries[position : position + 1] = [slice(None)] * (x.ndim - used)
    return entries


def _bound(value: Any) -> Any:
    value = value.item() if isinstance(value, Tensor) else value
    if isinstance(value, Scalar) and value.number.dtype.is_integer:
        return size_from(value)
    if not (value is None or is_integer(value)):
        raise ArgumentError(f"the bounds of a slice must be integers or None, got {value!r}")
    return value


def _located(x: Tensor, key: Any) -> tuple[Tensor, dict[int, Tensor]]:
    """The view that the integers and slices give, and the tensors that index it, by their first dimension."""
    dim, indices = 0, {}
    for entry in _entries(x, key):
        if isinstance(entry, slice):
            start, end, step = map(_bound, (entry.start, entry.stop, entry.step))
            require(step is None or step > 0, "the step of a slice must be positive; use flip to reverse")
            if not (start is end is step is None):
                x = apply("slice.Tensor", x, dim, start, end, 1 if step is None else step)
            dim += 1
        elif entry is None or (_is_mask(entry) and entry.ndim == 0):
            x = x.unsqueeze(dim)
            if entry is not None:
                indices[dim] = entry.reshape(1)
            dim += 1
        elif isinstance(entry, Scalar):
            indices[dim] = aten.full([], entry, dtype=dtypes.int64)
            dim += 1
        elif isinstance(entry, Tensor):
            indices[dim] = entry if _is_mask(entry) else entry.long()
            for axis, size in enumerate(entry.shape if _is_mask(entry) else (), dim):
                demand_equal(size, x.shape[axis], f"dimension {axis - dim} of the mask")
            dim += entry.ndim if _is_mask(entry) else 1
        else:
            x = x.select(dim, entry)
    return x, indices


def _listed(indices: dict[int, Tensor]) -> list[Tensor | None]:
    """An entry for each dimension up to the last that is indexed, with masks turned into positions."""
    found: dict[int, Tensor] = {}
    for dim, index in indices.items():
        found.update(enumerate(nonzero(index, as_tuple=True) if _is_mask(index) else [index], dim))
    return [found.get(dim) for dim in range(max(found) + 1)]


def __getitem__(self: Tensor, key: Any) -> Tensor:
    x, indices = _located(self, key)
    return apply("index.Tensor", x, _listed(indices)) if indices else x.data


def __setitem__(self: Tensor, key: Any, value: Any) -> None:
    x, indices = _located(self, key)
    if not isinstance(value, Tensor):
        value = aten.full([], value, dtype=x.dtype) if is_number(value) else tensor(value, dtype=x.dtype)
    if not indices:
        x.copy_(_trimmed(value, x.ndim))
        return
    (dim, first), *others = indices.items()
    if _is_mask(first) and not others and _is_the_same_for_each(value, x.ndim - dim - first.ndim):
        mask = first.bool().reshape([*first.shape, *[1] * (x.ndim - dim - first.ndim)])
        assign(x, _trimmed(value, x.ndim - dim - first.ndim).to(x.dtype).where(mask, x))
    else:
        index_put_(x, _listed(indices), value if value.ndim else value.to(x.dtype))


def _is_the_same_for_each(value: Tensor, trailing: int) -> bool:
    return all(unwrap(size) == 1 for size in value.shape[: max(value.ndim - trailing, 0)])


def _trimmed(value: Tensor, rank: int) -> Tensor:
    """Without the leading sizes of 1 that go beyond `rank`."""
    is_trimmable = value.ndim > rank and _is_the_same_for_each(value, rank)
    return value.reshape(value.shape[value.ndim - rank :]) if is_trimmable else value


def index_put(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    x, located = _located(input, tuple(slice(None) if index is None else _as_vector(index) for index in indices))
    listed = _listed(located)
    chosen = [dim for dim, index in enumerate(listed) if index is not None]
    before = chosen[0] if chosen[-1] - chosen[0] == len(chosen) - 1 else 0
    rest = [size for dim, size in enumerate(x.shape) if dim not in chosen]
    shape = [*rest[:before], *broadcast_shapes(*(index.shape for index in listed if index is not None)), *rest[before:]]
    return apply(
        "index_put", x, listed, _trimmed(require_tensor(values, "values"), len(shape)).expand(shape), accumulate
    )


def _as_vector(index: Tensor) -> Tensor:
    return index.reshape(1) if require_tensor(index, "indices").ndim == 0 else index


def index_put_(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    return assign(input, index_put(input, indices, values, accumulate))


def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    dim = input._axis(dim)
    shape = broadcast_shapes(*([*x.shape[:dim], 1, *x.shape[dim + 1 :]] for x in (input, indices)))
    x, index = (x.expand([*shape[:dim], -1, *shape[dim + 1 :]]) for x in (input, indices))
    return x.gather(dim, index % sym_max(input.shape[dim], 1))
