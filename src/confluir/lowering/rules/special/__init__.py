"""Special functions, from series, continued fractions and recurrences, evaluated in f64."""

from confluir.lowering.rules.special import bessel, error_function, gamma, incomplete_gamma, polynomials

__all__ = ["bessel", "error_function", "gamma", "incomplete_gamma", "polynomials"]
