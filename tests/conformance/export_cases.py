"""What TOSA and StableHLO have no op for, or upstream no right way to."""

import math

import torch
from torch.nn import functional as F

from confluir.conformance import case

inf, nan = math.inf, math.nan


def extremes():
    return torch.tensor([[1, nan, 3, 1, -0.0], [-inf] * 5, [inf] * 5, [2, 200, 2, -7, 90]])


@case
def integers():
    def source(a, b, x, small):
        quotients = a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a.int() // b.int()
        casts = a.float(), x.long(), a.to(torch.int8), (a > 0).half()
        return *quotients, *casts, a * b, a << b, a >> b, b**11, a @ b, a.cumsum(0), a[b % 6], a[1::2], small * 3

    a, b = torch.tensor([7, -7, 5, -(2**40), 2**53 + 1, 2**31]), torch.tensor([2, 2, -3, 7, 70, 3])
    return source, (a, b, torch.tensor([-2.5, 3e12, -7e17]), torch.tensor([100, -3], dtype=torch.int8))


@case
def floats():
    def source(a, b):
        inverses = a.asin(), a.acos(), a.asinh(), a.acosh(), a.atanh(), a.atan2(b), b.copysign(a)
        return *inverses, a % b, a // b, a.div(b, rounding_mode="trunc"), a**-3, a.logcumsumexp(0)

    a = torch.tensor([-1, -0.3, 1e-6, 1, 41, 287, -1e6, inf, nan])
    return source, (a, torch.tensor([inf, 2, -3, 0.5, 41, 41, 0.7, 2, 1]))


@case
def orders():
    def source(x):
        sorts = *x.sort(stable=True), *x.sort(descending=True, stable=True)
        return *sorts, *x.cummax(1), x.cumprod(0), x.amax(1), x.argmin(1)

    return source, (extremes(),)


@case
def scatters():
    def source(x, y, index, rows):
        along = x.scatter_add(1, index, y), x.scatter_reduce(1, index, y, "amax"), x.scatter(1, index[:, :1], y)
        return *along, x.index_put((rows,), y[:3], accumulate=True), x.index_put((rows[:2],), y[0, 0])

    return source, (*torch.randn(2, 4, 5), torch.tensor([[4, 0, 4], [1, 1, 1]]), torch.tensor([-1, 0, 3]))


@case
def windows():
    def source(x, weight, rows):
        pools = *F.max_pool2d(rows[None], 3, 2, 1, return_indices=True), F.max_pool2d(x, 2, 1, 0, 2)
        grown = F.conv_transpose2d(x, weight, stride=(2, 1), groups=2, dilation=2)
        return *pools, F.avg_pool3d(x, 2), grown, F.pad(x, (2, -1)), x[0, 0, 0] @ x.mT

    return source, (torch.randn(1, 4, 5, 4), torch.randn(4, 1, 2, 2), extremes())


@case
def integer_convolution():
    def source(x, weight, bias):
        return F.conv2d(x, weight, bias, stride=(2, 1), padding=1, groups=2)

    return source, tuple(
        torch.randint(-300, 300, shape, dtype=torch.int32) for shape in [(2, 4, 5, 4), (6, 2, 3, 2), (6,)]
    )


@case
def empty():
    def source(none, x):
        return none.exp(), none.sum(0), none.T @ none, torch.cat([none, x]), x[:, 2:2], x.byte()[:0]

    return source, (torch.randn(0, 3), torch.rand(2, 3))


@case
def fourier():
    return (lambda x: torch.fft.rfft(x, norm="ortho")), (torch.randn(2, 6),)
