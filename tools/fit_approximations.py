"""Fit the coefficients in `codegen/emit/vector_math.py`: near-minimax, by Lawson's reweighted least squares."""

import math

import numpy as np


def fit(function, low, high, numerator, denominator=0, scale=None):
    """P/Q with Q(0) = 1 that minimizes the largest error, relative to `scale` (by default, to the function)."""
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.linspace(0.0001, math.pi - 0.0001, 4000))
    y = np.array([function(point) for point in x])
    size = np.abs(y if scale is None else scale(x))
    span = max(abs(low), abs(high))
    powers = np.vander(x / span, max(numerator, denominator) + 1, increasing=True)
    above, below = powers[:, : numerator + 1], powers[:, 1 : denominator + 1]
    weights, q = np.ones_like(x), np.ones_like(x)
    for _ in range(300):
        rows = np.sqrt(weights) / (size * q)
        solution = np.linalg.lstsq(np.hstack([above, -y[:, None] * below]) * rows[:, None], y * rows, rcond=None)[0]
        top, bottom = solution[: numerator + 1], np.r_[1, solution[numerator + 1 :]]
        q = np.abs(1 + below @ bottom[1:])
        error = np.abs(above @ top / q - y) / size
        weights *= np.sqrt(error / error.max()) + 1e-9
        weights /= weights.max()
    unscaled = [tuple(float(f"{c / span**k:.9g}") for k, c in enumerate(part)) for part in (top, bottom)]
    return unscaled[0] if denominator == 0 else unscaled, f"error {error.max():.1e}"


if __name__ == "__main__":
    print("EXP", *fit(lambda r: (math.expm1(r) - r) / r**2, -0.3466, 0.3466, 4, scale=lambda r: 1 / (r**2 + 1e-4)))
    print("LOG", *fit(lambda f: (math.log1p(f) - f) / f**2, -0.293, 0.4143, 8, scale=lambda f: 1 / (abs(f) + 1e-2)))
    print("SINE", *fit(lambda s: (math.sin(s**0.5) - s**0.5) / s**1.5, 1e-4, 1.571**2, 4))
    print("TANH", *fit(lambda s: math.tanh(s**0.5) / s**0.5, 0, 9.02**2, 4, 4))
    print("ERF", *fit(lambda s: math.erf(s**0.5) / s**0.5, 0, 3.92**2, 5, 5))
