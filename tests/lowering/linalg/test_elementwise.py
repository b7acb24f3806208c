import pytest
import torch

import confluir
from tests.helpers import assert_matches_eager
from tests.lowering.samples import DTYPES, INTEGERS, all_pairs, sample, special


def test_unary_functions_on_special_values():
    names = "exp expm1 log log2 log10 log1p sqrt rsqrt reciprocal erf sigmoid sin cos tan asin acos atan sinh cosh"
    names += " tanh asinh acosh atanh floor ceil round trunc abs neg relu"
    # The tolerance follows the largest result, so exp(20) would hide an error in the others.
    x = special()[:-1]
    assert_matches_eager(lambda x: [getattr(torch, name)(x) for name in names.split()], x)


def test_binary_functions_on_special_values():
    functions = [torch.add, torch.mul, torch.div, torch.maximum, torch.minimum, torch.atan2, torch.fmod]
    functions += [torch.remainder, torch.floor_divide, torch.lt, torch.ge, torch.ne, torch.pow]
    assert_matches_eager(lambda a, b: [function(a, b) for function in functions], *all_pairs(special()[:-1]))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_and_keep_their_signedness(dtype):
    def function(a, b):
        divisor = b | 2
        rounded = [a // divisor, a % divisor, a.fmod(divisor), a.div(divisor, rounding_mode="trunc")]
        return [a * b - a.abs(), a < b, a.maximum(b), a / divisor, a**3, a << (b % 70), a >> (b % 70), ~a, *rounded]

    assert_matches_eager(function, sample(37, dtype=dtype), sample(37, dtype=dtype))


def test_every_dtype_converts_to_every_other():
    values = torch.tensor([0, 1, 2.75, 100, 127.4])
    assert_matches_eager(
        lambda xs: [torch.cat([x.to(dtype) for x in xs]) for dtype in DTYPES], [values.to(dtype) for dtype in DTYPES]
    )


def test_mixed_operands_promote_as_in_torch():
    def function(small, signed, half, double, flag):
        return [
            small + signed,
            small + 300,
            small * 1.5,
            half * double,
            signed + double,
            flag + flag,
            flag + 1,
            2 - half,
        ]

    tensors = [sample(5, dtype=dtype) for dtype in (torch.uint8, torch.int8, torch.float16)]
    assert_matches_eager(function, *tensors, sample(dtype=torch.float64), sample(5, dtype=torch.bool))


def test_powers():
    def function(x, n):
        return [x**exponent for exponent in (0, 0.5, -0.5, 2, 3, -2, 1.7)] + [n ** n.flip(0), 2**x]

    assert_matches_eager(function, special()[:-1], torch.arange(-3, 4))


def test_unsigned_sum_of_negations():
    """Upstream gives -224."""
    x = torch.tensor([200, 200], dtype=torch.uint8)
    executable = assert_matches_eager(lambda x: torch.cat([-x.abs()] * 2).sum(), x)
    assert executable(x) == 224


def test_integer_division_by_zero_fails_the_call():
    ones = torch.ones(3, dtype=torch.int64)
    executable = confluir.compile(lambda a, b: a // b, (ones, ones))
    with pytest.raises(confluir.InputError, match="division by zero"):
        executable(ones, ones - 1)
