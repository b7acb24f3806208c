"""The largest error of our vector math, in units in the last place, over every f32 (or every `step`-th one)."""

import argparse

import numpy as np
import torch

import confluir

# Each function, and the bound that the docs state for it.
FUNCTIONS = {
    "exp": (torch.exp, 2),
    "exp2": (torch.exp2, 2),
    "expm1": (torch.expm1, 6),
    "log": (torch.log, 2),
    "log1p": (torch.log1p, 4),
    "tanh": (torch.tanh, 3),
    "erf": (torch.erf, 3),
    "sigmoid": (torch.sigmoid, 4),
    "sin": (torch.sin, 3),
    "cos": (torch.cos, 3),
    "pow": (lambda x: x**1.75, 2),
}
_CHUNK = 1 << 18


def errors_in_ulps(actual, exact):
    """Infinite wherever the two disagree about NaN or overflow."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        errors = np.abs(actual - exact) / np.spacing(np.abs(rounded))
    same = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
    return np.where(same, 0, np.where(np.isfinite(errors), errors, np.inf))


def worst_error(function, executable, step):
    """The largest error, and an argument that has it."""
    worst = (0.0, 0.0)
    for start in range(0, 1 << 32, _CHUNK * step):
        x = (start + step * np.arange(_CHUNK)).astype(np.uint32).view(np.float32)
        actual, exact = executable(x), function(torch.from_numpy(x).double()).numpy()
        errors = errors_in_ulps(actual, exact)
        if function is torch.sigmoid:  # as in PyTorch, it is 0 from where exp(-x) overflows
            errors[(actual == 0) & (exact < 2.0**-127)] = 0
        worst = max(worst, (float(errors.max()), float(x[errors.argmax()])))
    return worst


def example():
    return (torch.zeros(_CHUNK),)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=int, default=1)
    parser.add_argument("--target")
    options = parser.parse_args()
    exceeded = False
    for name, (function, bound) in FUNCTIONS.items():
        error, argument = worst_error(
            function, confluir.compile(function, example(), target=options.target), options.step
        )
        print(f"{name:8} {error:5.2f} ulp at {argument!r} (bound {bound})", flush=True)
        exceeded |= error > bound
    raise SystemExit(exceeded)
