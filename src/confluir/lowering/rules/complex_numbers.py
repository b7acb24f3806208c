"""Ops that make complex numbers or take them apart."""

from confluir.ir.builder import COMPLEX_NUMBER
from confluir.ir.tensor import Tensor
from confluir.lowering.complex.value import Complex, conj, from_pairs, imag, real, to_pairs
from confluir.lowering.registry import complex_rule

complex_rule(COMPLEX_NUMBER)(lambda first, second: complex(first, second))
complex_rule("aten.complex")(lambda first, second: Complex(first, second))
complex_rule("aten.view_as_complex", "aten.view_as_complex_copy")(from_pairs)
complex_rule("aten.view_as_real", "aten.view_as_real_copy")(to_pairs)
complex_rule("aten.real")(real)
complex_rule("aten.imag")(imag)
# PyTorch marks these in a tensor and applies them when it is read, which comes to the same values.
complex_rule("aten._conj", "aten._conj_copy", "aten._conj_physical", "aten.conj_physical")(conj)
complex_rule("aten._neg_view", "aten._neg_view_copy")(lambda x: -x)
complex_rule("aten.resolve_conj", "aten.resolve_neg")(lambda x: x)


@complex_rule("aten.polar")
def polar(size: Tensor, angle: Tensor) -> Tensor:
    return Complex(size * angle.cos(), size * angle.sin())
