"""Each emitter against plain loops, on every target. Dynamic sizes let one compile meet all the awkward ones."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import confluir
from tests.codegen.machine_code import innermost_loops
from tests.helpers import RUNNABLE_TARGETS, assert_matches_plain_loops, kernel_kinds

# Around the vector widths (4, 8, 16), the panel widths (up to 64) and the tile heights (up to 8), and primes.
AWKWARD = [0, 1, 2, 3, 5, 6, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 131]


def awkward(count, smallest=0, cases=40):
    """Tuples of sizes in which each size meets each position."""
    sizes = [size for size in AWKWARD if size >= smallest]
    return [
        tuple(sizes[(case * step + place) % len(sizes)] for place, step in enumerate([1, 5, 7, 11][:count]))
        for case in range(cases)
    ]


def test_elementwise_and_transposed():
    def function(a, b, row):
        return a * 2 + row, (a + b.t()).tanh(), b.t().contiguous(), torch.cat([a, b.t()], 1), F.pad(a, (2, 1, 0, 3))

    shapes = {"a": {0: "m", 1: "n"}, "b": {0: "n", 1: "m"}, "row": {0: "n"}}
    cases = [(randn(m, n), randn(n, m), randn(n)) for m, n in awkward(2)]
    assert_matches_plain_loops(function, randn(3, 4), randn(4, 3), randn(4), dynamic_shapes=shapes, also=cases)


def test_static_edges():
    def function(*tensors):
        return [(x.t() + 1, x[:, ::2] * 2, x[:, 1::3].sum(0), x.flip(1).amax(1)) for x in tensors]

    assert_matches_plain_loops(function, randn(17, 33), randn(1, 7), randn(15, 130))


def test_large_results_that_bypass_the_cache():
    # Rows of 1031 elements are aligned for it now and then, and leave a tail.
    assert_matches_plain_loops(lambda x: (x + 1, F.layer_norm(x, [1031])), randn(3100, 1031))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_plain_loops_have_every_math_function(dtype):
    names = "rsqrt sqrt exp exp2 expm1 log log2 log10 log1p erf erfc sin cos tan sinh cosh tanh asin acos atan"
    names += " asinh atanh round floor ceil trunc abs"
    x = torch.linspace(0.1, 0.9, 7, dtype=dtype)
    assert_matches_plain_loops(lambda x: [x**x, x.atan2(1 - x), *(getattr(x, name)() for name in names.split())], x)


def test_reductions_and_normalizations():
    def function(x):
        return x.sum(0), x.sum(1), x.sum(), x.amax(1), x.softmax(1), x.softmax(0), x.var(1, correction=0)

    # Positive, because a sum that cancels has no digits left to compare.
    cases = [(torch.rand(m, n) + 1,) for m, n in [*awkward(2, smallest=1), (3, 20000), (1000, 3)]]
    assert_matches_plain_loops(function, randn(3, 4), dynamic_shapes={"x": {0: "m", 1: "n"}}, also=cases)


def test_dynamic_matmul():
    shapes = {"a": {0: "m", 1: "k"}, "b": {0: "k", 1: "n"}, "bias": {0: "n"}}
    cases = [(randn(m, k), randn(k, n), randn(n)) for m, k, n in [*awkward(3, cases=60), (300, 70, 200)]]
    executable = assert_matches_plain_loops(
        lambda a, b, bias: (a @ b + bias).relu(),
        randn(3, 4),
        randn(4, 5),
        randn(5),
        dynamic_shapes=shapes,
        also=cases,
    )
    assert kernel_kinds(executable) == ["pack", "matmul"]


def test_static_matmul():
    shapes = [(1, 7, 65), (5, 1, 17), (7, 3, 15), (13, 31, 63), (9, 0, 4), (0, 3, 5), (17, 5, 1)]
    operands = [tensor for m, k, n in shapes for tensor in (randn(2, m, k), randn(2, n, k))]
    assert_matches_plain_loops(lambda *x: [a @ b.mT for a, b in zip(x[::2], x[1::2], strict=True)], *operands)


def test_blocks_of_rows_that_are_no_multiple_of_a_tile():
    layer = nn.Linear(300, 200)
    assert_matches_plain_loops(lambda *inputs: list(map(layer, inputs)), *(randn(m, 300) for m in (100, 101, 524)))


def test_few_rows_against_weights_from_memory():
    # Depths that the streams do not divide: one is shorter than their number, and one takes several cache blocks.
    layers = nn.Sequential(nn.Linear(1031, 700), nn.Linear(700, 5), nn.Linear(5, 40_000), nn.Linear(40_000, 17))

    def function(x, row):
        return layers(x), layers(row)

    cases = [(randn(rows, 1031), randn(1, 1031)) for rows in (0, 1, 2, 4, 6, 7, 9)]
    assert_matches_plain_loops(function, randn(3, 1031), randn(1, 1031), dynamic_shapes={"x": {0: "m"}}, also=cases)


def test_heads_share_the_panels_of_their_group():
    def function(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True)

    executable = assert_matches_plain_loops(function, randn(2, 6, 19, 64), randn(2, 2, 21, 64), randn(2, 2, 21, 64))
    packs = [kernel.shape for kernel in executable.report.kernels if kernel.kind == "pack"]
    assert packs and all(shape.startswith("[2, 2, ") for shape in packs)


def test_an_operand_that_is_one_panel_is_not_packed():
    assert kernel_kinds(assert_matches_plain_loops(torch.bmm, randn(3, 5, 7), randn(3, 7, 16))) == ["matmul"]


def test_matmul_in_cache_blocks():
    layer = nn.Linear(701, 131)
    cases = [(randn(rows, 701),) for rows in (0, 1, 5, 7, 255, 257, 520)]
    tiny_caches = [replace(target, l2_bytes=32 << 10) for target in RUNNABLE_TARGETS]
    assert_matches_plain_loops(layer, randn(4, 701), dynamic_shapes=[{0: "rows"}], also=cases, targets=tiny_caches)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.uint8])
def test_other_dtypes(dtype):
    a, b = (randn(shape).mul(9).abs().to(dtype) for shape in [(7, 19), (19, 33)])
    assert_matches_plain_loops(lambda a, b: (a @ b, a.amax(1), b.t() * a[0], a > 4), a, b)


class Convolutions(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return [layer(x) for layer in self.layers]


def test_convolutions():
    model = Convolutions(
        nn.Conv2d(6, 17, 3, padding=1),
        nn.Conv2d(6, 65, (1, 3), stride=2, dilation=(1, 2), padding=(0, 2)),
        nn.Conv2d(6, 10, 2, groups=2, padding=1, bias=False),
        nn.Conv2d(6, 6, 3, stride=2, padding=1, groups=6),
        nn.Sequential(nn.Conv2d(6, 19, 1), nn.ReLU(), nn.Conv2d(19, 19, 3, padding=1, groups=19)),
    )
    cases = [
        (randn(batch, 6, h, w),) for batch, (h, w) in zip(itertools.cycle([1, 2, 3]), awkward(2, smallest=5, cases=9))
    ]
    shapes = {"x": {0: "batch", 2: "h", 3: "w"}}
    assert_matches_plain_loops(model, randn(2, 6, 9, 8), dynamic_shapes=shapes, also=cases)


@pytest.mark.slow
def test_static_convolutions_and_pools():
    model = Convolutions(
        nn.Sequential(nn.Flatten(2), nn.Conv1d(5, 33, 5, stride=3, padding=2)),
        nn.Sequential(nn.Conv2d(5, 15, 3), nn.MaxPool2d(3, 2, 1), nn.Conv2d(15, 3, 3, padding=1)),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AdaptiveAvgPool2d((3, 1)),
    )
    assert_matches_plain_loops(model, randn(2, 5, 7, 37))


def test_attention():
    def function(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask), F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def case(m, n):
        return randn(2, m, 7), randn(2, n, 7), randn(2, n, 19), randn(m, n) > 0.5

    shapes = [{1: "m"}, {1: "n"}, {1: "n"}, {0: "m", 1: "n"}]
    cases = [case(m, n) for m, n in awkward(2, smallest=1)]
    executable = assert_matches_plain_loops(function, *case(3, 4), dynamic_shapes=shapes, also=cases)
    assert kernel_kinds(executable).count("attention") == 2


def test_static_attention():
    operands = [randn(3, size, width) for m, n, width in [(7, 17, 65), (13, 1, 4), (2, 65, 16)] for size in (m, n, n)]
    assert_matches_plain_loops(lambda *x: [F.scaled_dot_product_attention(*x[i : i + 3]) for i in (0, 3, 6)], *operands)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_attention_that_skips_hidden_keys(dynamic):
    def function(q, k, v, mask):
        return (
            F.scaled_dot_product_attention(q, k, v, mask),
            F.scaled_dot_product_attention(q, k, v, is_causal=True),
            (q @ k.mT).masked_fill(~mask[:, :1], -torch.inf).softmax(-1) @ v,
        )

    def case(m, n, spoilt=False):
        lengths, v = torch.randint(n + 1, (4, 1, 1)), randn(4, n, 19)
        lengths[0], lengths[1] = 0, n // 3
        if spoilt:
            v[1, -1, 3], v[1, n // 2, 18] = torch.nan, torch.inf
        return randn(4, m, 7), randn(4, n, 7), v, (torch.arange(n) < lengths) & (randn(m, n) > -1)

    shapes = [{1: "m"}, {1: "n"}, {1: "n"}, {1: "m", 2: "n"}] if dynamic else None
    others = [case(75, 147, spoilt=True), *(case(*sizes) for sizes in [(2, 2), (17, 64), (130, 129)] if dynamic)]
    executable = assert_matches_plain_loops(function, *case(75, 147), dynamic_shapes=shapes, also=others)
    assert kernel_kinds(executable).count("attention") == 3
    assert executable(*others[0])[0][1].isnan().any(0).nonzero().flatten().tolist() == [3, 18]


def test_a_fixed_bias_of_attention_is_laid_out_along_the_keys():
    table, places = randn(9, 6), torch.randint(9, (64, 64))

    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, F.embedding(places, table).permute(2, 0, 1))

    operands = tuple(randn(3, 6, 64, 8))
    assert_matches_plain_loops(function, *operands)
    executable = confluir.compile(function, operands, target="x86-64-v4")
    softmax = [loop for loop in innermost_loops(executable) if any("vmaxps" in line for line in loop)]
    assert softmax and not [line for loop in softmax for line in loop if "gather" in line]


def test_accumulators_stay_in_registers_beside_a_costly_epilogue():
    model = nn.Sequential(nn.Linear(112, 672), nn.SiLU())
    loops = innermost_loops(confluir.compile(model, (randn(196, 112),), target="x86-64-v4"))
    microkernels = [loop for loop in loops if sum("vfmadd231ps" in line for line in loop) >= 12]
    assert microkernels and not [line for loop in microkernels for line in loop if "(%rsp" in line and "zmm" in line]


@pytest.mark.slow
def test_the_statistics_of_groups_are_spread_over_the_channels_first():
    model = nn.Sequential(nn.Conv2d(3, 24, 1), nn.GroupNorm(8, 24), nn.SiLU())
    shapes, others = [{0: "n", 2: "h"}], [(randn(3, 3, 2, 11),)]
    executable = assert_matches_plain_loops(model, randn(2, 3, 9, 11), dynamic_shapes=shapes, also=others)
    assert kernel_kinds(executable).count("copy") >= 2


def test_a_small_product_wakes_no_other_thread():
    small, large = (assert_matches_plain_loops(nn.Linear(32, n), randn(2, 32)) for n in (200, 2000))
    assert not small._main.entry.parallel and large._main.entry.parallel


def test_gathers():
    def function(table, index):
        return F.embedding(index, table), table[:, index], table.gather(0, index.expand(3, -1).t())

    def case(rows, count):
        return randn(rows, rows + 3), torch.randint(rows, (count,))

    rows = torch.export.Dim("rows")
    cases = [case(max(rows, 2), count) for rows, count in awkward(2)]
    shapes = [{0: rows, 1: rows + 3}, {0: "count"}]
    assert_matches_plain_loops(function, *case(4, 5), dynamic_shapes=shapes, also=cases)


@pytest.mark.parametrize(("depth", "columns"), [(7, 24), (1031, 67), (515, 16)])
def test_few_rows_and_panels_of_three_vectors(depth, columns):
    layer, others = nn.Linear(depth, columns), [(randn(rows, depth),) for rows in (1, 2, 3, 4, 11)]
    assert_matches_plain_loops(layer, randn(5, depth), dynamic_shapes=[{0: "n"}], also=others)
