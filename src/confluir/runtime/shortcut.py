"""A short way through a call that is just like the one before. For a small model, the general one costs the most."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from confluir.runtime.abi import Binary, Slot
from confluir.runtime.arrays import NUMPY, TORCH, Arrays
from confluir.runtime.memory import ArenaPool
from confluir.runtime.plans import Plan
from confluir.runtime.signature import Signature, Spec

MISSED: Any = object()
Shortcut = Callable[[Sequence[Any], Mapping[str, Any]], Any]

_LARGEST_RESULTS = 1 << 20
_TEAM, _SCRATCH, _ARENA, _STATUS = map(int, (Slot.TEAM, Slot.SCRATCH, Slot.ARENA, Slot.STATUS))


def is_simple(signature: Signature, binary: Binary) -> bool:
    """Whether it takes tensors alone, and has no effects."""
    has_extras = signature.state or signature.updates or signature.numbers or signature.edits or binary.stages
    is_plain = all(spec.number is None and not spec.dtype.is_complex for spec in signature.inputs)
    return not has_extras and is_plain and signature.is_flat


def shortcut(
    signature: Signature,
    arrays: Arrays,
    plan: Plan,
    results: Sequence[Any],
    context: "array[int]",
    arenas: ArenaPool,
    launch: Callable[["array[int]"], None],
) -> Shortcut | None:
    """From a call that went well. Anything unusual, a failure too, is MISSED, and left to the general way."""
    names, first = tuple(signature.arguments), len(context) - len(signature.inputs) - len(results)
    if not names or sum(result.nbytes for result in results) > _LARGEST_RESULTS or not all(x.nbytes for x in results):
        return None
    checks = [
        (first + n, _address_if_alike(arrays, *pair))
        for n, pair in enumerate(zip(signature.inputs, plan.shapes, strict=True))
    ]
    empty_like, address_of = (
        (TORCH.torch.empty_like, TORCH.torch.Tensor.data_ptr) if arrays is TORCH else (np.empty_like, NUMPY.address)
    )
    samples = list(enumerate(map(empty_like, results), first + len(names)))
    in_order = next(
        (n for n, pair in enumerate(zip(names, signature.positional, strict=False)) if pair[0] != pair[1]), None
    )
    most_positional = min(len(names), len(signature.positional)) if in_order is None else in_order
    count, pack, total, scratch, offset = (
        len(names),
        _packer(signature),
        plan.total_bytes,
        plan.scratch_offset,
        plan.arena_offset,
    )

    def call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if len(args) + len(kwargs) != count or len(args) > most_positional:
            return MISSED
        if kwargs:
            args = [*args, *map(kwargs.get, names[len(args) :])]
        words, outputs = context[:], []
        try:
            for (slot, address_if_alike), value in zip(checks, args, strict=False):
                if not (address := address_if_alike(value)):
                    return MISSED
                words[slot] = address
            for slot, sample in samples:
                outputs.append(output := empty_like(sample))
                if not (address := address_of(output)):
                    return MISSED
                words[slot] = address
        except RuntimeError:  # a tensor without plain memory
            return MISSED
        arena = arenas.take(total)
        words[_TEAM] = base = arena.address
        words[_SCRATCH], words[_ARENA] = base + scratch, base + offset
        launch(words)
        arenas.give_back(arena)
        return MISSED if words[_STATUS] else pack(outputs)

    return call


def _address_if_alike(arrays: Arrays, spec: Spec, shape: tuple[int, ...]) -> Callable[[Any], int]:
    """Gives 0 for anything but a dense, aligned tensor of that dtype and shape."""
    size, numpy_dtype, numpy_address = spec.dtype.numpy.itemsize, spec.dtype.numpy, NUMPY.address
    classes = (TORCH.torch.Tensor, TORCH.torch.nn.Parameter) if arrays is TORCH else ()
    dtype = getattr(TORCH.torch, spec.dtype.name) if arrays is TORCH else None

    def of_tensor(x: Any) -> int:
        if (
            type(x) in classes
            and x.dtype is dtype
            and x.shape == shape
            and x.is_cpu
            and x.is_contiguous()
            and not x.is_neg()
        ):
            return 0 if (address := x.data_ptr()) % size else address
        return 0

    def of_array(x: Any) -> int:
        if type(x) is np.ndarray and x.dtype is numpy_dtype and x.shape == shape and x.flags.c_contiguous:
            return 0 if (address := numpy_address(x)) % size else address
        return 0

    return of_tensor if arrays is TORCH else of_array


def _packer(signature: Signature) -> Callable[[list[Any]], Any]:
    tree = signature.results
    if tree.kind == "leaf":
        return list.pop
    if tree.kind in ("tuple", "list") and tree.adapter is None and all(child.kind == "leaf" for child in tree.children):
        return tuple if tree.kind == "tuple" else list
    return lambda outputs: tree.unflatten(iter(outputs))
