"""The error function's complement and its inverses."""

import math

from confluir.ir.ops import minimum, where
from confluir.ir.tensor import Tensor
from confluir.lowering.registry import rule
from confluir.lowering.rules.special.series import in_f64

_TAIL = 3.0  # from here on 1 - erf(x) has lost too many digits, and the continued fraction converges fast
_FRACTION_DEPTH = 24
_NEWTON_STEPS = 3


def _erfcx_tail(x: Tensor) -> Tensor:
    """Laplace's continued fraction."""
    fraction = x
    for level in range(_FRACTION_DEPTH, 0, -1):
        fraction = x + (level / 2) / fraction
    return (1 / math.sqrt(math.pi)) / fraction


@rule("aten.erfc")
@in_f64
def erfc(x: Tensor) -> Tensor:
    return where(x < _TAIL, 1 - x.erf(), (-x * x).exp() * _erfcx_tail(x))


@rule("aten.special_erfcx")
@in_f64
def erfcx(x: Tensor) -> Tensor:
    return where(x < _TAIL, (x * x).exp() * (1 - x.erf()), _erfcx_tail(x))


@rule("aten.erfinv")
@in_f64
def erfinv(y: Tensor) -> Tensor:
    # Winitzki's estimate is good to two digits, and each of Newton's steps doubles that.
    size, shape = abs(y), 0.147
    logarithm = (-size).log1p() + size.log1p()
    middle = 2 / (math.pi * shape) + logarithm / 2
    root = (-logarithm / shape / ((middle * middle - logarithm / shape).sqrt() + middle)).sqrt()
    for _ in range(_NEWTON_STEPS):
        # Towards 1 the logarithm of erfc is the better conditioned equation.
        scaled = erfcx(root)
        near_one = (scaled.log() - root * root - (-size).log1p()) * scaled
        near_zero = (size - root.erf()) * (root * root).exp()
        root = root + where(size < 0.5, near_zero, near_one) * (math.sqrt(math.pi) / 2)
    root = where(size == 1, math.inf, root)
    return where(y < 0, -root, root)


@rule("aten.special_ndtri")
@in_f64
def normal_quantile(p: Tensor) -> Tensor:
    # Hastings' estimate, then Newton's steps on the logarithm of the smaller tail.
    logarithm = minimum(p, 1 - p).log()
    t = (logarithm * -2).sqrt()
    root = t - (t * 0.27061 + 2.30753) / ((t * 0.04481 + 0.99229) * t + 1)
    for _ in range(_NEWTON_STEPS):
        scaled = erfcx(root * math.sqrt(0.5))
        root = root + ((scaled / 2).log() - root * root / 2 - logarithm) * scaled * math.sqrt(math.pi / 2)
    root = where(t == math.inf, math.inf, root)
    return where(p < 0.5, -root, root.where(p != 0.5, 0))
