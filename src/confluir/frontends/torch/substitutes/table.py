"""Equivalents of the functions that torch.export can trace only by making a dynamic size static, or not faithfully."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.types import py_sym_types

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.frontends.torch.decompositions import margin_loss
from confluir.frontends.torch.sandbox.modes import CaptureMode
from confluir.frontends.torch.sizes import empty_sizes
from confluir.frontends.torch.substitutes import idle_dropout, packed_ops, positions, sequences
from confluir.frontends.torch.substitutes.boolean_power import boolean_power, is_boolean_power
from confluir.frontends.torch.substitutes.least_squares import lstsq
from confluir.lowering.composites.affine_grid import affine_grid
from confluir.lowering.rules.random import past_largest

_FEW_ROWS = 25


def _max_pool1d(
    input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, *flags: bool, **named: bool
) -> Any:
    def plane(across: int, along: Any) -> list[int]:
        return [across, *along] if isinstance(along, Sequence) else [across, along]

    window = plane(1, kernel_size), plane(1, stride or kernel_size), plane(0, padding), plane(1, dilation)
    pooled = functional.max_pool2d(input.unsqueeze(-2), *window, *flags, **named)
    return tuple(part.squeeze(-2) for part in pooled) if isinstance(pooled, tuple) else pooled.squeeze(-2)


def _linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, **options: Any) -> Any:
    if not isinstance(steps, torch.SymInt) or options.get("out") is not None or (dtype and not dtype.is_floating_point):
        return NotImplemented
    counted = torch.arange(steps, dtype=torch.float64, **options)
    return (counted * (end - start) / torch.sym_max(steps - 1, 1) + start).to(dtype or torch.get_default_dtype())


def _arange(*bounds: Any, dtype: Any = None, **options: Any) -> Any:
    """How many integers lie between fractional bounds depends on torch's version."""
    is_fractional = any(isinstance(x, float) for x in bounds) and all(isinstance(x, int | float) for x in bounds)
    if dtype is not torch.int64 or not is_fractional or not options.keys() <= {"device"}:
        return NotImplemented
    start, _, step = (*bounds, 1)[:3] if len(bounds) > 1 else (0, *bounds, 1)
    return torch.arange(len(torch.arange(*bounds, dtype=dtype)), **options) * int(step) + int(start)


def _dirichlet(input: Any, generator: Any = None) -> Any:
    """Export cannot trace torch's, which is this too."""
    amounts, limits = torch._standard_gamma(input.double()), torch.finfo(input.dtype)
    return (amounts / amounts.sum(-1, keepdim=True)).to(input.dtype).clamp(limits.tiny, 1 - limits.eps / 2)


def _random_between(input: Any, *bounds: Any, generator: Any = None, **named: Any) -> Any:
    """That overload is called `from`, and so the Python that FX writes for it does not parse."""
    bounds = (*bounds, *(named[name] for name in ("from", "to") if name in named))
    if len(bounds) < 2:
        return NotImplemented
    low, high = bounds
    if high is None:
        high = min(past_largest(dtypes.lookup(input.dtype)), torch.iinfo(torch.int64).max)
    return input.copy_(torch.randint_like(input, low, high))


def _affine_grid(theta: Any, size: Sequence[Any], align_corners: bool | None = None) -> Any:
    if not any(isinstance(count, torch.SymInt) for count in size):
        return NotImplemented
    return affine_grid(theta, size[2:], bool(align_corners), partial(torch.arange, dtype=torch.float64), torch.sym_max)


def _take_along_dim(input: Any, indices: Any, dim: int | None = None, **options: Any) -> Any:
    if dim is None or options or input.ndim != indices.ndim or input.ndim == 0:
        return NotImplemented
    source, chosen = input.movedim(dim, -1), indices.movedim(dim, -1)
    rows = torch.broadcast_shapes(source.shape[:-1], chosen.shape[:-1])
    chosen = chosen % torch.sym_max(source.shape[-1], 1)  # eager wraps every index, however far out
    return source.expand(*rows, -1).gather(-1, chosen.expand(*rows, -1)).movedim(-1, dim).contiguous()


def _cdist(x1: Any, x2: Any, p: float = 2.0, compute_mode: Any = None) -> Any:
    """Past 25 rows torch takes a faster and less exact way, so it would hold a dynamic size to the example's side."""
    rows = [x.shape[-2] for x in (x1, x2) if x.ndim >= 2]
    examples = [n.node.hint if isinstance(n, torch.SymInt) else n for n in rows]
    is_dynamic = len(rows) == 2 and any(isinstance(n, torch.SymInt) for n in rows)
    if not is_dynamic or (p == 2 and None not in examples and max(examples) > _FEW_ROWS):
        return NotImplemented
    return torch.ops.aten._cdist_forward.default(x1, x2, p, None)


def _one_hot(input: Any, num_classes: Any = -1) -> Any:
    """torch's own takes only a plain int for the number of classes."""
    if isinstance(num_classes, int):
        if num_classes != -1:
            return NotImplemented
        num_classes = input.max().item() + 1
        torch._check(num_classes >= 1)
    torch._assert_async(((input >= 0) & (input < num_classes)).all(), "one_hot: a class is out of range")
    return (input.unsqueeze(-1) == torch.arange(num_classes)).long()


def _assert_async(input: Any, assert_msg: str = "an assertion failed") -> Any:
    """Export drops the form that has no message."""
    return torch.ops.aten._assert_async.msg(input, assert_msg)


def _masked_select(input: Any, mask: Any, **options: Any) -> Any:
    """Export bounds the result by the size of the input before broadcasting, and then asserts that."""
    return NotImplemented if options else torch.ops.aten.masked_select.default(*torch.broadcast_tensors(input, mask))


