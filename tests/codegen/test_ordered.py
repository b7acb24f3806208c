"""The scan, sort and scatter families, against eager, and against plain loops on every target."""

import math

import pytest
import torch

import confluir
from tests.helpers import assert_matches_eager, assert_matches_plain_loops, kernel_kinds
from tests.lowering.samples import sample

# With a minimum, capture need not try sizes of 0 and 1, which have a test of their own.
HEIGHT, WIDTH, COUNT = (torch.export.Dim(name, min=2) for name in ("height", "width", "count"))
DYNAMIC = [{0: HEIGHT, 1: WIDTH}]


@pytest.fixture(
    params=[assert_matches_eager, pytest.param(assert_matches_plain_loops, marks=pytest.mark.slow)],
    ids=["eager", "plain"],
)
def assert_matches(request):
    return request.param


def with_ties(*shape):
    x = (torch.randn(shape, generator=torch.Generator().manual_seed(1)) * 8).round()
    for place, value in enumerate([math.nan, -0.0, math.inf, -math.nan, -math.inf]):
        x.view(-1)[place * 7 + 2 :: 61] = value
    return x


def test_scans_along_and_across_the_lanes(assert_matches):
    def scans(x):
        return x.cumsum(1), x.cumsum(0), (x > 0).cumsum(1), x.double().cumprod(1), x.logcumsumexp(1), x.T.cummax(0)

    others = [(sample(*shape),) for shape in [(2, 8), (37, 17), (70, 300)]]
    executable = assert_matches(scans, sample(3, 5), dynamic_shapes=DYNAMIC, also=others)
    assert kernel_kinds(executable).count("scan") == 7


@pytest.mark.slow
def test_a_sum_keeps_the_digits_of_eager():
    x = torch.full((20_001,), 0.1)
    executable = assert_matches_eager(lambda x: (x.cumsum(0), x.double().cumsum(0)), x)
    assert torch.equal(executable(x)[0], x.cumsum(0)) and torch.equal(executable(x)[1], x.double().cumsum(0))


def test_sorts_and_selections_of_any_length(assert_matches):
    def orders(x):
        whole = x.sort(stable=True, descending=True).indices, x.double().sort(dim=0, stable=True).indices
        return *whole, *(x.sort(stable=True).indices[:, :count] for count in (1, 5, 200))

    shapes = [(2, 2), (3, 17), (2, 64), (2, 65), (170, 161), (2, 401), (2, 5000)]
    others = [(with_ties(*shape),) for shape in shapes]
    others += [(torch.arange(3000.0).view(2, -1) * sign,) for sign in (1, 0, -1)]
    executable = assert_matches(orders, with_ties(3, 9), dynamic_shapes=DYNAMIC, also=others)
    assert {"sort", "selection"} <= set(kernel_kinds(executable))


@pytest.mark.slow
def test_every_dtype_sorts():
    dtypes = torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16
    tensors = [sample(200, dtype=dtype) for dtype in dtypes]
    extremes = torch.tensor([2**63 - 1, 0, -(2**63), -1, 2**32, 2**31] * 40)
    tensors += [extremes, extremes.to(torch.uint64), extremes.to(torch.uint32)]
    assert_matches_eager(lambda xs: [x.sort(stable=True, descending=True).indices for x in xs], tensors)


def test_digits_follow_the_bits_in_which_keys_differ():
    def keys(count):
        small = torch.randint(-3, 300, (count,))
        rows = [small, small << 55, small + 2**62, (small << 40) + small.flip(0), small * 0, small.sign() * (2**63 - 1)]
        return torch.stack([*rows, torch.randint(-(2**63), 2**63 - 1, (count,))])

    def orders(x):
        return x.argsort(stable=True), (x >> 32).int().argsort(stable=True, descending=True)

    others = [(keys(count),) for count in (161, 4095, 4096, 9001)]
    assert_matches_eager(orders, keys(200), dynamic_shapes=[{1: WIDTH}], also=others)


def test_topk_is_one_pass_that_computes_its_keys():
    executable = assert_matches_eager(lambda x: (x * 2).topk(10).indices, sample(3, 10_000))
    assert kernel_kinds(executable) == ["selection"] and executable.report.arena_bytes < 1000


@pytest.fixture
def serial_eager():
    """On several threads, eager's writes to one place race."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_scatters_keep_the_order_of_duplicates(assert_matches, serial_eager):
    def scatters(table, index, rows):
        spread = (index[:, None] + torch.arange(rows.shape[1])) % table.shape[0]
        return (
            table.index_add(0, index, rows),
            table.index_copy(0, index, rows).index_add(0, index, rows),
            table.T.index_copy(1, index, rows.T),
            table.scatter_reduce(0, spread, rows, "amax"),
            table.T.scatter(1, spread.T, rows.T),
            table.index_put((index, index % 3), rows[:, 0], accumulate=True),
        )

    def arguments(height, count, width):
        return sample(height, width), torch.arange(count) * 7 % height, sample(count, width)

    shapes = [*DYNAMIC, {0: COUNT}, {0: COUNT, 1: WIDTH}]
    others = [arguments(*sizes) for sizes in [(2, 2, 3), (5, 40, 33), (51, 3000, 70)]]
    executable = assert_matches(scatters, *arguments(4, 9, 5), dynamic_shapes=shapes, also=others)
    assert kernel_kinds(executable).count("scatter") == 7


@pytest.mark.slow
def test_dynamic_sizes_of_0_and_1():
    def all_three(x):
        order = x.sort(stable=True).indices
        return x.cumsum(1), x.scatter(1, order, x)

    others = [(sample(*shape),) for shape in [(1, 1), (0, 4), (3, 0)]]
    assert_matches_eager(all_three, sample(3, 5), dynamic_shapes=[{0: "rows", 1: "length"}], also=others)


def test_a_scatter_gives_the_same_bits_on_any_number_of_threads():
    arguments = sample(7, 64), torch.arange(9000) * 5 % 7, sample(9000, 64)
    program = confluir.capture(lambda table, index, rows: table.index_add(0, index, rows), arguments)
    results = [confluir.compile(program, threads=threads)(*arguments) for threads in (1, 3, 16)]
    assert all(torch.equal(result, arguments[0].index_add(0, *arguments[1:])) for result in results)


def test_a_bad_index_writes_nothing_into_a_tensor_that_is_updated_in_place():
    arguments = torch.zeros(2, 600, 32), torch.tensor([5]), torch.ones(2, 1, 32)
    executable = assert_matches_eager(lambda cache, at, new: cache.index_copy_(1, at, new).sum(), *arguments)
    assert "copy" not in kernel_kinds(executable)
    for position in (600, -1, 2**62):
        with pytest.raises(confluir.InputError, match="input 'at': index out of range"):
            executable(arguments[0], torch.tensor([position]), arguments[2])
    assert not arguments[0].any()
