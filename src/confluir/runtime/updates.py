"""Repeats the source's in-place updates of its inputs and its state, which native code has computed."""

import ctypes
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from confluir.errors import InputError
from confluir.runtime.arrays import Arrays, framework_of
from confluir.runtime.signature import Signature

_MAX_OVERLAP_WORK = 10_000


def check(signature: Signature, inputs: Sequence[Any], dense: Sequence[Any], addresses: Sequence[int]) -> None:
    """An updated input must be writable, and share no memory with another: the program took them to be apart."""
    specs = signature.inputs
    updated = [position for position in signature.updates if position < len(specs)]
    if not updated:
        return
    owners = {n: framework_of(inputs[n], spec) for n, spec in enumerate(specs) if spec.number is None}
    for position in updated:
        if not owners[position].is_writable(inputs[position]):
            problem = "expected a writable tensor, got one that is read-only or expanded, or overlaps itself"
            raise InputError(f"input {specs[position].name!r} is updated in place: {problem}")
    if all(dense[n] is inputs[n] for n in owners):
        spans = sorted((addresses[n], addresses[n] + inputs[n].nbytes) for n in owners)
        if all(first[1] <= second[0] for first, second in pairwise(spans)):
            return
    footprints = {position: owner.footprint(inputs[position]) for position, owner in owners.items()}
    for position in updated:
        for other, footprint in footprints.items():
            if other != position and overlap(footprints[position], footprint):
                problem = f"expected memory of its own, got memory that {specs[other].name!r} shares"
                raise InputError(f"input {specs[position].name!r} is updated in place: {problem}")


def overlap(first: np.ndarray, second: np.ndarray) -> bool:
    """Errs towards yes where the strides make the answer too hard to find."""
    return np.may_share_memory(first, second, max_work=_MAX_OVERLAP_WORK)  # type: ignore[arg-type]


def write_back(
    signature: Signature, targets: Sequence[Any], dense: Sequence[Any], results: Sequence[Any], arrays: Arrays
) -> None:
    """A result is None where native code has updated the dense form of its target."""
    specs = signature.inputs + signature.state
    for position, result in zip(signature.updates, results, strict=False):
        owner, value = framework_of(targets[position], specs[position]), result
        if result is None:
            value = dense[position]
        elif owner is not arrays:
            value, address = owner.allocate(result.shape, specs[position].dtype)
            ctypes.memmove(address, arrays.address(result), value.nbytes)
        owner.overwrite(targets[position], value)
