"""Arithmetic on constants, which upstream's folders get wrong."""

import pytest
import torch
import torch.nn.functional as F

import confluir
from confluir.lowering import registry
from tests.helpers import assert_matches_eager, assert_same


def on_constants(x):
    floats, integers = torch.tensor([-7.0, 0, 3, 5]), torch.tensor([-7, 0, 3, 5])
    return [
        x + (floats + -2) * (floats * -2),
        x * (torch.tensor(6.0) > 1),
        x + floats % 2,
        x + integers // 2 + integers % -2 + torch.div(torch.tensor(6), -2, rounding_mode="trunc"),
        x * torch.zeros(4, dtype=torch.bool).masked_fill(integers > 0, 2),
        x * (torch.tensor([7, 0, 3, 255], dtype=torch.uint8) < -2),
        F.interpolate(x[None, None], 6, mode="linear", align_corners=True),
    ]


def test_beside_an_op_that_upstream_decomposes(tmp_path, monkeypatch):
    assert "aten.sinh" in registry.ops_with_rules()
    monkeypatch.delitem(registry._LINALG_RULES, "aten.sinh")
    monkeypatch.setenv("CONFLUIR_DUMP_DIR", str(tmp_path))
    assert_matches_eager(lambda x: [*on_constants(x), x.sinh()], torch.randn(4))
    assert list(tmp_path.glob("*upstream-decompositions*"))


@pytest.mark.parametrize("output_type", ["torch", "tosa", "stablehlo"])
def test_in_an_export(tmp_path, output_type):
    x = torch.randn(4)
    confluir.capture(on_constants, (x,)).save(tmp_path / "module.mlirbc", output_type)
    assert_same(confluir.compile(tmp_path / "module.mlirbc")(x), on_constants(x))


def test_tosa_returns_a_tensor_filled_with_an_unsigned_number(tmp_path):
    x = torch.randn(4)
    program = confluir.capture(lambda x: torch.full_like(x, 200, dtype=torch.uint8), (x,))
    program.save(tmp_path / "module.mlirbc", "tosa")
    assert torch.as_tensor(confluir.compile(tmp_path / "module.mlirbc")(x)).view(torch.uint8).tolist() == [200] * 4
