import builtins
import gc
from concurrent.futures import ThreadPoolExecutor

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
    code, names = converted.__code__, {*globals(), *vars(builtins)}
    first = torch.tensor([2.5, -3.7]), torch.tensor(2), torch.tensor(True)
    second = torch.tensor([-1.0, 9.9]), torch.tensor(0), torch.tensor(False)
    gc.freeze()
    try:
        assert_matches_eager(converted, *first, also=[second])
    finally:
        gc.unfreeze()
    assert converted.__code__ is code
    assert {*globals(), *vars(builtins)} == names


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


def test_another_thread_gets_numbers_and_an_interrupt_leaves_no_trace():
    def scale(x):
        return float(x[0])

    code, seen = scale.__code__, []

    def source(x):
        assert isinstance(scale(x), torch.SymFloat)
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(lambda: scale(torch.tensor([1.5]))).result())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        confluir.compile(source, (torch.ones(2),))
    assert repr(seen) == "[1.5]" and scale.__code__ is code


def test_a_function_with_many_names_and_constants():
    scope = {f"name{n}": n for n in range(300)}
    exec(f"def source(x): return ({' + '.join(f'name{n} * {n}.5' for n in range(300))}) * x * int(x[0])", scope)
    assert_matches_eager(scope["source"], torch.tensor([2.0, 3.0]), also=[(torch.tensor([-4.0, 1.0]),)])


def test_a_conversion_that_a_branch_shares_with_the_code_around_it():
    def scaled(x):
        return x * int(x[0])

    def source(x):
        return scaled(x) + torch.cond(x.sum() > 0, scaled, lambda x: -x, (x,))

    executable = confluir.compile(source, (torch.tensor([2, 3]),))
    assert executable(torch.tensor([3, 1])).tolist() == [18, 6]


def test_conversions_stay_symbolic_in_the_lazy_frontend():
    def source(x, n):
        return x * float(x.sum()) + int(n), bool(n)

    executable = confluir.compile(source, (torch.ones(3), torch.tensor(2)), frontend="lazy")
    others = torch.arange(3.0), torch.tensor(0)
    assert_same(executable(*others), source(*others))
