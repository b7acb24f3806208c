"""Finds out whether a trace also holds for sizes 0 and 1.

torch.export assumes that a dynamic size is at least 2, so a branch such as `if length > 1` leaves no guard behind.
We run the source and the trace on the example cut down to those sizes, and admit a size only where they agree.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from confluir.formula import substitute
from confluir.frontends.torch.dynamic import resized
from confluir.frontends.torch.importer import stored_tensor
from confluir.frontends.torch.sizes import SizeTable, sizes_of


def probe(flat: Any, program: Any, sizes: SizeTable, examples: Sequence[Any]) -> dict[str, int]:
    """The least value of each symbol for which that is below 2."""
    # Sizes that are equal in the example may have to stay equal, though the trace has not noticed.
    groups: dict[int, list[str]] = {}
    for label, example in sizes.examples.items():
        if sizes.symbol(label).low == 2 and sizes.allowed[label] < 2:
            groups.setdefault(example, []).append(label)

    def holds(labels: Sequence[str], size: int) -> bool:
        return _agree(flat, program, _inputs(sizes, examples, dict.fromkeys(labels, size)))

    lows: dict[str, int] = {}
    passed = [labels for labels in groups.values() if holds(labels, 1)]
    for labels in passed:
        low = 0 if any(sizes.allowed[label] == 0 for label in labels) and holds(labels, 0) else 1
        lows.update({label: max(low, sizes.allowed[label]) for label in labels})
    if len(passed) > 1 and not holds(list(lows), 1):
        sizes.forbid_together(list(lows))
    return lows


def _inputs(sizes: SizeTable, examples: Sequence[Any], changes: Mapping[str, int]) -> list[Any]:
    values = {sizes.symbol(label): size for label, size in {**sizes.examples, **changes}.items()}
    generator = torch.Generator().manual_seed(0)
    inputs = []
    for node, example in zip(sizes.inputs, examples, strict=True):
        shape = [int(substitute(sizes.convert(size), values)) for size in sizes_of(node)]
        value = resized(example, dict(enumerate(shape)))
        if isinstance(value, torch.Tensor) and value.is_floating_point() and (value == value.round()).all():
            value += torch.rand(value.shape, generator=generator) / 2  # zeros and ones would hide a difference
        inputs.append(value)
    return inputs


def _agree(flat: Any, program: Any, inputs: Sequence[Any]) -> bool:
    specs, given = program.graph_signature, iter(inputs)
    stored = {spec.target: stored_tensor(program, spec) for spec in specs.input_specs if spec.target}
    updated = {spec.target: stored[spec.target].clone() for spec in specs.output_specs if spec.target in stored}
    operands = [next(given) if spec.kind is InputKind.USER_INPUT else stored[spec.target] for spec in specs.input_specs]
    try:
        with torch.no_grad(), warnings.catch_warnings(), torch.random.fork_rng([]):
            warnings.simplefilter("ignore")
            traced = zip(program.graph_module(*operands), specs.output_specs, strict=True)
            actual = [_snapshot(value) for value, spec in traced if spec.kind is OutputKind.USER_OUTPUT]
            expected = [_snapshot(value) for value in flat.run(inputs)]
        return len(actual) == len(expected) and all(map(_close, actual, expected))
    except Exception:  # whatever either of them raises, the size is not one that we can vouch for
        return False
    finally:
        for target, before in updated.items():
            stored[target].detach().copy_(before)


def _snapshot(value: Any) -> torch.Tensor:
    return torch.as_tensor(value).clone()


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    # The two run the same kernels, but may take different shortcuts through them.
    tolerance = 1e-4 if expected.element_size() > 2 else 2e-2
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
