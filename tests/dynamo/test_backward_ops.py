import pytest
import torch
import torch.nn.functional as F

from tests.dynamo.comparison import assert_gradients_match, leaves
from tests.helpers import kernel_kinds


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
