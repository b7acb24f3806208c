"""Fit the coefficients in `codegen/emit/vector_math.py`: near-minimax, by Lawson's reweighted least squares."""

import math

import numpy as np


def fit(function, low, high, degree, scale=None):
    """The polynomial that minimizes the largest error, relative to `scale` (by default, to the function)."""
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.linspace(0.0001, math.pi - 0.0001, 4000))
    y = np.array([function(point) for point in x])
    size = np.abs(y if scale is None else scale(x))
    span = max(abs(low), abs(high))
    powers, weights = np.vander(x / span, degree + 1, increasing=True), np.ones_like(x)
    for _ in range(300):
        rows = np.sqrt(weights) / size
        solution = np.linalg.lstsq(powers * rows[:, None], y * rows, rcond=None)[0]
        error = np.abs(powers @ solution - y) / size
        weights *= np.sqrt(error / error.max()) + 1e-9
        weights /= weights.max()
    return tuple(float(f"{c / span**k:.9g}") for k, c in enumerate(solution)), f"error {error.max():.1e}"


if __name__ == "__main__":
    print("EXP", *fit(lambda r: (math.expm1(r) - r) / r**2, -0.3466, 0.3466, 4, scale=lambda r: 1 / (r**2 + 1e-4)))
    print("LOG", *fit(lambda f: (math.log1p(f) - f) / f**2, -0.293, 0.4143, 8, scale=lambda f: 1 / (abs(f) + 1e-2)))
    print("SINE", *fit(lambda s: (math.sin(s**0.5) - s**0.5) / s**1.5, 1e-4, 1.571**2, 4))
    print("TANH", *fit(lambda s: math.tanh(s**0.5) / s**0.5, 0, 1, 6))
    print("ERF", *fit(lambda s: math.erf(s**0.5) / s**0.5, 0, 1, 5))
    tolerance = np.vectorize(lambda t: min(math.erfc(t + 1) ** -0.75 / 4, 1e4))  # for an even error in the 4th power
    print("ERFC", *fit(lambda t: math.erfc(t + 1) ** 0.25, 0, 3, 7, scale=tolerance))
