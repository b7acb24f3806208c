import itertools
import operator

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from confluir import dtypes
from confluir.ir.builder import Builder
from confluir.ir.context import new_context, verify, working_in
from confluir.ir.tensor import emit
from confluir.runtime.signature import Spec
from tests.lowering.samples import DTYPES


@pytest.fixture(scope="module", autouse=True)
def context():
    with working_in(new_context()):
        yield


def type_of(x):
    return tuple(x.shape), str(x.dtype).removeprefix("torch.")


def inferred(function, *args):
    tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
    specs = [Spec(f"x{n}", dtypes.lookup(type_of(x)[1]), tuple(x.shape)) for n, x in enumerate(tensors)]
    with Builder(specs) as builder:
        arguments = iter(builder.arguments)
        results = tree_leaves(function(*tree_map_only(torch.Tensor, lambda _: next(arguments), args)))
        verify(builder.finish(results), "test")
    return list(map(type_of, results))


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize("function", [operator.mul, operator.truediv, operator.lt])
def test_promotion(function):
    tensors = [ones(*shape, dtype=dtype) for dtype in DTYPES for shape in [(), (2,)]]
    pairs = [*itertools.product(tensors, tensors), *itertools.product(tensors, [True, 2, 2.5])]
    for a, b in pairs:
        assert inferred(function, a, b) == [type_of(function(a, b))], (a, b)


INDEX = ones(2, 1, dtype=torch.int64)
CALLS = [
    ("exp", ones(2, dtype=torch.int8)),
    ("atan2", ones(2, 1, dtype=torch.bool), ones(3, dtype=torch.float16)),
    ("where.self", ones(2, 1, dtype=torch.bool), ones(3), ones(dtype=torch.float64)),
    ("full", [2, 3], True),
    ("arange", 5),
    ("view", ones(2, 6), [3, -1, 2]),
    ("permute", ones(2, 3, 4), [-1, 0, 1]),
    ("broadcast_to", ones(3, 1), [2, -1, 4]),
    ("slice.Tensor", ones(2, 9), -1, -7, 100, 3),
    ("cat", [ones(2, 3, dtype=torch.uint8), ones(2, 1, dtype=torch.int8)], -1),
    ("constant_pad_nd", ones(2, 3, 4), [1, -2, 0, 3], 0),
    ("sum.dim_IntList", ones(2, 3, 4, dtype=torch.bool), [0, -1], True),
    ("prod.dim_int", ones(2, 3, dtype=torch.float16), 1),
    ("amax", ones(2, 3, dtype=torch.uint8), []),
    ("cumsum", ones(4, dtype=torch.int8), 0),
    ("sort", ones(2, 3)),
    ("matmul", ones(3), ones(2, 3, 4)),
    ("matmul", ones(5, 1, 2, 3), ones(4, 3, 6)),
    ("convolution", ones(1, 4, 9, 8), ones(6, 2, 3, 2), None, [2, 1], [1, 0], [1, 3], False, [0, 0], 2),
    ("convolution", ones(1, 4, 5), ones(4, 3, 3), None, [3], [1], [2], True, [2], 2),
    ("max_pool2d_with_indices", ones(1, 7, 6), [3, 2], [2, 3], [1, 1], [1, 1], True),
    ("avg_pool1d", ones(1, 7), [2], [], [0], True),
    ("adaptive_avg_pool2d", ones(1, 7, 6), [3, 4]),
    ("embedding", ones(5, 3), INDEX),
    ("index_select", ones(5, 3), -1, INDEX[:, 0]),
    ("gather", ones(5, 3), 0, INDEX),
    ("index.Tensor_hacked_twin", ones(5, 3, 4), [INDEX, INDEX.t()]),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_primitives(call):
    name, *args = call
    expected = tree_leaves(operator.attrgetter(name)(torch.ops.aten)(*args))
    assert inferred(lambda *operands: emit(name, *operands), *args) == list(map(type_of, expected))


@pytest.mark.parametrize(
    "call",
    [("view", ones(2, 3), [4]), ("matmul", ones(2, 3), ones(2, 3)), ("permute", ones(2, 3), [0, 0]), ("amax", ones(0))],
    ids=lambda call: call[0],
)
def test_operands_that_do_not_fit(call):
    name, *args = call
    with pytest.raises(ValueError, match=r"expected|permutation"):
        inferred(lambda *operands: emit(name, *operands), *args)
