import numpy as np
import pytest

import confluir
from tests.frontends.onnx.models import assert_matches_onnxruntime, floats, parse

YES, NO = np.array(True), np.array(False)


def count(value):
    return np.array(value, np.int64)


def test_if_follows_the_data_and_reads_outer_values():
    model = parse("""
    g (float[n, 4] x, bool c) => (float[] y) {
      y = If(c) <
        then_branch = a () => (float[] t) <float[4, 4] w = {1,2,3,4, 5,6,7,8, 1,0,1,0, 2,2,2,2}> { t = MatMul(x, w) },
        else_branch = b () => (float[] e) { e = Concat<axis = 0>(x, x) }>
    }""")
    assert_matches_onnxruntime(model, (floats(3, 4), YES), (floats(3, 4), NO), (floats(0, 4), NO), (floats(9, 4), YES))


def test_an_if_that_decides_a_rank_is_fixed_by_the_example():
    model = parse("""
    g (float[3, n] x) => (float[] y) <int64[1] one = {1}> {
      n = Shape<start = 1>(x)
      c = Equal(n, one)
      y = If(c) <then_branch = a () => (float[] t) { t = Squeeze(x, one) },
                 else_branch = b () => (float[] e) { e = Identity(x) }>
    }""")
    executable = assert_matches_onnxruntime(model, (floats(3, 5),), (floats(3, 2),), example=(floats(3, 5),))
    with pytest.raises(confluir.InputError):
        executable(floats(3, 1))
    assert_matches_onnxruntime(model, (floats(3, 1),), example=(floats(3, 1),))


LOOP = """
g (int64 limit, bool go, float[3] x, float bound) => (float[] last, float[] history) {{
  last, history = Loop({limit}, go, x) <
   body = step (int64 i, bool c, float[3] v) => (bool d, float[3] w, float[3] row) {{
    n = Cast<to = 1>(i)
    a = Abs(v)
    w = Add(a, n)
    row = Neg(w)
    total = ReduceSum<keepdims = 0>(w)
    d = {test}
  }}>
}}"""


@pytest.mark.parametrize(
    ("limit", "test"), [("limit", "Identity(c)"), ("limit", "Less(total, bound)"), ('""', "Less(total, bound)")]
)
def test_loop_runs_as_long_as_the_data_says(limit, test):
    cases = [(5, YES, 1e3), (300, YES, 50), (1, YES, 0), (0, YES, 9), (4, NO, 9)]
    calls = [(count(n), go, floats(3), np.array(bound, np.float32)) for n, go, bound in cases]
    assert_matches_onnxruntime(parse(LOOP.format(limit=limit, test=test)), *calls)


def test_a_loop_that_grows_a_tensor_or_a_sequence_is_unrolled():
    model = parse("""
    g (int64 limit, float[2] x) => (float[] grown, float[] joined) {
      none = SequenceEmpty()
      grown, items = Loop(limit, "", x, none) <
        body = step (int64 i, bool c, float[] v, seq(float[]) s) => (bool d, float[] w, seq(float[]) t) {
          d = Identity(c)
          w = Concat<axis = 0>(v, x)
          t = SequenceInsert(s, v)
        }>
      joined = ConcatFromSequence<axis = 0>(items)
    }""")
    example = count(3), floats(2)
    executable = assert_matches_onnxruntime(model, example, example=example)
    with pytest.raises(confluir.InputError, match="'limit'"):
        executable(count(4), floats(2))
    with pytest.raises(confluir.UnsupportedError, match="over 1024 steps"):
        confluir.compile(model, (count(10**12), floats(2)))


def test_scan_with_axes_and_directions():
    model = parse("""
    g (float[2] start, float[2, n] x, float[n, 2] y) => (float[] last, float[] sums, float[] products) {
      last, sums, products = Scan<num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
        scan_output_axes = [1, 0], scan_output_directions = [0, 1],
        body = step (float[2] s, float[2] a, float[2] b) => (float[2] t, float[2] u, float[2] v) {
          t = Add(s, a)
          u = Identity(t)
          v = Mul(t, b)
        }>(start, x, y)
    }""")
    assert_matches_onnxruntime(model, *((floats(2), floats(2, n), floats(n, 2)) for n in (1, 5, 200)))
