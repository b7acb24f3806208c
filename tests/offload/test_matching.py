import pytest
import torch
from torch import nn
from torch.nn import functional as F

import confluir
from confluir.lowering import registry
from confluir.offload import OneDNN, Op, Pattern
from tests.helpers import assert_same, kernel_kinds
from tests.offload.cases import assert_offloaded_matches_eager, batch_norm, reasons, regions


def with_patterns(*patterns):
    provider = OneDNN()
    provider.patterns = patterns
    return provider


def test_a_value_that_is_used_outside_ends_its_region():
    def model(a, b):
        shared, returned, twice = a @ b, a @ a, b @ b
        # Fusing the add with the first product would need a value that is computed from that product.
        return shared + shared.sin(), (returned, returned.relu()), twice + twice

    executable = assert_offloaded_matches_eager("onednn", model, torch.randn(4, 4), torch.randn(4, 4))
    assert regions(executable) == ["matmul"] * 3


def test_the_longest_chain_wins_and_no_op_is_taken_twice():
    layer = nn.Linear(4, 4)
    provider = with_patterns(Pattern("aten.matmul"), Pattern("aten.matmul", "aten.add.Tensor"), *OneDNN.patterns)
    executable = assert_offloaded_matches_eager(provider, lambda a: (layer(a) + a @ a).relu(), torch.randn(4, 4))
    assert regions(executable) == ["matmul", "linear add relu"]


def test_what_is_left_to_the_code_generator():
    layer, upsample = nn.Linear(4, 4), nn.ConvTranspose1d(4, 2, 3)

    def model(x, n):
        attention = F.scaled_dot_product_attention(x, x, x)
        prepared = x + layer(layer.weight)
        refused = upsample(x), x.double() @ x.double(), x @ x[0, 0], x[..., :0] @ x[:, :0], n.T @ n
        tails = F.gelu(layer(x), approximate="tanh"), torch.add(x @ x, x, alpha=2), x[0] @ x[1] + x
        return attention, prepared, refused, tails

    x, empty = torch.randn(2, 4, 4), torch.randn(0, 3)
    executable = assert_offloaded_matches_eager(
        "onednn", model, x, torch.randn(5, 3), dynamic_shapes=[None, {0: "n"}], also=[(x, empty)]
    )
    assert regions(executable) == ["linear", "matmul", "matmul"]
    assert "attention" in kernel_kinds(executable)
    assert reasons(executable) == [
        *("`transposed` is True", "it works on float64", "`other` is [4]", "it has an empty tensor"),
        "it sums over a size that may be 0",
    ]


def test_constraints_on_shapes_and_attributes():
    convolution = Op("aten.convolution", rank=4, stride=[1, 1], groups={1, 2}, weight=lambda w: w.shape[2:] == (3, 3))
    provider = with_patterns(Pattern(convolution), Pattern(Op("aten.matmul", self=lambda a: a.shape[0] > 2)))
    layers = [nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3, 2), nn.Conv2d(4, 4, 3, groups=4), nn.Conv2d(4, 4, 1)]

    def model(x, a):
        return [layer(x) for layer in layers], F.conv1d(x[0], layers[0].weight[..., 0]), a @ a.T

    x, a = torch.randn(1, 4, 4, 4), torch.randn(5, 4)
    executable = assert_offloaded_matches_eager(provider, model, x, a, dynamic_shapes=[None, {0: "n"}])
    assert regions(executable) == ["conv2d"]
    assert reasons(executable) == [
        *("`stride` is (2, 2)", "`groups` is 4", "`weight` is [4, 4, 1, 1]", "its result has rank 3"),
        "the pattern tests a dynamic size",
    ]


def test_batch_norm_is_folded_only_where_that_saves_work():
    first, second, norm, plain = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 1), batch_norm(4), batch_norm(4, affine=False)

    def model(x, weight):
        shared = second(x)
        return plain(first(x)), norm(shared), shared, norm(F.conv2d(x, weight))

    executable = assert_offloaded_matches_eager("onednn", model, torch.randn(2, 3, 5, 5), torch.randn(4, 3, 1, 1))
    assert regions(executable) == ["conv2d", "conv2d _native_batch_norm_legit_no_training", "conv2d"]


@pytest.mark.slow
def test_regions_beside_branches_sizes_from_data_and_checks():
    layer, table = nn.Linear(4, 4), nn.Embedding(10, 4)

    def model(ids):
        x = layer(table(ids))
        branched = torch.cond(x.sum() > 0, lambda x: x @ x.t(), lambda x: -(x @ x.t()), (x,))
        kept = x[x[:, 0] > 0]
        return layer(kept), branched @ x + kept.sum()

    executable = assert_offloaded_matches_eager("onednn", model, torch.arange(6), also=[(torch.arange(4, 10),)])
    assert regions(executable) == ["linear", "matmul add"]
    assert reasons(executable) == ["a size does not follow from the sizes of the inputs"]
    with pytest.raises(confluir.InputError, match="expected an index into 10 elements"):
        executable(torch.arange(6) + 7)


def test_regions_beside_ops_that_upstream_decomposes_and_lowers(tmp_path, monkeypatch):
    (tmp_path / "program.mlir").write_text("""
        !t = !torch.vtensor<[4,4],f32>
        func.func @main(%a: !t) -> !t {
          %0 = torch.aten.mm %a, %a : !t, !t -> !t
          %1 = torch.aten.hardswish %0 : !t -> !t
          %2 = torch.aten.sinh %1 : !t -> !t
          %3 = torch.aten.mm %2, %a : !t, !t -> !t
          return %3 : !t
        }""")
    assert "aten.sinh" in registry.ops_with_rules()
    monkeypatch.delitem(registry._LINALG_RULES, "aten.sinh")
    executable, a = confluir.compile(tmp_path / "program.mlir", offload="onednn"), torch.rand(4, 4) - 0.5
    assert_same(executable(a), F.hardswish(a @ a).sinh() @ a)
    assert regions(executable) == ["mm", "mm"]
