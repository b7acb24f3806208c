import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import confluir
from tests.frontends.onnx.models import assert_close, assert_matches_onnxruntime, floats, parse, reference
from tests.helpers import kernel_kinds

SPLIT_HEADS = """
g (float[batch, length, 8] x) => (float[] y) <int64[1] two = {2}, int64[1] rest = {-1}, int64 zero = {0}> {
  shape = Shape<end = 2>(x)
  heads = Concat<axis = 0>(shape, two, rest)
  split = Reshape(x, heads)
  one = Constant<value_int = 1>()
  n = Gather(shape, one)
  steps = Range(zero, n, one)
  ramp = Cast<to = 1>(steps)
  moved = Transpose<perm = [0, 2, 3, 1]>(split)
  y = Add(moved, ramp)
}"""


def ints(*values):
    return np.array(values, np.int64)


def test_shape_arithmetic_leaves_no_kernel_and_serves_all_sizes():
    calls = [(floats(*shape, 8),) for shape in ((1, 1), (3, 17), (2, 1))]
    assert kernel_kinds(assert_matches_onnxruntime(parse(SPLIT_HEADS), *calls)) == ["elementwise"]


def test_sizes_that_must_agree_become_one():
    model = parse(
        "g (float[a, ?] x, float[b, 4] y, float[c, 4] z) => (float[] w) { u = Concat<axis=0>(x, y) w = Add(u, z) }"
    )
    calls = [(floats(a, 4), floats(b, 4), floats(a + b, 4)) for a, b in ((2, 3), (0, 1))]
    executable = assert_matches_onnxruntime(model, *calls)
    with pytest.raises(confluir.InputError, match=r"input '[xyz]'.*expected"):
        executable(floats(2, 4), floats(3, 4), floats(4, 4))


def test_an_example_may_broadcast_a_dynamic_size():
    model = parse("g (float[n, 3] x, float[m, 3] y) => (float[] z) { z = Mul(x, y) }")
    example = floats(4, 3), floats(1, 3)
    assert_matches_onnxruntime(model, example, (floats(9, 3), floats(1, 3)), example=example)


def test_a_missing_rank_comes_from_the_example():
    model = parse("g (float[] x) => (float[] y) { y = Softmax(x) }")
    with pytest.raises(confluir.InputError, match=r"rank .* of input 'x'"):
        confluir.compile(model)
    assert_matches_onnxruntime(model, (floats(2, 3),), (floats(5, 7),), example=(floats(2, 3),))


def test_dynamic_shapes_overrule_the_model():
    model = parse("g (float[1, n] x) => (float[] y) { y = Relu(x) }")
    executable = confluir.compile(model, (floats(1, 4),), dynamic_shapes={"x": {0: "batch", 1: None}})
    assert_close(executable(floats(3, 4)), [np.maximum(floats(3, 4), 0)])
    with pytest.raises(confluir.InputError, match="expected shape"):
        executable(floats(1, 5))


def test_sizes_may_come_from_the_data():
    model = parse("""
    g (float[4, 6] x, int64[2] shape, int64[1] start, int64[1] end, int64[1] k) => (float[] a, float[] b, int64[] c)
      <int64[1] axis = {1}, int64[1] back = {-2}> {
      y = Reshape(x, shape)
      a = Slice(y, start, end, axis, back)
      b, c = TopK(y, k)
    }""")
    x, big = floats(4, 6), 1 << 62
    cases = [((3, 8), 6, 1, 2), ((0, -1), -1, -big, 6), ((-1, 2), big, 0, 1), ((24, 1), 0, 5, 0)]
    executable = assert_matches_onnxruntime(model, *((x, ints(*s), ints(a), ints(b), ints(k)) for s, a, b, k in cases))
    for shape, k in (((5, 5), 1), ((-1, -1), 1), ((-3, 8), 1), ((3, 8), 9), ((big, 4), 1)):
        with pytest.raises(confluir.InputError):
            executable(x, ints(*shape), ints(0), ints(1), ints(k))


