"""Applies one op to tensors: checks its operands, and gives its results storage of their own or a view."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from confluir import dtypes
from confluir.errors import Error, UnsupportedError
from confluir.formula import Formula
from confluir.ir import schemas
from confluir.ir.tensor import Number, TensorType
from confluir.ir.tensor import Tensor as Value
from confluir.lowering.registry import ops_with_rules
from confluir.pi.core import aliasing, checks, options, storage, upstream
from confluir.pi.core.errors import OperandError, OutOfRange, Refused, require
from confluir.pi.core.recording import Recording, current, recording_for, require_open
from confluir.pi.core.sizes import demand_equal
from confluir.pi.core.storage import Storage, ViewOp
from confluir.pi.core.symbolic import Scalar, unwrap
from confluir.pi.core.tensor import Tensor

_REORDERING = (*storage.PERMUTATIONS, "aten.as_strided", "aten.diagonal", "aten.unfold")
_VIEWS = {*storage.RESHAPES, *storage.EXPANSIONS, *_REORDERING, "aten.slice.Tensor", "aten.select.int"}
_VIEWS.add("aten.view.dtype")

# PyTorch lays out most results like their operands, but these always in row-major order, and those as it sees fit.
_ROW_MAJOR = {"linear", "matmul", "mm", "bmm", "addmm", "embedding", "layer_norm", "softmax", "log_softmax", "repeat"}
_ROW_MAJOR |= {"contiguous", "new_zeros", "new_ones", "new_full", "new_empty", "gather", "cumsum"}
_UNKNOWN_LAYOUT = {"scaled_dot_product_attention", "index", "lstm", "gru", "rnn_tanh", "rnn_relu"}


def apply(name: str, *args: Any, types: Sequence[TensorType] | None = None) -> Any:
    """The op `aten.<name>` on operands of exactly its types. `types` spares a recording from inferring the results."""
    name, tensors = f"aten.{name}", list(_tensors_in(args))
    numbers = _converted(schemas.bind(name, args, {}), lambda tensor: tensor)
    has_rule = name in ops_with_rules() and all("Tensor" in kind for _, kind in schemas.table()[name].results)
    must_record = not has_rule and current.get() is not None
    recording = destination(tensors, is_symbolic=must_record or _is_symbolic(numbers))
    operands = _converted(numbers, lambda tensor: aliasing.read(recording, tensor._storage, tensor._view))
    with _explained(name, tensors):
        checks.check(name, operands)
        if recording is None:
            result = aliasing.run(None, name, operands)
        elif types is not None or has_rule:
            result = recording.run(name, operands, types)
        else:
            result = upstream.record(recording, name, operands)
    if name in _VIEWS:
        return _viewed(recording, name, tensors[0], operands, result)
    base = name.split(".")[1]
    is_row_major = base in _ROW_MAJOR or (base not in _UNKNOWN_LAYOUT and all(map(_is_in_order, tensors)))
    return _fresh(recording, result, is_row_major, operands)


def assign(target: Tensor, source: Tensor) -> Tensor:
    """Store the result of an op in place. It may change dtype within its kind, but not shape."""
    require(options.can_cast(source.dtype, target.dtype), f"cannot store a {source.dtype} result in {target._summary}")
    problem = f"a result of shape {list(source.shape)} cannot be stored in {target._summary}"
    require(source.ndim == target.ndim, problem)
    for new, old in zip(source._type.shape, target._type.shape, strict=True):
        require(new == old or (1 not in (new, old) and Formula in (type(new), type(old))), problem)
        demand_equal(new, old, "the sizes")
    recording = destination([target, source])
    value = aliasing.read(recording, source._storage, source._view)
    if value.dtype is not target.dtype:
        value = aliasing.run(recording, "aten.to.dtype", [value, target.dtype])
    if value.shape != target._type.shape:
        value = aliasing.run(recording, "aten.view", [value, list(target._type.shape)])
    aliasing.write(recording, target._storage, target._view, value)
    return target


def destination(tensors: Sequence[Tensor], *, is_symbolic: bool = False) -> Recording | None:
    scopes = [tensor._view.scope for tensor in tensors if tensor._view and tensor._view.scope]
    for scope in scopes:
        require_open(scope)
    recording = recording_for([tensor._storage for tensor in tensors], is_symbolic=is_symbolic or bool(scopes))
    if is_symbolic and recording is None:
        raise Refused("a dynamic size has no value once its capture has ended")
    return recording


def value_of(recording: Recording, tensor: Tensor) -> Value:
    """The builder's value for `tensor` as it is now."""
    destination([tensor])
    return aliasing.read(recording, tensor._storage, tensor._view)


