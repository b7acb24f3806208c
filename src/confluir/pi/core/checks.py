"""What PyTorch demands of an op's operands. The rules take it for granted, and would compute something else."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from confluir import dtypes
from confluir.formula import Size, is_equal
from confluir.ir import schemas
from confluir.ir.tensor import Number, result_type
from confluir.ir.tensor import Tensor as Value
from confluir.pi.core.errors import OperandError
from confluir.pi.core.symbolic import demand

Check = Callable[..., Any]

_CHECKS: dict[str, list[Check]] = {}
_DIMENSIONS = ("dim", "dims", "dim0", "dim1", "dim2", "dimension")
_ADD_A_DIMENSION = ("unsqueeze", "unsqueeze_copy", "stack", "diag_embed")
_LARGEST_HALF = 65504
_CHOICES = {
    "rounding_mode": (None, "floor", "trunc"),
    "approximate": ("none", "tanh"),
    "reduce": ("sum", "prod", "mean", "amax", "amin", "add", "multiply"),
    "side": (None, "left", "right"),
}


def check(name: str, operands: list[Any]) -> None:
    base = name.split(".")[1]
    first = operands[0][0] if operands and isinstance(operands[0], list) and operands[0] else (operands or [None])[0]
    for (label, *_), operand in zip(schemas.table()[name].operands, operands, strict=True):
        if label in _DIMENSIONS and isinstance(first, Value) and base not in (*_ADD_A_DIMENSION, "cat"):
            axes = [first.axis(dim) for dim in (operand if isinstance(operand, list) else [operand]) if dim is not None]
            _expect(len(set(axes)) == len(axes) or base == "roll", f"each dimension once, got {operand}")
        elif type(operand) is int:
            _expect(-(1 << 63) <= operand < 1 << 64, f"an integer of at most 64 bits, got {operand}")
        elif label in _CHOICES:
            _expect(operand in _CHOICES[label], f"{label} to be one of {_CHOICES[label]}, got {operand!r}")
    for function in _CHECKS.get(base, ()):
        function(*operands)


def _checks(names: str) -> Callable[[Check], Check]:
    def register(function: Check) -> Check:
        for name in names.split():
            _CHECKS.setdefault(name, []).append(function)
        return function

    return register


def _expect(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"expected {what}")


def _at_least(a: Size, b: Size, what: str) -> None:
    try:
        demand(a - b, what)
    except OperandError as error:
        raise ValueError(error.args[0]) from None


def _equal(a: Size, b: Size, what: str) -> None:
    _at_least(is_equal(a, b), 0, f"{what} to agree, got {a} and {b}")


def _same_shape(a: Sequence[Size], b: Sequence[Size], what: str) -> None:
    _expect(len(a) == len(b), f"{what} to agree, got {list(a)} and {list(b)}")
    for first, second in zip(a, b, strict=True):
        _equal(first, second, what)


def _tensors(operands: Sequence[Any]) -> list[Value]:
    return [x for item in operands for x in (item if isinstance(item, list) else [item]) if isinstance(x, Value)]


@_checks("matmul mm bmm mv dot vdot addmm addmv addbmm baddbmm linear bilinear conv1d conv2d conv3d convolution")
@_checks("grid_sampler _cdist_forward lstm gru rnn_tanh rnn_relu slice_scatter select_scatter")
def _one_dtype(*operands: Any) -> None:
    _expect(len({x.dtype for x in _tensors(operands)}) == 1, "operands of one dtype")


_checks("scaled_dot_product_attention")(lambda *operands: _one_dtype(*operands[:3]))
_checks("scatter scatter_add scatter_reduce index_reduce index_add index_copy")(
    lambda x, _, __, source, *___: _one_dtype(x, source)
)
_checks("index_put put masked_scatter")(lambda x, _, source, *__: _one_dtype(x, source))


@_checks(
    "gelu silu elu leaky_relu var std var_mean std_mean layer_norm rms_norm group_norm scaled_dot_product_attention"
)
@_checks("_native_batch_norm_legit _native_batch_norm_legit_no_training linalg_vector_norm logaddexp logcumsumexp")
def _floating(x: Value, *_: Any) -> None:
    _expect(x.dtype.is_float, "a floating-point tensor")


_checks("mean softmax log_softmax")(lambda x, *rest: rest[-1] is not None or _floating(x))


@_checks("layer_norm rms_norm group_norm _native_batch_norm_legit _native_batch_norm_legit_no_training")
def _parameters_fit(x: Value, *rest: Any) -> None:
    shape = rest[0] if isinstance(rest[0], list) else x.shape[1:2]
    if isinstance(rest[0], list):
        _same_shape(x.shape[max(x.rank - len(shape), 0) :], shape, "the last dimensions and normalized_shape")
    for parameter in _tensors(rest):
        _expect(parameter.dtype in (x.dtype, x.dtype.wide), "parameters of the input's dtype")
        _same_shape(parameter.shape, shape, "the sizes of the parameters and of what is normalized")


_checks("group_norm")(lambda x, groups, *_: _equal(x.shape[1] % groups, 0, "the channels left over and 0"))


@_checks("bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift __and__ __or__")
def _integral(*operands: Any) -> None:
    _expect(not result_type(*operands).is_float, "integers or booleans")


@_checks("sub rsub neg matmul mm bmm relu")
def _not_boolean(*operands: Any) -> None:
    _expect(
        all(x.dtype is not dtypes.bool_ for x in _tensors(operands)), "numbers, not booleans (for those use ~ or ^)"
    )


@_checks("add sub")
def _alpha_fits(a: Any, b: Any, alpha: Any = 1) -> None:
    _expect(not isinstance(alpha, float) or result_type(a, b).is_float, "an integer alpha for integer operands")


@_checks("pow")
def _exponent_fits(base: Any, exponent: Any) -> None:
    is_negative = isinstance(exponent, int) and exponent < 0
    _expect(not (is_negative and isinstance(base, Value)) or base.dtype.is_float, "floats, for a negative power")


def _representable(value: Any, dtype: Any) -> None:
    if isinstance(value, int | float) and dtype is dtypes.float16:
        _expect(not math.isfinite(value) or abs(value) <= _LARGEST_HALF, f"a value that float16 holds, got {value}")
    elif isinstance(value, int | float) and dtype is not None and dtype.is_integer:
        # PyTorch lets a negative number wrap into an unsigned type.
        _expect(-dtype.highest - 1 <= value <= dtype.highest, f"a value that {dtype} holds, got {value}")


_checks("masked_fill fill")(lambda x, *rest: _representable(rest[-1], x.dtype))
_checks("full")(lambda shape, value, dtype, *_: _representable(value, dtype if shape else None))
_checks("full_like")(lambda x, value, dtype, *_: _representable(value, dtype or x.dtype))
_checks("clamp")(lambda _, low, high: _expect(low is not None or high is not None, "min or max"))
_checks("where")(lambda mask, *_: _expect(mask.dtype is dtypes.bool_, "a boolean condition"))
_checks("masked_fill masked_scatter")(lambda _, mask, __: _expect(mask.dtype is dtypes.bool_, "a boolean mask"))
_checks("masked_fill fill index_fill")(
    lambda *operands: _expect(getattr(operands[-1], "rank", 0) == 0, "a value of rank 0")
)
_checks("t")(lambda x: _expect(x.rank <= 2, "a rank of at most 2"))
_checks("tril triu diagonal")(lambda x, *_: _expect(x.rank >= 2, "a rank of at least 2"))
_checks("diagonal")(lambda x, _, first, second: _expect(x.axis(first) != x.axis(second), "two different dimensions"))
_checks("repeat")(lambda x, counts: _expect(len(counts) >= x.rank, "a count for each dimension"))
_checks("select")(lambda x, *_: _expect(x.rank, "a rank of at least 1"))
_checks("topk")(lambda x, count, *_: _at_least(count, 0, "k to be at least 0"))
_checks("unfold")(lambda x, dim, size, _: _at_least(x.shape[dim] if x.rank else 1, size, "a window that fits"))
_checks("roll")(lambda _, shifts, dims: _expect(len(shifts) == (len(dims) or 1), "a shift for each dimension"))
_checks("embedding")(lambda table, *_: _expect(table.rank == 2, "a weight of rank 2"))

for _names, _ranks in {
    "mm": (2, 2),
    "bmm": (3, 3),
    "mv": (2, 1),
    "dot vdot": (1, 1),
    "addmm": (None, 2, 2),
    "addbmm baddbmm": (None, 3, 3),
}.items():

    @_checks(_names)
    def _has_ranks(*operands: Any, ranks: Sequence[int | None] = _ranks) -> None:
        pairs = [(x, rank) for x, rank in zip(operands, ranks, strict=False) if rank]
        _expect(all(x.rank == rank for x, rank in pairs), f"ranks of {pairs[0][1]} and {pairs[1][1]}")
        if pairs[0][1] == 3:
            _equal(pairs[0][0].shape[0], pairs[1][0].shape[0], "the batch sizes")


@_checks("matmul mm bmm mv dot")
def _inner_sizes(a: Value, b: Value) -> None:
    _expect(a.rank and b.rank, "ranks of at least 1")
    _equal(a.shape[-1], b.shape[max(b.rank - 2, 0)], "the inner sizes")


@_checks("linear")
def _features(x: Value, weight: Value, _: Value | None) -> None:
    _expect(x.rank and weight.rank in (1, 2), "an input of rank 1 or more, and a weight of rank 1 or 2")
    _equal(x.shape[-1], weight.shape[-1], "the last sizes of input and weight")


@_checks("view reshape")
def _same_count(x: Value, shape: Any) -> None:
    if not isinstance(shape, list):
        _expect(shape.bits == x.dtype.bits, "a dtype of the same size")
    elif -1 in shape:
        _expect(shape.count(-1) == 1 and 0 not in shape, f"one size of -1 at most, and then none of 0, got {shape}")
    if isinstance(shape, list) and all(isinstance(size, int) for size in [*shape, *x.shape]):
        known = reduce(int.__mul__, [size for size in shape if size != -1], 1)
        fits = x.numel % known == 0 if -1 in shape else x.numel == known
        _expect(fits, f"a shape that holds {x.numel} elements, got {shape}")


@_checks("zeros ones empty full new_zeros new_ones new_empty new_full repeat")
def _sizes(*operands: Any) -> None:
    for size in next(operand for operand in operands if isinstance(operand, list)):
        _at_least(size, 0, f"a size of at least 0, got {size}")


@_checks("arange")
def _step(*operands: Any) -> None:
    bounds = operands[:-4]
    if not any(isinstance(bound, Number) for bound in bounds) and all(isinstance(x, int | float) for x in bounds):
        start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        _expect(step and (end - start) * step >= 0, f"a step that leads from {start} to {end}, got {step}")


@_checks("cat")
def _joinable(tensors: list[Value], dim: int) -> None:
    _expect(tensors, "at least one tensor")
    ranked = [x for x in tensors if x.shape != (0,)]
    _expect(all(x.rank == ranked[0].rank > 0 for x in ranked), "tensors of one rank, which is at least 1")
    for x in ranked[1:]:
        for axis in set(range(x.rank)) - {x.axis(dim)}:
            _equal(ranked[0].shape[axis], x.shape[axis], f"the sizes of dimension {axis}")


def _integer_indices(index: Value) -> None:
    _expect(index.dtype in (dtypes.int64, dtypes.int32), "indices of int64 or int32")


_checks("embedding take put")(lambda _, index, *__: _integer_indices(index))
_checks("gather scatter scatter_add scatter_reduce")(lambda _, __, index, *___: _integer_indices(index))


@_checks("index_select index_add index_copy index_fill")
def _one_list_of_indices(_: Value, __: int, index: Value, *___: Any) -> None:
    _integer_indices(index)
    _expect(index.rank <= 1, "an index of rank 1")


@_checks("gather scatter scatter_add scatter_reduce")
def _index_fits(x: Value, dim: int, index: Value, source: Any, *_: Any) -> None:
    for other, skipped in [(x, x.axis(dim))] + [(source, None)] * isinstance(source, Value):
        _expect(max(other.rank, 1) == max(index.rank, 1) or index.numel == 0, "an index of the same rank")
        for axis, (used, size) in enumerate(zip(index.shape, other.shape, strict=False)):
            if axis != skipped:
                _at_least(size, used, f"the index to be no larger in dimension {axis}")


@_checks("conv1d conv2d conv3d convolution")
def _filters(x: Value, weight: Value, bias: Value | None, *settings: Any) -> None:
    stride, padding, dilation, *rest, groups = settings
    is_transposed, spatial = bool(rest and rest[0]), weight.rank - 2
    _expect(x.rank in (spatial + 1, spatial + 2), f"an input of rank {spatial + 1} or {spatial + 2}")
    _expect(all(len(values) in (1, spatial) for values in settings[:3]), f"{spatial} strides, paddings and dilations")
    _expect(min(*stride, *dilation, groups) > 0 and min(padding) >= 0, "positive strides, dilations and groups")
    _expect(weight.shape[0] % groups == 0, "groups to divide the channels")
    inputs, outputs = (weight.shape[0], weight.shape[1] * groups)[:: 1 if is_transposed else -1]
    _equal(x.shape[-spatial - 1], inputs, "the channels of input and weight")
    if bias is not None:
        _same_shape(bias.shape, [outputs], "the bias and the output channels")


@_checks("constant_pad_nd")
def _paddable(x: Value, amounts: list[Size], _: Any) -> None:
    _expect(len(amounts) % 2 == 0 and len(amounts) <= 2 * x.rank, "two amounts for each dimension to pad")
    for size, before, after in zip(reversed(x.shape), amounts[::2], amounts[1::2], strict=False):
        _at_least(size + before + after, 0, "to crop no more than there is")
