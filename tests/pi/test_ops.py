"""The dialect's ops, by name."""

import numpy as np
import pytest
import torch
from torch_mlir.dialects import torch as dialect

import confluir
from confluir import pi
from confluir.pi.core.ops import aten
from tests.pi.twins import INPUTS
from tools import generate_pi_stubs


def test_every_aten_op_of_the_dialect_has_a_name():
    names = {getattr(op, "OPERATION_NAME", "") for op in vars(dialect).values()}
    ops = [name.split(".")[2:] for name in names if name.startswith("torch.aten.")]
    assert len(ops) > 700
    for name, *overload in ops:
        assert callable(getattr(getattr(pi.ops.aten, name), ".".join(overload) or "default"))


def test_operands_are_typed():
    with pytest.raises(TypeError, match=r"got \(float32\[2\], float32\[2\]\).*\n.*self: Tensor, other: number"):
        aten.add.Scalar(pi.ones(2), pi.ones(2))
    with pytest.raises(AttributeError, match="no overload"):
        aten.add.Nothing  # noqa: B018


def test_ops_without_a_rule_get_their_types_from_upstream():
    def source(ops, x):
        return (
            ops.hardswish(x),
            ops.mse_loss(x, x * 2, 0),
            ops.add_.Tensor(x.clone(), x),
            ops.unsqueeze_copy(ops.chunk(x, 2, 1)[1], 0),
        )

    program = confluir.capture(lambda x: source(aten, x), (INPUTS["x"],), frontend="pi")
    assert "torch.aten.hardswish" in program.mlir("raw")
    expected = source(torch.ops.aten, torch.from_numpy(INPUTS["x"]))
    for actual, wanted in zip(confluir.compile(program)(INPUTS["x"]), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5)


def test_ops_on_numbers_lists_and_strings():
    with pi.mlir_mod_ctx() as module:
        x = pi.ones(2, 3)
        x * aten.len.t(aten.append.t(aten.size(x), 4)) * aten.eq.str(aten.add.str("a", "b"), "ab")
        aten.__getitem__.Dict_str({"key": 1.5}, "key")
    for op in ("size", "append.t", "len.t", "add.str", "eq.str", "__getitem__.Dict_str"):
        assert f"torch.aten.{op} " in str(module)


def test_the_stubs_are_what_the_tool_renders():
    for path, text in generate_pi_stubs.render().items():
        assert path.read_text() == text
