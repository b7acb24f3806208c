import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop

import confluir
from tests.helpers import assert_matches_eager, assert_same, kernel_kinds

ROWS = {"x": {0: "rows"}}


def test_cond_takes_the_branch_that_the_data_chooses():
    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = torch.nn.Linear(40, 24), torch.nn.Linear(40, 24)

        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: self.a(x).relu(), lambda x: self.b(x) * 2, (x,)) + 1

    x = torch.rand(5, 40)
    executable = assert_matches_eager(Gated(), x, dynamic_shapes=ROWS, also=[(-x,), (torch.rand(300, 40),)])
    assert "pack" not in kernel_kinds(executable)


def test_branches_may_return_different_sizes():
    def halve_or_double(x):
        return torch.cond(x[0, 0] > 0, lambda x: x[:2].clone(), lambda x: torch.cat([x, x]), (x,)).cumsum(0)

    x = torch.rand(4, 3)
    assert_matches_eager(halve_or_double, x, also=[(-x,)])


def test_a_check_in_a_branch_counts_only_if_it_runs():
    def pick(x, index):
        return torch.cond(index.max() < 4, lambda x, i: x[i], lambda x, i: x[:1] * i, (x, index))

    x = torch.rand(4)
    executable = assert_matches_eager(pick, x, torch.tensor([3]), also=[(x, torch.tensor([9]))])
    with pytest.raises(confluir.InputError, match="index"):
        executable(x, torch.tensor([-9]))


def test_while_loop_runs_until_the_data_says_stop():
    def grow(x, weight):
        def step(count, x):
            return count + 1, torch.cond(count % 2 == 0, lambda x: x @ weight, lambda x: x + 1, (x,))

        return while_loop(lambda count, x: x.sum() < 500, step, (torch.tensor(0), x))

    x, weight = torch.rand(3, 8), torch.rand(8, 8)
    assert_matches_eager(grow, x, weight, also=[(x + 100, weight), (x * 9, weight)])


def test_scan_and_map_stack_their_rows():
    def smooth(x, weight):
        def step(state, row):
            state = (state @ weight + row).tanh()
            return state, state.sum(-1)

        return scan(step, torch.zeros(2, 6), x), map_rows(lambda row: row.softmax(-1), x)

    weight = torch.randn(6, 6)
    also = [(torch.randn(40, 2, 6), weight)]
    assert_matches_eager(smooth, torch.randn(5, 2, 6), weight, dynamic_shapes=ROWS, also=also)


@pytest.mark.parametrize("output_type", ["raw", "torch", "linalg-on-tensors"])
def test_control_flow_survives_a_file(output_type, tmp_path):
    def source(x):
        (y,) = while_loop(lambda x: x.sum() < 50, lambda x: (x * 2,), (x,))
        return torch.cond(y[0] > y[1], torch.sin, torch.cos, (y[y > 1].sum() + y,))

    x = torch.rand(6)
    confluir.capture(source, (x,)).save(tmp_path / "loop.mlir", output_type)
    assert_same(confluir.compile(tmp_path / "loop.mlir")(x), source(x))


@pytest.mark.parametrize("output_type", ["tosa", "stablehlo"])
def test_exports_without_regions_name_the_loop_and_the_branch(output_type):
    def source(x):
        (y,) = while_loop(lambda x: x.sum() < 50, lambda x: (x * 2,), (x,))
        return torch.cond(y.sum() > 60, torch.sin, torch.cos, (y,))

    program = confluir.capture(source, (torch.rand(6, 2),), dynamic_shapes=[{0: "n"}])
    with pytest.raises(confluir.UnsupportedError, match=r"prim.Loop at .*test_control.*linalg-on-tensors.*\n +prim.If"):
        program.mlir(output_type)


def test_a_size_of_one_is_admitted_if_the_bodies_stay_the_same():
    def source(x):
        def body(x):
            return (torch.cond(x.sum() > 5, lambda x: x * 2, lambda x: x + x.new_ones(x.shape[0], 1), (x,)),)

        return while_loop(lambda x: x.sum() < 20, body, (x,))

    def special(x):
        return torch.cond(x.sum() > 0, lambda x: x * 2 if x.shape[0] == 1 else x * 3, torch.cos, (x,))

    assert_matches_eager(source, torch.ones(3, 2), dynamic_shapes=[{0: "n"}], also=[(torch.ones(1, 2),)])
    with pytest.raises(confluir.InputError, match="got n = 1"):
        confluir.compile(special, (torch.ones(3, 2),), dynamic_shapes=[{0: "n"}])(torch.ones(1, 2))
