import pytest
import torch
import torch.nn.functional as F

import confluir.lazy
from tests.dynamo.comparison import assert_gradients_match, compiled, leaves
from tests.helpers import assert_matches_eager, assert_same, kernel_kinds


def test_convolutions(built):
    def convolutions(x, w, b, grouped, depthwise, line, line_weight, up):
        return (
            F.conv2d(x, w, b, stride=2, padding=1),
            F.conv2d(x, grouped, stride=(1, 3), padding=(3, 0), dilation=(2, 1), groups=2),
            F.conv2d(x, depthwise, padding=1, groups=4),
            F.conv1d(line, line_weight, stride=2),
            F.conv_transpose2d(x, up, stride=2, padding=1, output_padding=1, groups=2),
        )

    shapes = [2, 4, 8, 9], [6, 4, 3, 3], [6], [6, 2, 2, 2], [4, 1, 3, 3], [2, 3, 11], [5, 3, 4], [4, 3, 3, 3]
    assert_gradients_match(convolutions, *leaves(*shapes))
    assert kernel_kinds(built[1]).count("convolution") >= 8


@pytest.mark.slow
def test_rarer_convolutions():
    def convolutions(x, w, volume, cube, up):
        return (
            F.conv2d(x, w[..., :1, :1], stride=2),
            F.conv2d(x, w, padding="same", dilation=2),
            F.conv2d(x, w, stride=4, padding=4),
            F.conv3d(volume, cube, stride=(1, 2, 2), padding=1),
            F.conv_transpose2d(x, up, stride=1, dilation=3, output_padding=2),
            F.conv_transpose2d(x, up, stride=3, padding=2),
        )

    assert_gradients_match(
        convolutions, *leaves([2, 4, 8, 9], [6, 4, 3, 3], [1, 2, 4, 5, 6], [3, 2, 2, 3, 3], [4, 3, 2, 3])
    )


@pytest.mark.slow
def test_pools():
    def pools(x, volume):
        return (
            F.max_pool2d(x, 3, 2, 1),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, (2, 3), (3, 1), 1, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (3, 11)),
            F.adaptive_max_pool2d(x, 3),
            F.avg_pool3d(volume, 2, divisor_override=3),
            F.pad(x, (2, 1, 0, 3), mode="replicate"),
        )

    assert_gradients_match(pools, *leaves([2, 3, 8, 7], [1, 2, 4, 5, 4]))


def test_normalizations():
    mean, variance = torch.randn(4), torch.rand(4) + 0.5

    def normalizations(x, weight, bias, wide):
        return (
            F.layer_norm(x, [4, 6], wide),
            F.layer_norm(x.mT, [4], weight, bias),
            F.batch_norm(x, None, None, weight, bias, training=True),
            F.batch_norm(x, mean, variance, weight, bias),
            F.group_norm(x, 2, weight, bias),
            F.rms_norm(x.mT, [4], weight),
            torch._weight_norm(wide, weight[:, None], 0),
        )

    assert_gradients_match(normalizations, *leaves([3, 4, 6], [4], [4], [4, 6]))


def test_embeddings_and_losses():
    tokens, labels, pixels = (
        torch.tensor([[1, 4, 4], [0, 1, 4]]),
        torch.tensor([2, -100, 0, 4]),
        torch.randint(5, [2, 3, 2]),
    )
    weights = torch.rand(5)

    def losses(table, logits, image):
        return (
            F.embedding(tokens, table, padding_idx=1),
            F.embedding(tokens, table, scale_grad_by_freq=True),
            F.cross_entropy(logits, labels),
            F.cross_entropy(logits, labels, weights, reduction="none", label_smoothing=0.1),
            F.cross_entropy(logits[0], labels[0], reduction="sum"),
            F.cross_entropy(image, pixels, weights, ignore_index=3),
        )

    assert_gradients_match(losses, *leaves([5, 8], [4, 5], [2, 5, 3, 2]))


def test_losses_and_activations_that_torch_or_upstream_get_wrong():
    labels = torch.tensor([[1, 2, -1], [1, -1, 0], [2, 1, 0], [-1, 0, 0]])

    def source(x):
        margins = F.multilabel_margin_loss(x[0], labels[0], reduction="none")
        return margins, F.multilabel_margin_loss(x, labels), F.rrelu(x)

    assert_gradients_match(source, *leaves([4, 3]))
    assert_matches_eager(source, torch.randn(4, 3))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_factors_that_eager_disregards(dynamic):
    def source(x):
        return F.interpolate(x, scale_factor=(1.1, 2.05)), F.interpolate(x, scale_factor=1.1, mode="bilinear")

    ours = compiled(source, dynamic=dynamic)
    for x in torch.randn(2, 3, 5, 9), torch.randn(2, 3, 12, 7):
        assert_same(ours(x), source(x))


