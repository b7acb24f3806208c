import gc

import pytest
import torch

import confluir
from tests.helpers import assert_matches_eager, assert_same


def converted(x, count, flag):
    assert isinstance(1.5, float) and type(int("7")) is int
    scaled = [x * float(item) for item in (count, flag)]
    scaled.append(torch.ops.aten.div(int(x[1]), int(x[0])))
    return scaled, float(x[0]) + int(count), int(x[1]), bool(count), int(flag), int(count) == int(x[0]), x.float()


def test_numbers_taken_from_tensors_follow_each_call():
    code, names = converted.__code__, set(globals())
    first = torch.tensor([2.5, -3.7]), torch.tensor(2), torch.tensor(True)
    second = torch.tensor([-1.0, 9.9]), torch.tensor(0), torch.tensor(False)
    gc.freeze()
    try:
        assert_matches_eager(converted, *first, also=[second])
    finally:
        gc.unfreeze()
    assert converted.__code__ is code
    assert set(globals()) == names


@pytest.mark.parametrize("function", [lambda x: x if float(x[0]) > 0 else -x, lambda x: x * torch.equal(x, x)])
def test_what_cannot_stay_symbolic_is_unsupported(function):
    with pytest.raises(confluir.UnsupportedError, match=r"test_conversions\.py"):
        confluir.compile(function, (torch.ones(2),))


def test_rounding_a_number_that_depends_on_data():
    x = torch.tensor([2.5, 3.5, -0.6])
    assert_matches_eager(lambda x: [x * round(item) for item in x.tolist()], x)
    with pytest.raises(confluir.UnsupportedError, match="round to some digits"):
        confluir.compile(lambda x: x * round(x[0].item(), 2), (x,))


def test_code_that_outlives_the_capture_is_unharmed():
    kept = []

    def source(x):
        kept.append(lambda y: float(y))
        return x * kept[-1](x[0])

    assert_matches_eager(source, torch.tensor([2.0, 3.0]))
    assert {convert(torch.tensor(3)) for convert in kept} == {3.0}


def test_conversions_stay_symbolic_in_the_lazy_frontend():
    def source(x, n):
        return x * float(x.sum()) + int(n), bool(n)

    executable = confluir.compile(source, (torch.ones(3), torch.tensor(2)), frontend="lazy")
    others = torch.arange(3.0), torch.tensor(0)
    assert_same(executable(*others), source(*others))
