import torch

from tests.helpers import assert_matches_eager
from tests.lowering.samples import all_pairs, sample, special


def test_sort_is_stable_and_puts_nan_last():
    def function(x, small):
        return [*x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True), *small.sort(stable=True)]

    assert_matches_eager(function, torch.stack(all_pairs(special())), sample(70, dtype=torch.uint8))


def test_a_dynamic_length_takes_one_sorting_kernel():
    others = [(sample(length),) for length in (1, 2, 3, 64, 65, 1000)]
    executable = assert_matches_eager(lambda x: [*x.sort()], sample(9), dynamic_shapes={"x": {0: "n"}}, also=others)
    assert len(executable.report.kernels) <= 5
