"""Of a run of like blocks, one is read and planned. The others have to get the code that they would have had."""

import pytest
import torch
from torch import nn, randn

import confluir
from confluir.codegen import pipeline
from confluir.codegen.plan import repeats
from tests.helpers import assert_matches_eager

WIDTH, DEPTH = 16, 8


class Stack(nn.Module):
    """`step` gets the number of a layer, what the layer adds, its input, and the further arguments."""

    def __init__(self, step=lambda number, change, x: x + change):
        super().__init__()
        self.step = step
        self.layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)) for _ in range(DEPTH))

    def forward(self, x, *others):
        for number, layer in enumerate(self.layers):
            x = self.step(number, layer(x).tanh(), x, *others)
        return x


@pytest.fixture
def copied(monkeypatch):
    """How many blocks of each run got the steps of another."""
    counts, repeated = [], repeats._repeated

    def counting(earlier, *others):
        steps = repeated(earlier, *others)
        counts.append(len(earlier.arguments))
        return steps

    monkeypatch.setattr(repeats, "_repeated", counting)
    monkeypatch.setattr("confluir.codegen.read.blocks._MIN_SPARED_OPS", 20)
    return counts


def test_the_code_is_that_of_reading_every_block(copied, monkeypatch):
    model, x = Stack(), randn(5, WIDTH)
    program = confluir.capture(model, (x,), dynamic_shapes=[{0: "n"}])
    quick = confluir.compile(program)
    torch.testing.assert_close(quick(x), model(x))
    assert copied[0] >= DEPTH - 3
    monkeypatch.setattr(pipeline, "find_runs", lambda function: [])
    assert quick._binary == confluir.compile(program)._binary


def test_a_block_with_another_constant_ends_a_run(copied):
    assert_matches_eager(Stack(lambda number, change, x: x + change * (3 if number == 5 else 2)), randn(5, WIDTH))
    assert copied


def test_blocks_that_share_different_tensors_differ(copied):
    model = Stack(lambda number, change, x, a, b: x + change * (b if number == 5 else a))
    assert_matches_eager(model, randn(5, WIDTH), randn(1, WIDTH), randn(1, WIDTH))
    assert copied


def test_blocks_that_take_turns_repeat_in_pairs(copied):
    model = Stack(lambda number, change, x, a, b: x + change * (b if number % 2 else a))
    assert_matches_eager(model, randn(5, WIDTH), randn(1, WIDTH), randn(1, WIDTH))
    assert copied


@pytest.mark.slow
@pytest.mark.parametrize("use", [torch.mul, lambda change, shared: change @ shared.t()], ids=["fused", "packed"])
def test_what_only_a_run_shares_is_computed_once(copied, monkeypatch, use):
    layers = Stack().layers

    def forward(x, a, b):
        b = b.softmax(-1).sin()
        for number, layer in enumerate(layers):
            x = x + use(layer(x).tanh(), b if 2 <= number <= 5 else a)
        return x

    inputs = randn(WIDTH, WIDTH), randn(WIDTH, WIDTH), randn(WIDTH, WIDTH)
    quick = assert_matches_eager(forward, *inputs)
    assert copied
    monkeypatch.setattr(pipeline, "find_runs", lambda function: [])
    assert quick._binary.kernels == confluir.compile(forward, inputs)._binary.kernels


def test_a_value_that_leaves_a_block_is_kept(copied):
    layers = Stack().layers

    def forward(x):
        states = []
        for layer in layers:
            states.append(x := x + layer(x).tanh())
        return x + states[4], states[5]

    assert_matches_eager(forward, randn(5, WIDTH))
    assert copied


def test_each_block_writes_to_its_own_cache(copied):
    def step(number, change, x, *caches):
        caches[number][2:7] = change
        return x + caches[number][:5]

    model, x, caches = Stack(step), randn(5, WIDTH), [randn(1 << 13, WIDTH) for _ in range(DEPTH)]
    executable, expected = confluir.compile(model, (x, *caches)), [cache.clone() for cache in caches]
    torch.testing.assert_close((executable(x, *caches), caches), (model(x, *expected), expected))
    assert copied


def test_blocks_with_checks_are_each_read(copied):
    model = Stack(lambda number, change, x, *orders: x + change[orders[number]])
    x, orders = randn(5, WIDTH), [torch.randperm(5) for _ in range(DEPTH)]
    executable = assert_matches_eager(model, x, *orders)
    orders[3][0] = 5
    with pytest.raises(confluir.InputError, match=r"others.3"):
        executable(x, *orders)
    assert not copied


@pytest.mark.slow
def test_arguments_of_one_type_may_differ_in_size(copied):
    model = Stack(lambda number, change, x, *biases: x + change * biases[number].mean())
    biases = [randn(3 + number, 1, 1) for number in range(DEPTH)]
    sizes = [None, *({0: f"n{number}"} for number in range(DEPTH))]
    assert_matches_eager(model, randn(5, WIDTH), *biases, dynamic_shapes=sizes)