def tensor_of(recording: Recording, value: Value) -> Tensor:
    return Tensor._of(Storage(value, recording.scope))


@contextmanager
def _explained(name: str, tensors: Sequence[Tensor]) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError, TypeError, ArithmeticError, UnsupportedError) as error:
        if isinstance(error, Error) and hasattr(error, "line"):
            raise
        kind = OutOfRange if isinstance(error, IndexError) else OperandError
        given = f" of {', '.join(tensor._summary for tensor in tensors[:6])}" if tensors else ""
        message = f"{name.split('.')[1]}{given}: {error}"
        raise (Refused if isinstance(error, UnsupportedError) else kind)(message) from None


def _tensors_in(operands: Sequence[Any]) -> Iterator[Tensor]:
    for operand in operands:
        if isinstance(operand, Tensor):
            yield operand
        elif isinstance(operand, list | tuple):
            yield from _tensors_in(operand)


def _converted(operand: Any, read: Any) -> Any:
    if isinstance(operand, list | tuple):
        return [_converted(item, read) for item in operand]
    return read(operand) if isinstance(operand, Tensor) else unwrap(operand)


def _is_symbolic(operand: Any) -> bool:
    return any(map(_is_symbolic, operand)) if isinstance(operand, list) else isinstance(operand, Formula | Number)


def _is_in_order(tensor: Tensor) -> bool:
    is_reordered = tensor._view and any(name in _REORDERING for name in tensor._view.names)
    return tensor._is_known_contiguous or (tensor._storage.is_row_major and not is_reordered)


def _fresh(recording: Recording | None, result: Any, is_row_major: bool, operands: list[Any]) -> Any:
    if isinstance(result, list | tuple):
        return tuple(_fresh(recording, item, is_row_major, operands) for item in result)
    if isinstance(result, Number):
        return Scalar(result) if recording else result.tensor.value.item()
    if not isinstance(result, Value):
        return result
    if result.dtype not in dtypes.ALL:
        raise Refused(f"the dtype {result.dtype} is not supported in pi")
    if recording is None:
        # A rule may hand back an operand, or a NumPy view of one.
        data, given = result.value, operands[0] if isinstance(operands[0], list) else operands
        is_shared = any(isinstance(x, Value) and np.may_share_memory(data, x.value) for x in given)
        data = np.array(data, order="C") if is_shared else np.require(data, requirements=["C", "W"])
        result = Value(data, result.shape, result.dtype)
    return Tensor._of(Storage(result, recording.scope if recording else None, is_row_major=is_row_major))


def _viewed(recording: Recording | None, name: str, x: Tensor, operands: list[Any], result: Value) -> Tensor:
    source, *settings = operands
    strides = storage.strides_after(name, settings, source.shape, x._strides, result.shape)
    changes_only_ones = [n for n in source.shape if n != 1] == [n for n in result.shape if n != 1]
    if name == "aten.reshape" and strides is None and not changes_only_ones:
        copy = _fresh(recording, result, x._strides is not None, operands)
        if x._strides is None:
            copy._storage.may_share_with(x._storage)
        return copy
    view = ViewOp(x._view, name, settings, TensorType(result.shape, result.dtype), strides)
    if recording:
        view.memo = source, result, recording.scope
        view.scope = recording.scope if _is_symbolic(settings) else x._view.scope if x._view else None
    return Tensor._of(x._storage, view)
