import re

import pytest
import torch
from torch_mlir import ir
from torch_mlir.dialects import arith, linalg

import confluir
from examples.custom_ops import in_dialect
from tests.dynamo.comparison import compiled
from tests.helpers import assert_matches_eager, assert_same

OUTPUT_TYPES = ["torch", "linalg-on-tensors", "tosa", "stablehlo"]


@torch.library.custom_op("kept::blend", mutates_args=())
def blend(
    parts: list[torch.Tensor], bias: torch.Tensor | None, mode: str, steps: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    return parts[0] + parts[1], parts[0].sum()


blend.register_fake(lambda parts, *_: (torch.empty_like(parts[0]), parts[0].new_empty(())))


@pytest.mark.parametrize("output_type", OUTPUT_TYPES)
def test_own_ops_reach_the_compiler_downstream(output_type, tmp_path):
    def source(x):
        mixed, total = blend([x.exp(), x], None, 'a "mode"', [1, 2])
        return in_dialect(mixed + total, 0.5).tanh()

    program = confluir.capture(source, (torch.randn(2, 3),))
    text = program.mlir(output_type)
    assert re.search(r"npu\.swish.*5\.0+e-01.*tensor<2x3xf32>", text)
    if output_type == "torch":
        assert 'torch.operator "torch.kept.blend"' in text
    else:
        assert "!torch" not in text
        assert "call @kept.blend(" in text
        assert r'[[{operand = 0 : i64}, {operand = 1 : i64}], unit, "a \22mode\22", [1, 2]]' in text
    program.save(tmp_path / "own.mlir", output_type)
    assert "npu.swish" in (tmp_path / "own.mlir").read_text()


def test_own_ops_do_not_hide_others_that_fail_and_do_not_compile():
    x = torch.rand(2, 3)
    with pytest.raises(confluir.UnsupportedError, match=r"1 op.*\n +aten\.linalg_eig"):
        confluir.capture(lambda x: torch.linalg.eigvals(blend([x, x], x, "", [])[0][:, :2]), (x,)).mlir("torch")
    with pytest.raises(confluir.UnsupportedError, match=r"npu\.swish at .*test_custom_ops"):
        confluir.compile(lambda x: in_dialect(x, 0.5), (x,))


def test_a_rule_may_emit_upstream_ops_that_compile():
    @torch.library.custom_op("kept::square", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x * x

    square.register_fake(torch.empty_like)

    @confluir.rule("kept.square")
    def lowered(x):
        value = x.to_mlir()
        op = linalg.GenericOp([value.type], [], [value], [ir.AffineMap.get_identity(1)], ["parallel"])
        block = op.regions[0].blocks.append(value.type.element_type)
        with ir.InsertionPoint(block):
            linalg.YieldOp([arith.mulf(block.arguments[0], block.arguments[0])])
        return x.from_mlir(op.result)

    assert_matches_eager(
        lambda x: square(x + 1) + x, torch.rand(5), dynamic_shapes=[{0: "n"}], also=[(torch.rand(70),)]
    )


@torch.library.custom_op("kept::accumulate", mutates_args=("total", "counts"))
def accumulate(x: torch.Tensor, total: torch.Tensor, counts: list[torch.Tensor], scale: float = 2.0) -> torch.Tensor:
    total += x * scale
    for count in counts:
        count += 1
    return total.sum()


accumulate.register_fake(lambda x, *_: x.new_empty(()))


def test_own_ops_may_update_their_arguments():
    def source(x, totals, count):
        return accumulate(x, totals[1], [count]) + totals.sum()

    arguments = torch.randn(3), torch.randn(2, 3), torch.tensor(4)
    text = confluir.capture(source, arguments).mlir("linalg-on-tensors")
    assert re.search(r"call @kept\.accumulate.*-> \(tensor<f32>, tensor<3xf32>, tensor<i64>\)", text)

    @confluir.rule("kept.accumulate")
    def lowered(x, total, counts, scale):
        total = total + x * scale
        return total.sum(), total, *(count + 1 for count in counts)

    assert_matches_eager(source, *arguments)
    copies = [x.clone() for x in arguments]
    assert_same((compiled(source)(*copies), *copies), (source(*arguments), *arguments))
