import math

import pytest
import torch

from tests.helpers import assert_matches_eager
from tests.lowering.samples import DTYPES, sample


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(dtype):
    def function(x):
        return [x.sum(0), x.prod(1), x.amax((0, 1)), x.amin(1, keepdim=True), x.any(1), x.all()]

    assert_matches_eager(function, sample(3, 4, dtype=dtype))


@pytest.mark.filterwarnings("ignore:var")
def test_variance_of_one_element_is_nan():
    """Upstream gives -0.0."""
    executable = assert_matches_eager(torch.var, sample(1))
    assert executable(sample(1)).isnan()


def test_statistics_with_dynamic_sizes():
    def function(x):
        norms = [torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, -math.inf)]
        return [x.mean(), *torch.var_mean(x, 0), x.std(1, correction=0), x.logsumexp(1), torch.cdist(x, x, 1), *norms]

    assert_matches_eager(function, sample(3, 4), dynamic_shapes={"x": {0: "m", 1: "n"}}, also=[(sample(9, 33),)])


def test_empty_and_rank_zero_tensors():
    def function(empty, scalar):
        return [empty.sum(0), empty.prod(0), empty.mean(0), empty.all(), empty.amax(1), scalar.sum(0), scalar.argmax()]

    assert_matches_eager(function, sample(0, 3), sample())