def _bincount(input: Any, weights: Any = None, minlength: Any = 0) -> Any:
    """Given no elements, eager ignores the weights, and so gives integers."""
    is_empty = isinstance(input.numel(), int) and input.numel() == 0
    return torch.ops.aten.bincount.default(input, None, minlength) if is_empty else NotImplemented


def _linear_cross_entropy(*args: Any, options: Any = None, **kwargs: Any) -> Any:
    """The options choose a kernel that saves memory in training, and which is opaque to a trace."""
    return functional.linear_cross_entropy(*args, **kwargs)


def _unique_consecutive(
    input: Any, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None, *, op: Any
) -> Any:
    """Fake tensors get the shape wrong for a dimension that is counted from the end."""
    if dim is None or not -input.ndim <= dim < 0:
        return NotImplemented
    return op(input, return_inverse, return_counts, dim + input.ndim)


def _convolution_backward(*args: Any, **kwargs: Any) -> Any:
    """Fake tensors need the sizes of the bias, which the kernel works out."""
    op = torch.ops.aten.convolution_backward.default
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    if given.get("bias_sizes") is not None or "out0" in given:
        return NotImplemented
    return op(**given | {"bias_sizes": [given["grad_output"].shape[1]]})


def _and_packet(op: Any) -> tuple[Any, Any]:
    return op, op.default


_UNIQUE_CONSECUTIVE = (
    *(torch.unique_consecutive, torch.Tensor.unique_consecutive),
    *_and_packet(torch.ops.aten.unique_consecutive),
)

# torch cannot make a program functional that holds these, since they are views and not of aten.
_PRIMITIVE_VIEWS: dict[str, Callable[..., Any]] = {
    "squeeze": lambda a, dimensions: a.squeeze(tuple(dimensions)),
    "split_dim": lambda a, dim, outer_length: a.unflatten(dim, (outer_length, a.shape[dim] // outer_length)),
    "collapse_view": lambda a, start, end: a.flatten(start, end),
    "transpose": lambda a, permutation: a.permute(permutation),
    "view_of": lambda a: a.view(a.shape),
}

_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **empty_sizes.SUBSTITUTES,
    **idle_dropout.SUBSTITUTES,
    **packed_ops.SUBSTITUTES,
    **sequences.SUBSTITUTES,
    functional.multi_margin_loss: margin_loss.multi_margin,
    functional.one_hot: _one_hot,
    torch._assert_async: _assert_async,
    torch.max_pool1d: _max_pool1d,
    functional.max_pool1d: _max_pool1d,
    **{getattr(torch.ops.prims, name): view for name, view in _PRIMITIVE_VIEWS.items()},
    **{getattr(torch.ops.prims, name).default: view for name, view in _PRIMITIVE_VIEWS.items()},
    **{op: partial(_unique_consecutive, op=op) for op in _UNIQUE_CONSECUTIVE},
    **dict.fromkeys(_and_packet(torch.ops.aten.convolution_backward), _convolution_backward),
    torch.Tensor.__setitem__: positions.assign,
    **dict.fromkeys((torch.narrow, torch.Tensor.narrow), positions.narrow),
    torch.arange: _arange,
    **dict.fromkeys((torch.cdist, torch.ops.aten.cdist.default), _cdist),
    torch._sample_dirichlet: _dirichlet,
    **dict.fromkeys((torch.Tensor.random_, getattr(torch.ops.aten.random_, "from")), _random_between),
    torch.linspace: _linspace,
    torch.linalg.lstsq: lstsq,
    functional.linear_cross_entropy: _linear_cross_entropy,
    **dict.fromkeys((torch.masked_select, torch.Tensor.masked_select), _masked_select),
    **dict.fromkeys(_and_packet(torch.ops.aten.masked_select), _masked_select),
    **dict.fromkeys((torch.bincount, torch.Tensor.bincount), _bincount),
    functional.affine_grid: _affine_grid,
    torch.take_along_dim: _take_along_dim,
    torch.Tensor.take_along_dim: _take_along_dim,
}


_OPERATORS = (torch._ops.OpOverloadPacket, torch._ops.OpOverload)
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "Bool": lambda number: number != 0,
    "Float": torch.sym_float,
    "Int": torch.sym_int,
}


def _are_symbolic_numbers(args: Sequence[Any]) -> bool:
    return any(isinstance(x, py_sym_types) for x in args) and all(
        isinstance(x, (int, float, *py_sym_types)) for x in args
    )


def _on_numbers(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """TorchScript's ops on plain numbers read a symbolic one as garbage, and say nothing."""
    namespace, name, *overload = str(op).split(".")
    is_on_tensors = bool(overload) and "Tensor" in str(op._schema.returns[0].type if op._schema.returns else "")
    if namespace == "aten" and name in _ARITHMETIC and not kwargs and not is_on_tensors:
        number = _ARITHMETIC[name](*args)
        if overload or name not in ("add", "sub", "mul", "div"):
            return number
        # Given no overload, these take their numbers for tensors.
        return torch.scalar_tensor(number, dtype=torch.int64 if isinstance(number, torch.SymInt) else None)
    result = op(*args, **kwargs)
    if isinstance(result, int | float):
        raise UnsupportedError(f"{op} cannot take a number that is only known at run time; use Python's own arithmetic")
    return result


class UseSubstitutes(CaptureMode):
    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(function, _OPERATORS) and _are_symbolic_numbers(args):
            return _on_numbers(function, args, kwargs)
        if is_boolean_power(function, args, kwargs):
            return boolean_power(*args, **kwargs)
        result = _SUBSTITUTES[function](*args, **kwargs) if function in _SUBSTITUTES else NotImplemented
        return function(*args, **kwargs) if result is NotImplemented else result
