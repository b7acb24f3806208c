"""What is known of a tensor's value at compile time. ONNX passes shapes, axes and the like as tensors.

A value is worked out on demand, from constants and size formulas. Where that is not enough, a size is measured at run
time, and anything else is fixed to what the example inputs give.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from confluir import dtypes
from confluir.errors import InputError, UnsupportedError
from confluir.formula import Formula, Size, substitute, symbols
from confluir.frontends.onnx import folding
from confluir.frontends.onnx.builder import current_builder
from confluir.ir import control, shapes
from confluir.ir.tensor import Tensor, TensorType

# An input that is an attribute in other versions of its op.
IntsOperand = Tensor | Sequence[int] | int

_LARGEST_FOLDED = 4096


class NeedsExampleError(InputError):
    """The model alone does not say enough to compile it."""


class _Element:
    """Stands for an element that only a call will tell."""

    def __init__(self, tensor: Tensor, position: int) -> None:
        self.tensor, self.position = tensor, position


class _Frame(NamedTuple):
    tensor: Tensor
    sources: Iterator[Tensor]


def peek(x: Tensor) -> np.ndarray | None:
    """The value, if it is the same in every call."""
    values = _evaluate(x, fixing=False) if _is_small(x) or x in current_builder().values else None
    if values is None or values.dtype == object:
        return None
    _rely_on(x)
    return values


def value(x: Tensor) -> np.ndarray:
    """The value, fixing the inputs and dynamic sizes that it depends on."""
    values = np.array([fixed(item) if isinstance(item, Formula) else item for item in _decided(x)], object)
    return values.astype(x.dtype.numpy).reshape([fixed(size) for size in x.shape])


def ints(x: IntsOperand) -> list[int]:
    return [fixed(size) for size in formulas(x)]


def formulas(x: IntsOperand) -> list[Size]:
    """Like `ints`, but dynamic sizes stay dynamic."""
    items = _decided(x) if isinstance(x, Tensor) else [x] if isinstance(x, int) else x
    return [item if isinstance(item, Formula) else int(item) for item in items]


def entries(x: IntsOperand) -> list[Size | Tensor]:
    """Each element as a size, or as a rank-0 tensor of int64 if it depends on data. This fixes no input."""
    if not isinstance(x, Tensor):
        return list(formulas(x))
    x = _static(x)
    items = _evaluate(x, fixing=False).flat
    _rely_on(x)
    return [
        _extracted(item) if isinstance(item, _Element) else item if isinstance(item, Formula) else int(item)
        for item in items
    ]


def sizes(x: IntsOperand) -> list[Size]:
    """Each element as a size of at least 0, measured in each call if it depends on data."""
    return [control.measure(entry, 0) for entry in entries(x)]


def fixed(size: Size) -> int:
    """The size as it is in the examples. Calls with another are refused."""
    builder = current_builder()
    if depends_on_data(size):
        raise UnsupportedError("a size that must be known at compile time depends on data")
    if not symbols(size) <= builder.example_sizes.keys():
        raise NeedsExampleError(f"the size {size} must be known at compile time; give example inputs")
    builder.fixed_sizes.update({name: builder.example_sizes[name] for name in symbols(size)})
    return int(substitute(size, builder.example_sizes))


def depends_on_data(size: Size) -> bool:
    return not symbols(size) <= current_builder().input_symbols


def in_example(size: Size) -> int | None:
    examples = current_builder().example_sizes
    return int(substitute(size, examples)) if symbols(size) <= examples.keys() else None


def _decided(x: Tensor) -> list[Any]:
    x = _static(x)
    items = list(_evaluate(x, fixing=False).flat)
    if any(isinstance(item, _Element) for item in items):
        items = list(_evaluate(x, fixing=True).flat)
    if any(isinstance(item, _Element) for item in items):
        raise UnsupportedError("an input that must be known at compile time is computed from data")
    _rely_on(x)
    return items


def _static(x: Tensor) -> Tensor:
    x = x.reshape([fixed(size) for size in x.shape])
    if not _is_small(x) and x not in current_builder().values:
        raise UnsupportedError(f"an input that must be known at compile time has over {_LARGEST_FOLDED} elements")
    return x


def _is_small(x: Tensor) -> bool:
    return all(isinstance(size, int) for size in x.shape) and int(x.numel) <= _LARGEST_FOLDED


def _extracted(element: _Element) -> Tensor:
    """One tensor for each element, so that it is measured once."""
    builder, key = current_builder(), (element.tensor, element.position)
    if key in builder.elements:
        return builder.elements[key]
    flat = element.tensor.reshape([element.tensor.numel])
    extracted = flat.narrow(0, element.position, 1).reshape([]).to(dtypes.int64)
    return extracted if builder.is_in_region else builder.elements.setdefault(key, extracted)


def _evaluate(root: Tensor, *, fixing: bool) -> np.ndarray:
    """A search without recursion, since an unrolled loop makes long chains."""
    builder = current_builder()
    found: dict[Tensor, np.ndarray] = {}
    stack = [_Frame(root, _sources(root, fixing))]
    while stack:
        x, sources = stack[-1]
        if (source := next(sources, None)) is None:
            found[x] = builder.values[x] if x in builder.values else _compute(x, found, fixing)
            if not fixing and not any(isinstance(item, _Element) for item in found[x].flat[:_LARGEST_FOLDED]):
                builder.values[x] = found[x]
            stack.pop()
        elif source not in found:
            stack.append(_Frame(source, _sources(source, fixing)))
    return found[root]


def _sources(x: Tensor, fixing: bool) -> Iterator[Tensor]:
    builder = current_builder()
    name, operands = builder.recipes.get(x, ("", []))
    tensors = _tensors(operands)
    is_given = [source in builder.values or (fixing and source in builder.inputs) for source in tensors]
    is_foldable = folding.can_fold(name) and all(
        given or _is_small(t) for t, given in zip(tensors, is_given, strict=True)
    )
    return iter(tensors if is_foldable and x not in builder.values else ())


def _compute(x: Tensor, found: dict[Tensor, np.ndarray], fixing: bool) -> np.ndarray:
    builder = current_builder()
    if fixing and x in builder.inputs:
        name, example = builder.inputs[x]
        if example().size > _LARGEST_FOLDED:
            raise UnsupportedError(f"what must be known at compile time is computed from all of the input {name!r}")
        return builder.fixed_inputs.setdefault(name, example())
    name, operands = builder.recipes.get(x, ("", []))
    sources = _tensors(operands)
    if folding.can_fold(name) and all(source in found for source in sources):
        with suppress(folding.Unfoldable):
            return _folded(x, found)
        if fixing:
            with suppress(folding.Unfoldable):
                return _folded(x, {source: _with_fixed_sizes(source, found[source]) for source in sources})
    shape = tuple(map(int, x.shape))
    return np.array([_Element(x, position) for position in range(math.prod(shape))], object).reshape(shape)


def _folded(x: Tensor, sources: Mapping[Tensor, np.ndarray]) -> np.ndarray:
    builder = current_builder()
    name, operands = builder.recipes[x]
    values = folding.fold(name, _holding(sources, operands), TensorType(x.shape, x.dtype))
    conditions = set(folding.conditions_for_exactness(name, values, x.dtype))
    if not all(_usually_holds(guard.condition, x.dtype) for guard in conditions):
        raise folding.Unfoldable  # so it is computed in each call, where it wraps
    if conditions:
        values = folding.with_squares_wrapped(values, x.dtype)
        conditions = set(folding.conditions_for_exactness(name, values, x.dtype))
    inherited = (builder.assumptions.get(source, ()) for source in _tensors(operands))
    builder.assumptions[x] = conditions.union(*inherited)
    return values


def _usually_holds(condition: Size, dtype: dtypes.DType) -> bool:
    """In the examples, and when any one size is large: 256 in 32 bits, and 65,536 in 64."""
    examples, large = current_builder().example_sizes, 1 << dtype.bits // 4
    usual = {name: examples.get(name, 1) for name in symbols(condition)}
    trials = [usual, *({**usual, name: large} for name in usual)]
    return all(int(substitute(condition, sizes)) >= 0 for sizes in trials)


def _rely_on(x: Tensor) -> None:
    """From here on, the result depends on what was assumed in working out the value of `x`."""
    for guard in sorted(current_builder().assumptions.get(x, ()), key=repr):
        shapes.require(guard.condition, guard.message)


def _with_fixed_sizes(x: Tensor, values: np.ndarray) -> np.ndarray:
    items = [fixed(item) if isinstance(item, Formula) else item for item in values.flat]
    return folding.settled(np.array(items, object).reshape(values.shape), x.dtype)


def _tensors(operands: Sequence[Any]) -> list[Tensor]:
    return [x for item in operands for x in (item if isinstance(item, list) else [item]) if isinstance(x, Tensor)]


def _holding(values: Mapping[Tensor, np.ndarray], operand: Any) -> Any:
    if isinstance(operand, list):
        return [_holding(values, item) for item in operand]
    if not isinstance(operand, Tensor):
        return operand
    data = values[operand]
    return Tensor(data, data.shape, operand.dtype)
