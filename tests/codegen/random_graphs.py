"""Random programs that mix views, reductions, contractions and gathers, which is where fusion can go wrong.

A program is a list of steps, each of which takes every tensor so far and returns a new one. Dimension 0 of the first
input may be dynamic, so steps read sizes from their operands.
"""

import ctypes
import mmap
import random

import torch
import torch.nn.functional as F

SIZES = [1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 33]
LARGEST = 60_000


def unary(rng, x):
    return rng.choice(
        [
            torch.tanh,
            torch.sigmoid,
            F.gelu,
            F.relu,
            torch.abs,
            torch.sin,
            lambda t: t * 0.5 + 1,
            lambda t: t.double().neg().float(),
        ]
    )


def permute(rng, x):
    order = rng.sample(range(x.dim()), x.dim())
    return lambda t: t.permute(order)


def merge_dimensions(rng, x):
    dim = rng.randrange(x.dim() - 1)
    return lambda t: t.flatten(dim, dim + 1)


def split_dimension(rng, x):
    dim = rng.randrange(x.dim())
    part = rng.choice([n for n in range(1, x.shape[dim] + 1) if x.shape[dim] % n == 0])
    return lambda t: t.unflatten(dim, (part, -1))


def regroup(rng, x):
    return lambda t: t.reshape(t.shape[::-1])


def take_slice(rng, x):
    dim = rng.randrange(x.dim())
    where = (slice(None),) * dim + (
        slice(rng.choice([None, 1, -2]), rng.choice([None, None, -1]), rng.choice([1, 1, 2, 3])),
    )
    return lambda t: t[where]


def assign_slice(rng, x):
    dim, step = rng.randrange(x.dim()), rng.choice([1, 2, 3])
    where = (slice(None),) * dim + (slice(1, None, step),)
    return lambda t: t.slice_scatter(t[where].cos(), dim, 1, None, step)


def rearrange(rng, x):
    dim = rng.randrange(x.dim())
    return rng.choice(
        [
            lambda t: t.flip(dim),
            lambda t: t.roll(2, dim),
            lambda t: torch.cat([t, t.tanh(), t], dim),
            lambda t: torch.stack([t, -t], dim),
            lambda t: t.repeat_interleave(2, dim),
            lambda t: t.cumsum(dim),
        ]
    )


def pad(rng, x):
    amounts = [rng.randrange(3) for _ in range(2 * rng.randint(1, x.dim()))]
    return lambda t: F.pad(t, amounts, value=0.25)


def reduce(rng, x):
    dims, keep = rng.sample(range(x.dim()), rng.randint(1, min(x.dim(), 2))), rng.random() < 0.6
    function = rng.choice([torch.sum, torch.mean, torch.amax, torch.amin])
    return rng.choice([lambda t: function(t, dims, keep), lambda t: t - function(t, dims, True)])


def normalize(rng, x):
    dim = rng.randrange(x.dim())
    return rng.choice(
        [lambda t: t.softmax(dim), lambda t: t.log_softmax(dim), lambda t: F.layer_norm(t, t.shape[-1:], eps=0.1)]
    )


def linear(rng, x):
    weight = torch.randn(rng.choice([*SIZES, 70]), x.shape[-1]) / x.shape[-1] ** 0.5
    return rng.choice([lambda t: F.linear(t, weight, weight[:, 0]), lambda t: weight @ t.mT])


def gram(rng, x):
    return rng.choice([lambda t: t @ t.mT / t.shape[-1], lambda t: t.mT @ t.tanh() / t.shape[-2]])


def attention(rng, x):
    causal = rng.random() < 0.5
    return rng.choice(
        [
            lambda t: F.scaled_dot_product_attention(t, t.tanh(), t, is_causal=causal),
            lambda t: (t.tanh() @ t.mT * 0.1).softmax(-1) @ t,
        ]
    )


def convolution(rng, x):
    channels, size = x.shape[1], rng.randint(1, 3)
    groups = rng.choice([1, 1, *(n for n in range(1, channels + 1) if channels % n == 0)])
    weight = (
        torch.randn(groups * rng.choice([1, 2, 5, 17]), channels // groups, *[size] * (x.dim() - 2)) / channels**0.5
    )
    options = {"stride": rng.randint(1, 2), "padding": rng.randint(0, 1), "groups": groups}
    return lambda t: (F.conv1d if t.dim() == 3 else F.conv2d)(t, weight, **options)


def pool(rng, x):
    function, stride = rng.choice([F.max_pool2d, F.avg_pool2d]), rng.randint(1, 2)
    return lambda t: function(t, 3, stride, 1)


def gather(rng, x):
    dim = rng.randrange(x.dim())
    index = torch.randint(x.shape[dim], (rng.choice(SIZES),))
    return lambda t: t.index_select(dim, index)


def mask(rng, x):
    return rng.choice([torch.tril, lambda t: t.masked_fill(torch.arange(t.shape[-1]) % 3 == 1, 2.0)])


FAMILIES = [
    unary,
    unary,
    permute,
    permute,
    merge_dimensions,
    split_dimension,
    regroup,
    take_slice,
    assign_slice,
    rearrange,
    pad,
    reduce,
    reduce,
    normalize,
    linear,
    linear,
    gram,
    attention,
    convolution,
    convolution,
    pool,
    gather,
    mask,
]


class RandomProgram:
    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        torch.manual_seed(seed)
        shape = [rng.choice(SIZES[: 12 if rank < 3 else 8]) for rank in range(rng.randint(1, 4))]
        self.dynamic = rng.sample(range(len(shape)), rng.choice([0, 1, min(len(shape), 2)]))
        shapes = [
            [rng.choice(SIZES[1:]) if dim in self.dynamic else size for dim, size in enumerate(shape)] for _ in range(3)
        ]
        self.inputs = [torch.randn(shape) for shape in shapes]
        self.steps, self.trace = [], []
        histories = [[x] for x in self.inputs]
        for _ in range(rng.randint(6, 30)):
            self._try_step(histories)
        self.outputs = sorted({len(self.steps), *rng.sample(range(len(self.steps) + 1), min(len(self.steps), 2))})

    def __call__(self, x):
        values = [x]
        for step in self.steps:
            values.append(step(values))
        return [values[position] for position in self.outputs]

    def _try_step(self, histories):
        """Keep a random step if it is valid, and gives small tensors of modest values, on all the inputs."""
        rng, count = self._rng, len(histories[0])
        first, second = count - 1 if rng.random() < 0.75 else rng.randrange(count), rng.randrange(count)
        family, operand = rng.choice(FAMILIES), histories[0][first]
        try:
            if rng.random() < 0.25:
                family = combine = rng.choice([torch.add, torch.mul, torch.maximum])
                step = lambda values: combine(values[first], values[second])  # noqa: E731
            else:
                function = family(rng, operand)
                step = lambda values: function(values[first])  # noqa: E731
            results = [step(history) for history in histories]
        except (RuntimeError, ValueError, IndexError):
            return
        if all(
            0 < result.numel() <= LARGEST and 1 <= result.dim() <= 5 and result.abs().max() < 30 for result in results
        ):
            self.steps.append(step)
            self.trace.append(f"{count} = {family.__name__}({first}, {second}) {list(results[0].shape)}")
            for history, result in zip(histories, results, strict=True):
                history.append(result)


def fenced(tensor):
    """A copy that ends right at an unreadable page, so that reading past it crashes."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, size + mmap.PAGESIZE)
    end = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + size
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel(), offset=size - tensor.nbytes)
    return copy.view(tensor.shape).copy_(tensor)
