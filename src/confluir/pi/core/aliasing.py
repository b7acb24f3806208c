"""Reads and writes through chains of views."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from confluir import dtypes
from confluir.ir import shapes
from confluir.ir.tensor import Tensor as Value
from confluir.pi.core.dry_run import Evaluation
from confluir.pi.core.errors import OperandError, Refused
from confluir.pi.core.recording import Recording, current, is_open
from confluir.pi.core.storage import PERMUTATIONS, RESHAPES, Storage, ViewOp, permutation

_INVERTIBLE = (*RESHAPES, *PERMUTATIONS, "aten.view.dtype", "aten.slice.Tensor", "aten.select.int", "aten.diagonal")


def run(recording: Recording | None, name: str, operands: Sequence[Any]) -> Any:
    return (recording or Evaluation()).run(name, operands)


def read(recording: Recording | None, storage: Storage, view: ViewOp | None) -> Value:
    return _through(recording, (recording.storage_for(storage) if recording else storage).value, view)


def write(recording: Recording | None, storage: Storage, view: ViewOp | None, value: Value) -> None:
    """`value` has the shape and dtype of the view."""
    if view and any(n != 1 and step == 0 for n, step in zip(view.type.shape, view.strides or (), strict=False)):
        raise OperandError(
            "an expanded tensor cannot be updated in place, as its elements share memory; clone it first"
        )
    storage.note_update()
    if recording is None:
        _write_data(storage, view, value)
        return
    target = recording.storage_for(storage)
    if len(recording.scopes) > 1 and storage.serial < recording.scope.serial:
        raise Refused("the body of pi.cond or pi.while_loop cannot update a tensor from outside; return the new value")
    target.value, target.scope = _put(recording, target.value, view, value), recording.scope


def _write_data(storage: Storage, view: ViewOp | None, value: Value) -> None:
    if recording := current.get():
        recording.forget(storage)
    if not storage.value.value.flags.writeable:
        storage.value.value = np.array(storage.value.value)
    whole, part = storage.value.value, read(None, storage, view).value
    if part.flags.writeable and np.may_share_memory(whole, part):
        part[...] = value.value
    else:
        whole[...] = _put(None, storage.value, view, value).value


def _through(recording: Recording | None, whole: Value, view: ViewOp | None) -> Value:
    if view is None:
        return whole
    source = _through(recording, whole, view.parent)
    if recording is None:
        return run(None, view.name, [source, *view.settings])
    if view.memo is None or view.memo[0] is not source or not is_open(view.memo[2]):
        view.memo = source, recording.run(view.name, [source, *view.settings]), recording.scope
    return view.memo[1]


def _put(recording: Recording | None, whole: Value, view: ViewOp | None, part: Value) -> Value:
    """`whole` with `part` in the place that `view` shows."""
    if view and not all(name in _INVERTIBLE for name in view.names):
        return _put_by_position(recording, whole, view, part)
    while view:
        part = run(recording, *_inverse(view, _through(recording, whole, view.parent), part))
        view = view.parent
    return part


def _inverse(view: ViewOp, source: Value, part: Value) -> tuple[str, list[Any]]:
    if view.name in RESHAPES:
        return "aten.view", [part, list(source.shape)]
    if view.name in PERMUTATIONS:
        return "aten.permute", [part, shapes.inverse(permutation(view.name, view.settings, source.rank))]
    if view.name == "aten.view.dtype":
        return view.name, [part, source.dtype]
    return f"aten.{view.name.split('.')[1]}_scatter", [source, part, *view.settings]


def _put_by_position(recording: Recording | None, whole: Value, view: ViewOp, part: Value) -> Value:
    """Serves any view: taken of the elements' numbers, it tells where each element of `part` belongs."""
    if "aten.view.dtype" in view.names:
        raise Refused("a tensor cannot be updated through both a change of dtype and expand, unfold or as_strided")
    numbers = run(recording, "aten.arange", [whole.numel, dtypes.int64])
    positions = _through(recording, run(recording, "aten.view", [numbers, list(whole.shape)]), view)
    return run(recording, "aten.put", [whole, positions, part, False])
