"""Comparisons of `torch.compile` with eager."""

import copy

import torch
from torch.utils._pytree import tree_leaves

from tests.helpers import assert_same


def compiled(source, **settings):
    """With no fallback, unless the options allow it."""
    options = {"fallback": False, **settings.pop("options", {})}
    return torch.compile(source, backend="confluir", options=options, **settings)


def results_and_gradients(function, inputs, parameters=()):
    """Each result gets a gradient of its own, the same from call to call."""
    results = [x for x in tree_leaves(function(*inputs)) if x.requires_grad]
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(x.shape, generator=generator, dtype=x.dtype) for x in results]
    return results, torch.autograd.grad(results, [x for x in (*inputs, *parameters) if x.requires_grad], seeds)


def assert_gradients_match(source, *inputs, also=(), **settings):
    """Results, every gradient and the buffers, on `inputs` and then on each tuple in `also`."""
    is_module = isinstance(source, torch.nn.Module)
    reference, ours = copy.deepcopy(source), compiled(source, **settings)
    for given in [inputs, *also]:
        expected = results_and_gradients(reference, given, reference.parameters() if is_module else ())
        assert_same(results_and_gradients(ours, given, source.parameters() if is_module else ()), expected)
        if is_module:
            assert_same(list(source.buffers()), list(reference.buffers()))


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