def test_a_value_that_decides_an_attribute_is_fixed_and_guarded():
    model = parse("g (float[n, 3, 4] x, int64[1] axes) => (float[] y) { y = ReduceSum<keepdims = 0>(x, axes) }")
    with pytest.raises(confluir.InputError, match="value of input 'axes'"):
        confluir.compile(model)
    example = floats(2, 3, 4), ints(1)
    executable = assert_matches_onnxruntime(model, example, (floats(5, 3, 4), ints(1)), example=example)
    with pytest.raises(confluir.InputError, match=r"input 'axes'.*fixed as \[1\]"):
        executable(example[0], ints(2))
    assert_close(executable(*example), reference(model)(*example))


def size_arithmetic(steps):
    """A model whose output is as long as `size`, which `steps` compute from n."""
    return parse(f"""g (uint8[N] x) => (y) <int64[1] thousand = {{1000}}, int64[1] huge = {{6364136223846793005}}> {{
        n = Shape(x)
        {steps}
        y = ConstantOfShape(size)
    }}""")


@pytest.mark.parametrize(
    "steps",
    [
        "big = Mul(n, huge) size = Mod(big, thousand)",
        "a = Mul(n, n) b = Mul(a, a) big = Mul(b, b) size = Mod(big, thousand)",
        "a = Mul(n, huge) b = Greater(a, thousand) size = Where(b, n, thousand)",
        "a = Concat<axis = 0>(n, huge) b = Mul(a, a) c = Mod(b, thousand) size = ReduceMax(c)",
        "a = Concat<axis = 0>(n, huge) b = ReduceProd(a) size = Mod(b, thousand)",
        "a = Constant<value_ints = [1000000000]>() b = Mul(n, a) c = Cast<to = 6>(b) d = Cast<to = 7>(c)"
        " size = Mod(d, thousand)",
        "a = Constant<value_ints = [16777216]>() b = Add(n, a) c = Cast<to = 1>(b) d = Cast<to = 7>(c)"
        " size = Sub(d, a)",
        "a = Cast<to = 1>(n) b = Constant<value_floats = [1.5]>() c = Concat<axis = 0>(a, b) d = Cast<to = 7>(c)"
        " size = Add(d, d)",
    ],
)
def test_arithmetic_on_sizes_wraps_and_rounds_as_tensors_do(steps):
    model = size_arithmetic(steps)
    executable, expected = confluir.compile(model), ReferenceEvaluator(model)
    for length in (0, 1, 3, 4, 300):
        x = np.zeros(length, np.uint8)
        assert executable(x)[0].shape == expected.run(None, {"x": x})[0].shape


@pytest.mark.parametrize(
    "steps",
    [
        "a = Cast<to = 6>(n) b = Mul(a, a) c = Cast<to = 7>(b) size = Mod(c, thousand)",
        "a = Cast<to = 6>(n) b = Mul(a, a) c = Add(b, b) d = Cast<to = 7>(c) size = Mod(d, thousand)",
        "a = Mul(n, n) b = Cast<to = 6>(a) c = Cast<to = 7>(b) d = Greater(c, n) size = Where(d, n, thousand)",
    ],
)
def test_the_square_of_a_size_wraps_in_32_bits(steps):
    calls = [[np.zeros(length, np.uint8)] for length in (0, 7, 32_768, 46_340, 46_341, 65_536, 70_000)]
    assert_matches_onnxruntime(size_arithmetic(steps), *calls)


def test_a_square_in_32_bits_stays_a_formula():
    model = parse("""g (float[N, N] x) => (y) {
        shape = Shape(x) narrow = Cast<to = 6>(shape) count = ReduceProd(narrow) wide = Cast<to = 7>(count)
        flat = Reshape(x, wide) turned = Neg(flat) back = Reshape(turned, shape) y = Add(back, x)
    }""")
    assert kernel_kinds(assert_matches_onnxruntime(model, [floats(1, 1)], [floats(9, 9)])) == ["elementwise"]


def test_a_count_that_rarely_wraps_stays_a_formula_and_is_guarded():
    model = size_arithmetic(
        "a = Constant<value = int32[1] {50000}>() b = Cast<to = 6>(n) c = Mul(a, b) d = Cast<to = 7>(c)"
        " size = Mod(d, thousand)"
    )
    large = np.zeros(70_001, np.uint8)
    executable = assert_matches_onnxruntime(model, [large[:42_949]])
    with pytest.raises(confluir.InputError, match=r"50000\*N, which the model computes from sizes, to fit in int32"):
        executable(large)
    assert_matches_onnxruntime(model, [large], [large[:7]], example=(large,))
