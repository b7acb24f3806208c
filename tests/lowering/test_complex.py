import math

import numpy as np
import pytest
import torch

import confluir
from tests.helpers import assert_matches_eager, assert_same
from tests.lowering.samples import at_least_two


def waves(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def test_arithmetic_and_promotion():
    def function(z, x, n):
        mixed = [z * x, x / z, z - 2j * n, n * (1 + 1j), x.double() + z[0, 0], x * z[0, 0].cdouble(), z**2, 2**z, z**z]
        parts = [z.real, z.conj().imag, z.abs(), z.angle(), z.sgn(), z == z.conj(), x != 1j, z.isnan(), z.bool()]
        parts.append(torch.cat([x[:0], z, z.cdouble().abs().float()], 1))
        return mixed, parts, torch.polar(x, x), z @ z.mH, z.sum(0), z.prod(1), z.var(1), z[n % 2].flip(1), z.norm()

    assert_matches_eager(function, waves(2, 3), torch.randn(3), torch.arange(3))


@pytest.mark.slow
def test_elementary_functions_on_both_sides_of_their_cuts():
    names = "exp expm1 log log2 log10 log1p sqrt rsqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
    values = torch.tensor([-30, -2.5, -0.3, -0.0, 0.0, 1e-9, 0.7, 4], dtype=torch.float64)
    z = torch.complex(*torch.cartesian_prod(values, values).unbind(1))
    z = z[z != 0]
    results = confluir.compile(lambda z: {name: getattr(z, name)() for name in names.split()}, (z,))(z)
    for name, result in results.items():
        torch.testing.assert_close(
            result, getattr(z, name)(), rtol=1e-12, atol=1e-15, msg=lambda m, n=name: f"{n}: {m}"
        )


class Rotary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(8, 4), torch.randn(8, 4)))
        self.register_buffer("total", waves(4))

    def forward(self, x, z):
        turned = (
            torch.view_as_complex(x.reshape(-1, 4, 2)) * self.turns[: x.shape[0]] * torch.tensor([1j, 2, 3, 4 - 1j])
        )
        self.total += turned.sum(0)
        z.mul_(2j)
        return torch.view_as_real(turned).flatten(1), self.total + z.cfloat()


def test_weights_state_updates_and_dynamic_sizes():
    z, shapes = waves(4, dtype=torch.complex128), {"x": {0: at_least_two("n")}}
    assert_matches_eager(Rotary(), torch.randn(3, 8), z, dynamic_shapes=shapes, also=[(torch.randn(5, 8), z.conj())])


@pytest.mark.parametrize("output_type", ["raw", pytest.param("torch", marks=pytest.mark.slow), "linalg-on-tensors"])
def test_saved_programs_keep_their_complex_signature(output_type, tmp_path):
    layer, z = torch.nn.Linear(5, 4, dtype=torch.complex64), waves(2, 5)
    confluir.capture(layer, (z,)).save(tmp_path / "layer.mlir", output_type)
    executable = confluir.compile(tmp_path / "layer.mlir")
    result = executable(z.numpy())
    assert result.dtype == np.complex64
    assert_same(torch.from_numpy(result), layer(z).detach())
    with pytest.raises(confluir.InputError, match="expected dtype complex64, got float32"):
        executable(torch.view_as_real(z))


def test_an_op_that_only_knows_real_numbers_is_refused():
    with pytest.raises(confluir.UnsupportedError, match=r"logcumsumexp at .*: not with complex numbers"):
        confluir.compile(lambda z: z.logcumsumexp(0) * math.pi, (waves(3),))
    with pytest.raises(confluir.UnsupportedError, match="conjugated view"):
        confluir.compile(lambda z: z.conj().as_strided((2,), (2,)), (waves(3),))
