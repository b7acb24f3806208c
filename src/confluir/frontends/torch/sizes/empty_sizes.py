"""Gets sizes that may be 0 through a trace: those of inputs, and those that depend on data."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import sympy
import torch
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols
from torch.nn import functional
from torch.utils._sympy.numbers import int_oo


class _SizesFromZero(ShapeEnv):
    def create_symbol(self, *args: Any, **kwargs: Any) -> Any:
        if "positive" in kwargs:  # an int argument, which has no assumed sign
            return super().create_symbol(*args, **kwargs)
        symbol = super().create_symbol(*args, **kwargs, positive=None)
        if isinstance(symbol, sympy.Symbol):
            self.constrain_symbol_range(symbol, 0, int_oo)
        return symbol


def sizes_from_zero() -> AbstractContextManager[Any]:
    """To torch a size is a positive symbol, so `x[:1]` has the length 1. In an export in here it has `min(n, 1)`."""
    environment = _SizesFromZero(tracked_fakes=[], trace_asserts=True)
    with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return tracing(TracingContext(FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True, export=True)))


def _diff(input: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None, **options: Any) -> Any:
    """torch's own compares `n` with the length, and returns an empty input as it is."""
    if options or n < 1 or input.ndim == 0 or (isinstance(input.shape[dim], int) and input.shape[dim] > 0):
        return NotImplemented
    x = torch.cat([part for part in (prepend, input, append) if part is not None], dim)
    for _ in range(n):
        after = torch.ops.aten.slice(x, dim, 1)
        before = x.narrow(dim, 0, after.shape[dim])
        x = after ^ before if x.dtype is torch.bool else after - before
    return x


# Fake tensors ask whether the input of the functions below is empty, which nobody knows if a size depends on data.


def _unknown_dims(x: torch.Tensor) -> list[int]:
    return [dim for dim, size in enumerate(x.shape) if isinstance(size, torch.SymInt) and free_unbacked_symbols(size)]


def _grown(x: torch.Tensor, value: float = 0) -> torch.Tensor:
    """With one more element at the end of each dimension that may be empty."""
    unknown = _unknown_dims(x)
    amounts = [amount for dim in reversed(range(x.ndim)) for amount in (0, int(dim in unknown))]
    return torch.constant_pad_nd(x, amounts, value)


def _cropped(x: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor:
    for dim, size in enumerate(shape):
        x = x.narrow(dim, 0, size)
    return x.clone()


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value]


def _roll(input: torch.Tensor, shifts: Any, dims: Any = ()) -> torch.Tensor:
    if not _listed(dims):
        return _roll(input.flatten(), shifts, 0).view(input.shape)
    for shift, dim in zip(_listed(shifts), _listed(dims), strict=True):
        length = input.shape[dim]
        input = input.index_select(dim, (torch.arange(length) - shift) % torch.sym_max(length, 1))
    return input


def _logsumexp(input: torch.Tensor, dim: Any, keepdim: bool = False) -> torch.Tensor:
    axes = [range(input.ndim)[each] for each in _listed(dim)]
    totals = _grown(input.to(torch.result_type(input, 1.0)), -torch.inf).logsumexp(axes, keepdim=True)
    totals = _cropped(totals, [1 if axis in axes else size for axis, size in enumerate(input.shape)])
    return totals if keepdim else totals.squeeze(axes)


def _running_extreme(function: Callable[..., Any]) -> Callable[..., Any]:
    def scan(input: torch.Tensor, dim: int) -> Any:
        parts = function(_grown(input), dim)
        return type(parts)([_cropped(part, input.shape) for part in parts])

    return scan


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    **rest: Any,
) -> Any:
    if training:
        return NotImplemented
    return _cropped(functional.batch_norm(_grown(input), running_mean, running_var, weight, bias, **rest), input.shape)


def _for_unknown_sizes(substitute: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        is_needed = kwargs.get("out") is None and any(map(_unknown_dims, tensors))
        return substitute(*args, **kwargs) if is_needed else NotImplemented

    return call


SUBSTITUTES = {
    function: _for_unknown_sizes(substitute)
    for substitute, functions in [
        (_roll, [torch.roll, torch.Tensor.roll]),
        (_logsumexp, [torch.logsumexp, torch.Tensor.logsumexp, torch.special.logsumexp]),
        (_running_extreme(torch.cummax), [torch.cummax, torch.Tensor.cummax]),
        (_running_extreme(torch.cummin), [torch.cummin, torch.Tensor.cummin]),
        (_batch_norm, [functional.batch_norm]),
    ]
    for function in functions
} | dict.fromkeys((torch.diff, torch.Tensor.diff), _diff)
