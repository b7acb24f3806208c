import math

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_matches_eager
from tests.lowering.samples import sample


def normalize(x, weight, bias):
    return [
        F.layer_norm(x.mT, weight.shape, weight, bias),
        F.rms_norm(x.mT, weight.shape, weight, 1e-5),
        F.group_norm(x, 2, weight, bias),
        F.batch_norm(x, bias, weight.abs() + 1, weight, bias),
        x.softmax(1),
        x.log_softmax(-1),
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_other_float_types(dtype):
    assert_matches_eager(normalize, sample(2, 4, 5, dtype=dtype), sample(4, dtype=dtype), sample(4, dtype=dtype))


def test_dynamic_sizes():
    def function(x, weight, bias):
        return [*normalize(x, weight, bias), F.instance_norm(x, weight=weight, bias=bias), F.normalize(x)]

    parameters = sample(4), sample(4)
    shapes = {"x": {0: "batch", 2: "length"}}
    assert_matches_eager(
        function, sample(2, 4, 5), *parameters, dynamic_shapes=shapes, also=[(sample(3, 4, 9), *parameters)]
    )


def test_training_batch_norm_updates_its_statistics():
    def function(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    assert_matches_eager(function, sample(3, 4, 5), sample(4), torch.ones(4))


def test_softmax_of_infinite_and_large_scores():
    x = torch.tensor([[-math.inf] * 3, [0, -math.inf, 1], [math.inf, 0, 0], [1e4, 1e4 + 1, -1e4]])
    assert_matches_eager(lambda x: [x.softmax(1), x.log_softmax(1)], x)


def test_losses_with_a_dynamic_batch():
    def function(x, labels, weight):
        return [
            F.cross_entropy(x, labels, weight, ignore_index=1, label_smoothing=0.1),
            F.binary_cross_entropy_with_logits(x, x.flip(1).sigmoid()),
            F.smooth_l1_loss(x, x.flip(1)),
            F.kl_div(x.log_softmax(1), x.flip(1).softmax(1), reduction="batchmean"),
        ]

    other = sample(5, 4), torch.tensor([3, 1, 1, 0, 2]), torch.rand(4)
    shapes = {"x": {0: "batch"}, "labels": {0: "batch"}}
    assert_matches_eager(
        function, sample(3, 4), torch.tensor([0, 1, 3]), torch.rand(4), dynamic_shapes=shapes, also=[other]
    )