def lookups(x, table, weights):
    indices, offsets = torch.tensor([1, 2, 4, 4, 0, 2]), torch.tensor([0, 2, 2, 6])
    return (
        F.embedding_bag(indices, table, offsets, padding_idx=2),
        F.embedding_bag(indices, table, offsets, mode="max", include_last_offset=True, padding_idx=0),
        F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights),
        x.masked_scatter(x > 0, torch.cat([x, x]) * 2),
        F.hardshrink(x) + F.softshrink(x, 0.3),
        F.multilabel_margin_loss(x.detach(), torch.tensor([[1, -1, 0]] * 4)),
    )


def distances(x, table, _):
    others = torch.cat([table, x[:1].detach()])
    return *(torch.cdist(x, others, p) for p in (0.5, 1, 2, 3, float("inf"))), F.pdist(x), F.pdist(table, 1.5)


def samples(x, grid, volume, points):
    cases = [("bilinear", "zeros", False), ("bilinear", "reflection", False), ("bilinear", "border", True)]
    cases += [("nearest", "zeros", True), ("bicubic", "reflection", True)]
    return *(F.grid_sample(x, grid, *case) for case in cases), F.grid_sample(
        volume, points, "bilinear", "reflection", True
    )


def resizes(x, _, volume, __):
    return (
        F.interpolate(x, scale_factor=(2, 1.7)),
        F.interpolate(x[0], scale_factor=2.1),
        F.interpolate(x, (3, 7), mode="nearest-exact"),
        F.interpolate(x, (7, 2), mode="bilinear"),
        F.interpolate(x, (5, 6), mode="bicubic", align_corners=True),
        F.interpolate(x, (2, 7), mode="bilinear", antialias=True),
        F.interpolate(x, (5, 2), mode="bicubic", antialias=True),
        F.interpolate(volume, scale_factor=1.5, mode="trilinear"),
    )


ROWS, IMAGES = ([4, 3], [5, 3], [6]), ([2, 3, 5, 4], [2, 3, 6, 2], [1, 2, 2, 3, 4], [1, 2, 2, 3, 3])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "shapes"), [(lookups, ROWS), (distances, ROWS), (samples, IMAGES), (resizes, IMAGES)]
)
def test_rarer_gradients_in_a_lazy_trace(source, shapes):
    """There they reach our rules whole, where torch.compile has torch's decompositions of some."""
    inputs = leaves(*shapes)

    def run():
        results = source(*inputs)
        total = sum((result * result.detach().cos()).sum() for result in results)
        return results, torch.autograd.grad(total, inputs, materialize_grads=True)

    with confluir.lazy.tracing(fallback=False):
        actual = run()
    assert_same(actual, run())


@pytest.mark.slow
def test_bags_and_masks():
    assert_gradients_match(lookups, *leaves(*ROWS))


def test_attention(built):
    mask = torch.rand(2, 1, 5, 7) > 0.3
    mask[0, 0, 1] = False

    def attentions(query, key, value):
        return (
            F.scaled_dot_product_attention(query, key, value, mask),
            F.scaled_dot_product_attention(query, key[:, :2], value[:, :2], is_causal=True, scale=0.3, enable_gqa=True),
        )

    assert_gradients_match(attentions, *leaves([2, 4, 5, 8], [2, 4, 7, 8], [2, 4, 7, 8]))
    assert kernel_kinds(built[0]).count("attention") == 2


def test_a_margin_that_is_nan_does_not_count():
    scores, labels = torch.tensor([[0.5, torch.nan, 0.2, 0.9]]), torch.tensor([[3, 0, -1, 1]])
    assert_matches_eager(F.multilabel_margin_loss, scores, labels)


def test_backward_ops_that_are_called_by_name():
    aten = torch.ops.aten

    def source(grad, x, none):
        distances = none.new_ones(0, 4, 3)
        pulls = aten._cdist_backward(distances, x, none, 1.0, distances)
        return aten.silu_backward(grad, x), aten.mish_backward(grad, x), pulls, aten.masked_select(x[0], grad > -9)

    assert_matches_eager(source, torch.randn(4, 5), torch.randn(4, 5) * 30, torch.randn(0, 3, 5))
