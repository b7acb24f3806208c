"""Works out the shape of an op's result once, however many blocks of a model repeat that op.

torch has a cache for this too, but with dynamic sizes it leaves out many ops, and a hit takes it a millisecond or two
of symbolic arithmetic. The source itself still runs in full, so nothing is assumed about its blocks.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_IRREGULAR = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


class _Irregular(Exception):
    """A call that is left to torch."""


class _Result(NamedTuple):
    shape: Sequence[Any]
    strides: Sequence[Any]
    offset: Any
    dtype: torch.dtype
    device: torch.device
    elements: Any  # of its storage, or None for a view of the operand

    def make(self, mode: FakeTensorMode, operands: Sequence[FakeTensor]) -> FakeTensor:
        is_view = self.elements is None
        memory = operands[0] if is_view else torch.empty(self.elements, dtype=self.dtype, device="meta")
        return FakeTensor(mode, memory.as_strided(self.shape, self.strides, self.offset), self.device)


class RepeatedOps:
    """Takes the place of torch's own look into its cache, which is `usual`."""

    def __init__(self, usual: Callable[..., Any]) -> None:
        self._usual = usual
        self._known: dict[Hashable, _Result | tuple[_Result, ...] | None] = {}

    def __call__(self, mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        operands: list[FakeTensor] = []
        try:
            key = op, _settings(mode), _described((args, tuple(kwargs.items())), mode, operands)
        except _Irregular:
            return self._usual(mode, op, types, args, kwargs)
        if key not in self._known:
            # torch's cache lasts from one run to the next for static sizes. For others, its entries are only a cost.
            is_dynamic = any(x._has_symbolic_sizes_strides for x in operands)
            result = (FakeTensorMode._dispatch_impl if is_dynamic else self._usual)(mode, op, types, args, kwargs)
            self._known[key] = _learned(mode, op, args, kwargs, operands, result)
            return result
        if (known := self._known[key]) is None:
            return self._usual(mode, op, types, args, kwargs)
        assert mode.shape_env is not None
        with no_python_dispatcher(), in_kernel_invocation_manager(mode), mode.shape_env.suppress_guards():
            if isinstance(known, _Result):
                return known.make(mode, operands)
            return tuple(each.make(mode, operands) for each in known)


def _settings(mode: FakeTensorMode) -> Hashable:
    """The first call has to leave the guards that a later one would."""
    if mode.shape_env is None or mode.in_kernel_invocation:
        raise _Irregular
    reasoning = shape_config.backed_size_oblivious, ShapeEnv._suppress_guards_tls()
    return mode, reasoning, torch.get_default_dtype(), torch.is_inference_mode_enabled()


def _described(value: Any, mode: FakeTensorMode, operands: list[FakeTensor]) -> Any:
    """Adds the tensors to `operands`."""
    if (kind := type(value)) in _CONSTANTS:
        return kind, value
    if kind is torch.SymInt:
        return value.node.expr
    if isinstance(value, tuple | list):
        return tuple([_described(item, mode, operands) for item in value])
    if not _is_plain(value, mode):
        raise _Irregular
    operands.append(value)
    sizes = (*value.shape, *value.stride(), value.storage_offset())
    return value.dtype, value.fake_device, *[size if type(size) is int else size.node.expr for size in sizes]


def _is_plain(value: Any, mode: FakeTensorMode) -> bool:
    if type(value) is not FakeTensor or value.fake_mode is not mode or value.constant is not None:
        return False
    is_flagged = value.is_conj() or value.is_neg() or value._is_zerotensor() or value.is_quantized or value.is_nested
    return value.layout is torch.strided and not is_flagged


def _learned(
    mode: FakeTensorMode, op: Any, args: Any, kwargs: Any, operands: Sequence[FakeTensor], result: Any
) -> _Result | tuple[_Result, ...] | None:
    """None for a call that has to be made each time, such as one that draws a new symbol or has an effect."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace not in ("aten", "prims") or op in mode.lift_fns:
        return None
    results = result if type(result) is tuple else (result,)
    if op._schema.is_mutable or not _IRREGULAR.isdisjoint(op.tags) or not all(_is_plain(x, mode) for x in results):
        return None
    sized = [x for x in tree_leaves((args, kwargs, results)) if isinstance(x, torch.Tensor | torch.SymInt)]
    if not results or has_free_unbacked_symbols(sized):
        return None
    storages, found = [x.untyped_storage() for x in operands], []
    for each in results:
        storage = each.untyped_storage()
        is_shared = any(storage is other for other in storages)
        is_view = len(operands) == 1 and storage is storages[0] and each.dtype is operands[0].dtype
        if each.requires_grad or (is_shared and (not is_view or each is operands[0])):
            return None
        storages.append(storage)
        elements = None if is_view else storage.nbytes() // each.element_size()
        found.append(_Result(each.shape, each.stride(), each.storage_offset(), each.dtype, each.fake_device, elements))
    return tuple(found) if results is result else found[0]
