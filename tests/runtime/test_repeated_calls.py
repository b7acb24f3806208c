"""A call reuses the plan of an earlier one with its shapes, and still has to notice all else that differs."""

import numpy as np
import pytest
import torch

import confluir
from tests.helpers import assert_same


def source(x, *, index):
    return {"picked": x[index] * 2, "total": x.sum()}


@pytest.mark.parametrize("as_numpy", [False, True])
def test_unusual_calls_after_usual_ones(as_numpy):
    def call(x, index):
        results = executable(*[x.numpy() if as_numpy else x], index=index.numpy() if as_numpy else index)
        assert all(isinstance(value, np.ndarray) == as_numpy for value in results.values())
        return {name: torch.as_tensor(value) for name, value in results.items()}

    x, index = torch.randn(4, 4), torch.tensor([3, 0])
    executable = confluir.compile(source, (x,), {"index": index}, dynamic_shapes={"x": {0: "n"}})
    earlier = [call(x * n, index) for n in range(4)]
    assert_same(earlier, [source(x * n, index=index) for n in range(4)])

    misaligned = torch.frombuffer(bytearray(b"." + x.numpy().tobytes()), dtype=x.dtype, offset=1).view(4, 4)
    for other in (x.t(), x[:1].expand(4, 4), misaligned, *[x._neg_view()] * (not as_numpy), torch.randn(9, 4)):
        assert_same(call(other, index), source(other.clone(), index=index))
    for wrong, message in (
        ((x.double(), index), "dtype"),
        ((x[:, :3].clone(), index), "shape"),
        ((x, index + 1), "index"),
    ):
        with pytest.raises(confluir.InputError, match=message):
            call(*wrong)
    for args, kwargs in (
        ((x, index), {}),
        ((x,), {"other": index}),
        ((x.to_sparse(),), {"index": index}),
        ((x.to("meta"),), {"index": index}),
    ):
        with pytest.raises(confluir.InputError):
            executable(*args, **kwargs)
