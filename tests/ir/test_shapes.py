import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from confluir import dtypes
from confluir.formula import substitute, symbol
from confluir.ir import shapes
from confluir.ir.builder import Builder
from confluir.ir.context import new_context, working_in
from confluir.runtime.signature import Spec

N = symbol("n")


@pytest.fixture(scope="module")
def context():
    return new_context()


@pytest.fixture
def builder(context):
    with working_in(context), Builder([Spec("x", dtypes.float32, (N,))]) as builder:
        yield builder


def at(size, value):
    return substitute(size, {N.atom: value})


@given(st.integers(0, 9), st.none() | st.integers(-12, 12), st.none() | st.integers(-12, 12), st.integers(1, 4))
def test_dynamic_slices_are_pythons(builder, size, start, end, step):
    first, length = shapes.slice_bounds(N, start, end, step)
    assert [at(first, size) + step * k for k in range(at(length, size))] == list(range(size)[start:end:step])


@pytest.mark.parametrize("factor", [0.5, 0.7, 0.29, 1 / 3, 1.7, math.sqrt(2)])
def test_a_scaled_size_is_right_wherever_its_guards_hold(builder, factor):
    scaled = shapes.scaled(N, factor)
    admitted = [size for size in range(400) if all(at(guard, size) >= 0 for guard in builder.guards)]
    assert len(admitted) >= 360
    assert [at(scaled, size) for size in admitted] == [math.floor(size * factor) for size in admitted]


def test_what_cannot_be_proved_becomes_a_guard(builder):
    assert shapes.broadcast([N, 1], [4, 3]) == (4, 3)
    assert [at(guard, size) >= 0 for guard in builder.guards for size in (3, 4, 5)] == [False, True, False]


def test_what_is_false_is_an_error(builder):
    with pytest.raises(ValueError, match="expected 2 == 3"):
        shapes.broadcast([2], [3])
