"""Random programs on arguments of random strides, aliasing and order: a call matches eager, or is refused untouched.

`RANDOM_CALLS=40 pytest tests/frontends/test_random_calls.py` tries more programs than the tests do.
"""

import os
import random

import pytest
import torch

import confluir
from tests.helpers import assert_same

SEEDS = range(int(os.environ.get("RANDOM_CALLS", "2")))
SHAPE = (2, 3, 1, 2)
PROGRAMS = 6  # in one compile, each with arguments of its own

# Each takes two tensors with as many elements as SHAPE has.
VALUES = [
    lambda x, y: x.contiguous(),
    lambda x, y: x.reshape(SHAPE).contiguous(memory_format=torch.channels_last),
    lambda x, y: x.reshape(SHAPE).to(memory_format=torch.channels_last),
    lambda x, y: x.reshape(-1),
    lambda x, y: x.reshape(3, 4),
    lambda x, y: x.flatten(0, min(x.ndim - 1, 1)),
    lambda x, y: x.ravel(),
    lambda x, y: x.transpose(0, -1),
    lambda x, y: x.to(torch.float32),
    lambda x, y: x.clone(),
    lambda x, y: x * 2,
    lambda x, y: x - y.reshape_as(x),
    lambda x, y: x.flip(0),
    lambda x, y: x if x.is_contiguous() else x.contiguous(),
]
UPDATES = [
    lambda x, y: x.add_(1),
    lambda x, y: x[0].mul_(2).sum() + x,
    lambda x, y: x.copy_(y.reshape_as(x) + 1),
    lambda x, y: x.copy_(x.contiguous().sub_(3)),
]
QUESTIONS = [
    lambda x, y: x + x.is_contiguous(),
    lambda x, y: x + x.stride(0),
    lambda x, y: x + (x.stride(-1) == 1),
    lambda x, y: x + x.storage_offset(),
    lambda x, y: x.as_strided((12,), (1,)) + 0,
]


def random_program(rng, ops):
    steps = [(rng.choice(ops), rng.randrange(2 + n), rng.randrange(2 + n)) for n in range(rng.randint(2, 5))]
    returned = rng.sample(range(2 + len(steps)), 2)

    def program(a, b):
        values = [a, b]
        for op, first, second in steps:
            values.append(op(values[first], values[second]))
        return [values[n] + 0 for n in returned]

    return program


def random_tensor(rng, memory):
    """A view with any order of dimensions, and perhaps with gaps, an offset, or elements that coincide."""
    strides, step = [0] * len(SHAPE), 1
    for dim in rng.sample(range(len(SHAPE)), len(SHAPE)) if rng.random() < 0.7 else reversed(range(len(SHAPE))):
        step *= rng.choice([1] * 7 + [2])
        strides[dim] = rng.choice([step] * 14 + [0, 1])
        step *= SHAPE[dim]
    return memory.as_strided(SHAPE, strides, rng.choice([0, 0, 5]))


def random_pair(seed):
    """With the memory behind them, which they may share."""
    rng, memories = random.Random(seed), [torch.arange(256.0), torch.arange(256.0) * 3 % 17]
    a = random_tensor(rng, memories[0])
    return a, rng.choice([a, random_tensor(rng, memories[0]), *[random_tensor(rng, memories[1])] * 4]), memories


def plain_pair():
    return [torch.arange(12.0).view(SHAPE) * scale for scale in (1, -2)]


@pytest.mark.parametrize("frontend", ["export", "lazy"])
@pytest.mark.parametrize("seed", SEEDS)
def test_strides_and_aliasing(seed, frontend):
    rng = random.Random(f"{seed} {frontend}")
    kinds = [VALUES, *[VALUES + 3 * UPDATES] * 3, *[VALUES + UPDATES + QUESTIONS] * 2]
    programs = [random_program(rng, ops) for ops in kinds]

    def source(*pairs):
        return [program(*pair) for program, pair in zip(programs, pairs, strict=True)]

    executable = confluir.compile(source, [plain_pair() for _ in programs], frontend=frontend)
    assert_same(executable(*(plain_pair() for _ in programs)), source(*(plain_pair() for _ in programs)))
    for position, program in enumerate(programs):
        for _ in range(30):
            case = rng.random()
            (*ours, our_memory), (*theirs, their_memory) = random_pair(case), random_pair(case)
            try:
                result = executable(*(ours if n == position else plain_pair() for n in range(PROGRAMS)))[position]
            except confluir.InputError:
                assert kinds[position] is not VALUES
            else:
                assert_same(result, program(*theirs))
            assert_same(our_memory, their_memory)


# With whether the order of the keys, or which values are one tensor, is sure to make no difference.
READERS = [
    (lambda d: d["a"] - d["b"], True),
    (lambda d: sum(d.values()), True),
    (lambda d: {key: x * 2 for key, x in d.items()}, True),
    (lambda d: torch.stack([x.abs() for x in d.values()]).amax(0), True),
    (lambda d: torch.cat([d[key] for key in sorted(d)]), True),
    (lambda d: d.update({key: -x for key, x in d.items()}), True),
    (lambda d: torch.cat(list(d.values())), False),
    (lambda d: next(iter(d.values())) + 0, False),
    (lambda d: sum(x * n for n, x in enumerate(d.values())), False),
    (lambda d: {f"{key}'": x + 1 for key, x in d.items()}, False),
    (lambda d: dict(reversed(d.items())), False),
    (lambda d: d["b"] * (d["a"] is d["b"]), False),
    (lambda d: d["a"] * len(set(d.values())), False),
    (lambda d: d.update(a=d.pop("a") + 1), False),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_order_and_identity(seed):
    rng = random.Random(seed)
    readers, are_free = zip(*rng.sample(READERS, 2), strict=True)
    keys = ["a", "b", "c", "d"][: rng.randint(2, 4)]

    def source(given, **keywords):
        return [reader(mapping) for reader, mapping in zip(readers, (given, keywords), strict=True)]

    def mapping(order, values):
        return {key: values[keys.index(key)] for key in order}

    pools = [list(torch.arange(8.0).view(4, 2) * scale) for scale in (1, -3)]
    plain = [mapping(keys, pool) for pool in pools]
    executable = confluir.compile(source, (plain[0],), plain[1])
    for side in [0, 1] * 20:
        values = rng.choices(pools[side], k=4) if rng.random() < 0.4 else pools[side]
        varied = mapping(rng.sample(keys, len(keys)) if rng.random() < 0.6 else keys, values)
        ours, theirs = ([dict(varied if n == side else plain[n]) for n in range(2)] for _ in range(2))
        try:
            result = executable(ours[0], **ours[1])
        except confluir.InputError:
            assert not are_free[side]
        else:
            assert_same(result, source(theirs[0], **theirs[1]))
        assert_same(ours, theirs)
