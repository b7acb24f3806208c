"""PyTorch's OpInfo database: samples of every op, compared with eager, their tensors as run-time arguments."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from confluir.api.program import Program
from confluir.conformance.capturing import capture_traced, expected_results, flattened, results_of, trial_of
from confluir.conformance.cases import Case, Expected, Sampling, Trial
from confluir.conformance.comparison import default_tolerance
from confluir.runtime.tree import Tree

_SPECIAL_VALUES = (math.nan, math.inf, -math.inf, -0.0, 0.0)
_UNINITIALIZED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
# These may name any of several equal elements.
_AMBIGUOUS_INDICES = ("topk", "kthvalue", "mode")
# The signs of their vectors are free, so the values are compared, and the products in which the signs cancel.
_EIGENVECTORS, _SINGULAR_VECTORS = ("linalg.eigh",), ("svd", "linalg.svd")


class Sample:
    """One of an entry's samples, as a function of its tensors."""

    def __init__(self, entry: Any, sample: Any) -> None:
        self._entry = entry
        self._leaves, self._structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [leaf.detach() for leaf in self._leaves if isinstance(leaf, torch.Tensor)]

    def __str__(self) -> str:
        def describe(x: torch.Tensor) -> str:
            return f"{x.dtype}{list(x.shape)}".removeprefix("torch.")

        first, args, kwargs = tree_map_only(torch.Tensor, describe, tree_unflatten(self._leaves, self._structure))
        return ", ".join([*map(str, (first, *args)), *(f"{name}={value}" for name, value in kwargs.items())])

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
        first, args, kwargs = tree_unflatten(leaves, self._structure)
        return _defined_parts(self._entry.name, tree_flatten(self._entry.op(first, *args, **kwargs))[0])

    def arguments(self) -> list[torch.Tensor]:
        return [x.clone(memory_format=torch.contiguous_format) for x in self.tensors]

    def runs_eagerly(self) -> bool:
        with contextlib.suppress(Exception):
            return self(self.arguments()) is not None
        return False

    def traceable(self) -> Any:
        return self

    def plant_special_values(self) -> None:
        self.tensors = self.arguments()
        for x in self.tensors[:2]:
            if x.is_floating_point():
                for position, value in zip(torch.randperm(x.numel()), _SPECIAL_VALUES, strict=False):
                    x.view(-1)[position] = value


def cases(sampling: Sampling) -> list[Case]:
    return [
        Case("opinfo", name_of(entry), dtype, partial(capture, sampling), partial(samples, entry, dtype, sampling))
        for entry in op_db
        for dtype in sampling.dtypes
        if getattr(torch, dtype) in entry.supported_dtypes("cpu")
    ]


def name_of(entry: Any) -> str:
    return ".".join(filter(None, [entry.name, entry.variant_test_name]))


def samples(entry: Any, dtype_name: str, sampling: Sampling, kind: type[Sample] = Sample) -> list[Sample]:
    dtype = getattr(torch, dtype_name)
    torch.manual_seed(sampling.seed)
    every = [kind(entry, sample) for sample in entry.sample_inputs("cpu", dtype)]
    dense = [sample for sample in every if all(x.layout is torch.strided for x in sample.tensors)]
    order = torch.randperm(len(dense), generator=torch.Generator().manual_seed(sampling.seed + dtype.itemsize))
    chosen = [dense[number] for number in order[: sampling.samples]]
    if sampling.special:
        for sample in chosen:
            sample.plant_special_values()
    return [sample for sample in chosen if sample.runs_eagerly()]


def capture(sampling: Sampling, chosen: Sequence[Sample]) -> tuple[Program, Trial]:
    functions = [sample.traceable() for sample in chosen]

    def function(arguments: list[list[torch.Tensor]]) -> list[list[Any]]:
        return [call(tensors) for call, tensors in zip(functions, arguments, strict=True)]

    before, after = ([sample.arguments() for sample in chosen] for _ in range(2))
    shapes = (tree_map_only(torch.Tensor, _every_size, before),) if sampling.dynamic else None
    program = capture_traced(function, (before,), {}, shapes)
    parts = zip(chosen, after, results_of(program).children, strict=True)
    expected = [item for sample, tensors, tree in parts for item in _expected(sample, tensors, tree)]
    return flattened(program), trial_of(program, ((before,), {}), ((after,), {}), expected)


def _expected(sample: Sample, tensors: Sequence[torch.Tensor], tree: Tree) -> list[Expected]:
    expected = expected_results(tree, sample(tensors), default_tolerance, str(sample))
    try:
        exact = expected_results(tree, sample(list(map(_in_double_precision, sample.arguments()))), default_tolerance)
    except Exception:
        return expected
    pairs: Any = zip(expected, exact, strict=True)
    return [replace(item, exact=wide.value.astype(item.value.dtype)) for item, wide in pairs]


def _defined_parts(name: str, results: list[Any]) -> list[Any]:
    if name in _UNINITIALIZED:
        return [torch.zeros_like(result) for result in results]
    if name in _EIGENVECTORS:
        values, vectors = results
        return [values, (vectors * values.unsqueeze(-2)) @ vectors.mH, vectors.mH @ vectors]
    if name in _SINGULAR_VECTORS:
        left, values, right = results
        right, count = right.mH if name == "svd" else right, values.shape[-1]
        product = (left[..., :count] * values.unsqueeze(-2)) @ right[..., :count, :]
        # Through the last two, a gradient would depend on the basis that is chosen for the spare vectors.
        return [values, product, (left.mH @ left).detach(), (right @ right.mH).detach()]
    return results[:1] if name in _AMBIGUOUS_INDICES else results


def _every_size(x: torch.Tensor) -> dict[int, Any]:
    # Without a minimum, capture would spend its time trying each combination of sizes 0 and 1.
    return {dim: torch.export.Dim.AUTO(min=2) for dim, size in enumerate(x.shape) if size > 1}


def _in_double_precision(x: torch.Tensor) -> torch.Tensor:
    return x.cdouble() if x.is_complex() else x.double() if x.is_floating_point() else x
