import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_matches_eager
from tests.lowering.samples import FLOATS, all_pairs, sample, special


def test_activations_on_special_values():
    functions = [
        F.silu,
        F.leaky_relu,
        F.elu,
        F.selu,
        F.hardtanh,
        F.relu6,
        F.softplus,
        F.mish,
        F.hardswish,
        F.logsigmoid,
    ]
    functions += [torch.sign, torch.signbit, torch.isnan, torch.isinf, torch.exp2, torch.nan_to_num]
    assert_matches_eager(lambda x: [function(x) for function in functions], special()[:-1])


def test_binary_functions_on_special_values():
    functions = [
        torch.logaddexp,
        torch.copysign,
        torch.fmax,
        torch.fmin,
        torch.logical_xor,
        torch.clamp_min,
        torch.rsub,
        torch.ldexp,
    ]
    assert_matches_eager(lambda a, b: [function(a, b) for function in functions], *all_pairs(special()))


def test_logaddexp_stays_finite():
    assert_matches_eager(torch.logaddexp, torch.tensor([100.0]), torch.tensor([100.0]))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activations_in_every_float_type(dtype):
    def function(x):
        return [F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), x.clamp(-0.5, 0.25), x.masked_fill(x > 0, 2)]

    assert_matches_eager(function, sample(19, dtype=dtype))


def test_python_numbers_as_operands():
    def function(x, n):
        bitwise = [n & 6, n | 1, n ^ 3, n << 2, n >> 1]
        return [*bitwise, 7 % (n | 1), n.clamp(2.5), torch.where(x > 0, 1, 0.5), x.round(decimals=1), (n > 3) & True]

    assert_matches_eager(function, sample(9), torch.arange(9))


def test_numbers_known_only_at_run_time():
    def function(x, number):
        value, length = number.item(), x.shape[0]
        from_sizes = [x / torch.sym_sqrt(length), x * (length / 3), x + length**-0.5, torch.full_like(x, length)]
        return [
            x * value,
            value - x,
            x.clamp(max=value),
            torch.constant_pad_nd(x, (1, 2), value),
            x + (value * 2 + 1),
            *from_sizes,
        ]

    other = sample(3), torch.tensor(-0.25)
    assert_matches_eager(function, sample(6), torch.tensor(0.5), dynamic_shapes={"x": {0: "n"}}, also=[other])


def test_another_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        assert_matches_eager(lambda n: [n / 3, n.sqrt(), n * 0.1, torch.where(n > 1, 0.1, 0.2)], torch.arange(5))
    finally:
        torch.set_default_dtype(torch.float32)


def test_boolean_numbers_keep_a_result_boolean():
    def function(flags):
        return [flags | True, flags * False, flags + 1, flags.masked_fill(flags.flip(0), True), torch.full((2,), True)]

    assert_matches_eager(function, sample(9, dtype=torch.bool))
